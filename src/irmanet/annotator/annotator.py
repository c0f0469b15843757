"""What every method ends in, and all that predicting, searching and exporting know of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from irmanet.annotator.parts import build_part, describe_part
from irmanet.data.images import UnreadableImageError, read_working_copy
from irmanet.data.inputs import Prepare
from irmanet.errors import IrmanetError
from irmanet.files import read_json, replacing, write_json
from irmanet.fingerprints import fingerprint
from irmanet.irma import Scheme
from irmanet.ops import to_unit
from irmanet.retrieval import Ranking
from irmanet.tensor_files import read_tensors, tensors_digest, write_tensors

FORMAT = 1
_DESCRIPTION = "annotator.json"
_WEIGHTS = "weights.safetensors"
_PARTS = ("prepare", "embed", "head")
_BATCH = 16
_RUNNERS_UP = 4


@dataclass(frozen=True)
class Prediction:
    """An image's most probable class, and the next most probable ones with their probabilities."""

    image: Path
    label: str
    confidence: float
    runners_up: Sequence[tuple[str, float]]


@dataclass(frozen=True)
class Analysis:
    """What a model makes of one image."""

    image: Path
    vector: Tensor
    probabilities: Tensor


class Annotator(nn.Module):
    """A trained model in three parts.

    Args:
        prepare: From radiographs to inputs.
        embed: From inputs to the vectors to search by.
        head: From vectors to the probabilities of ``classes``.
        ranking: How a search compares its vectors.
    """

    def __init__(
        self,
        prepare: Prepare,
        embed: nn.Module,
        head: nn.Module,
        scheme: Scheme,
        classes: Sequence[str],
        ranking: Ranking,
    ) -> None:
        super().__init__()
        self.prepare, self.embed, self.head = prepare, embed, head
        self.scheme, self.classes, self.ranking = scheme, list(classes), ranking
        self.eval()

    @classmethod
    def load(cls, run: str | PathLike[str], device: str | torch.device | None = None) -> "Annotator":
        """Open a run or its ``model/``, on a GPU if there is one. Runs no code and fetches nothing."""
        folder = model_folder(Path(run))
        description = read_json(folder / _DESCRIPTION, FORMAT)
        try:
            prepare, embed, head = (build_part(**description[name]) for name in _PARTS)
            scheme, ranking = Scheme(**description["scheme"]), Ranking(**description["ranking"])
            annotator = cls(prepare, embed, head, scheme, description["classes"], ranking)
            if len(annotator.classes) != head.arguments["classes"]:
                raise ValueError("its list of classes does not fit its head")
            annotator.load_state_dict(read_tensors(folder / _WEIGHTS)[0])
        except (KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
            raise IrmanetError(f"The model in {folder} is damaged: {str(error).splitlines()[0]}") from error
        return annotator.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def save(self, folder: Path) -> None:
        """Write JSON and safetensors, which hold no image's path or vector."""
        with replacing(folder) as partial:
            write_json(partial / _DESCRIPTION, {"format": FORMAT, **self._description()})
            write_tensors(partial / _WEIGHTS, self.state_dict())

    def fingerprint(self) -> str:
        """Equal for two Annotators only if they compute the same."""
        return fingerprint(self._description(), tensors_digest(self.state_dict()))

    @property
    def device(self) -> torch.device:
        return next(iter(self.state_dict().values())).device

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """From prepared inputs to vectors and class probabilities."""
        vectors = self.embed(inputs)
        return vectors, self.head(vectors)

    def predict(self, paths: str | PathLike[str] | Iterable[str | PathLike[str]]) -> list[Prediction]:
        """Annotate image files.

        Raises:
            UnreadableImageError: At the first file that cannot be read.
        """
        predictions = []
        for result in self.analyse([paths] if isinstance(paths, str | PathLike) else paths):
            if isinstance(result, UnreadableImageError):
                raise result
            predictions.append(self.decide(result))
        return predictions

    def analyse(self, paths: Iterable[str | PathLike[str]]) -> Iterator[Analysis | UnreadableImageError]:
        """Stream one result for each file, in order, holding only a batch in memory."""
        remaining = map(Path, paths)
        while batch := list(islice(remaining, _BATCH)):
            read = [_read(path) for path in batch]
            outputs = self._outputs([image for image in read if isinstance(image, Tensor)])
            for path, image in zip(batch, read, strict=True):
                yield Analysis(path, *next(outputs)) if isinstance(image, Tensor) else image

    @torch.no_grad()
    def inputs(self, paths: Iterable[str | PathLike[str]]) -> Tensor:
        """Image files as the batch of floats that ``forward``, or the exported network, takes."""
        images = [torch.from_numpy(read_working_copy(Path(path)))[None] for path in paths]
        return to_unit(self.prepare([image.to(self.device) for image in images]))

    def decide(self, analysis: Analysis) -> Prediction:
        """Name the most probable classes."""
        order = analysis.probabilities.argsort(descending=True, stable=True)[: 1 + _RUNNERS_UP]
        best, *others = [(self.classes[at], float(analysis.probabilities[at])) for at in order]
        return Prediction(analysis.image, *best, others)

    @torch.no_grad()
    def _outputs(self, images: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        if not images:
            return iter(())
        device = self.device
        vectors, probabilities = self(self.prepare([image.to(device) for image in images]))
        return zip(vectors.cpu(), probabilities.cpu(), strict=True)

    def _description(self) -> dict[str, Any]:
        parts = {name: describe_part(getattr(self, name)) for name in _PARTS}
        return {
            **parts,
            "scheme": self.scheme.model_dump(),
            "ranking": self.ranking.model_dump(),
            "classes": self.classes,
        }


def model_folder(run: Path) -> Path:
    """The folder that holds the model, given it or the run's."""
    for folder in (run / "model", run):
        if (folder / _DESCRIPTION).is_file():
            return folder
    raise IrmanetError(
        f"{run} holds no trained model. Name a finished run's folder (in a sweep, one job's) or its model/."
    )


def _read(path: Path) -> Tensor | UnreadableImageError:
    try:
        return torch.from_numpy(read_working_copy(path))[None]
    except UnreadableImageError as error:
        return error
