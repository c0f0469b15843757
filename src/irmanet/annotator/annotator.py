"""What every method ends in, and all that predicting, searching and exporting know of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from irmanet.annotator.flags import UNCHECKED, Limits
from irmanet.annotator.parts import build_part, describe_part
from irmanet.errors import IrmanetError
from irmanet.files import read_json, replacing, write_json
from irmanet.fingerprints import fingerprint
from irmanet.inputs.features import GivenVectors
from irmanet.inputs.prepare import Prepare
from irmanet.irma import Scheme
from irmanet.irma.decoding import Decoder, Decoding
from irmanet.models.calibration import Calibration
from irmanet.models.novelty import Novelty
from irmanet.ops import to_unit, true_float32
from irmanet.readers.images import UnreadableImageError, read_working_copy
from irmanet.retrieval import Ranking
from irmanet.tensor_files import read_tensors, tensors_digest, write_tensors

FORMAT = 1
_DESCRIPTION = "annotator.json"
_WEIGHTS = "weights.safetensors"
_PARTS = ("prepare", "embed", "head", "novelty")
_BATCH = 16
_RUNNERS_UP = 4
_decoder = lru_cache(maxsize=8)(Decoder)


@dataclass(frozen=True)
class Prediction:
    """What a model says of an image.

    Attributes:
        confidence: The probability that nothing in ``label`` is wrong.
        runners_up: The most probable other classes, with their probabilities.
        flag: ``unsure``, ``unfamiliar`` (like nothing in training) or None. A model that had no
            validation images cannot tell, and says ``unchecked``.
    """

    image: Path
    label: str
    confidence: float
    runners_up: Sequence[tuple[str, float]]
    flag: str | None


@dataclass(frozen=True)
class Analysis:
    """What a model makes of one image."""

    image: Path
    vector: Tensor
    probabilities: Tensor
    novelty: Tensor


class Outputs(NamedTuple):
    """The same of many images, one in each row."""

    vectors: Tensor
    probabilities: Tensor
    novelties: Tensor

    @classmethod
    def of(cls, analyses: Iterable[Analysis]) -> "Outputs":
        rows = ((analysis.vector, analysis.probabilities, analysis.novelty) for analysis in analyses)
        return cls(*map(torch.stack, zip(*rows, strict=True)))


class Answer(NamedTuple):
    label: str
    confidence: float
    flag: str | None


class Annotator(nn.Module):
    """A trained model in three parts.

    Args:
        prepare: From radiographs to inputs.
        embed: From inputs to the vectors to search by.
        head: From vectors to the probabilities of ``classes``.
        ranking: How a search compares its vectors.

    Attributes:
        calibration: Adjusts the head's probabilities.
        novelty: From vectors to how unlike the training images they are.
        limits: When an image is flagged.
        decode: How probabilities become a label. It can be changed at any time.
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
        self.calibration, self.novelty = Calibration(len(classes)), Novelty()
        self.limits: Limits | None = None
        self.decode: Decoding = "most_likely"
        self.eval()

    @classmethod
    def load(cls, run: str | PathLike[str], device: str | torch.device | None = None) -> "Annotator":
        """Open a run or its ``model/``, on a GPU if there is one. Runs no code and fetches nothing."""
        folder = model_folder(Path(run))
        description = read_json(folder / _DESCRIPTION, FORMAT)
        try:
            annotator = _build(description)
            annotator.load_state_dict(read_tensors(folder / _WEIGHTS)[0])
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError, OSError) as error:
            raise IrmanetError(f"The model in {folder} is damaged: {str(error).splitlines()[0]}") from error
        return annotator.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def save(self, folder: Path) -> None:
        """Write JSON and safetensors, which hold no image's path or vector."""
        with replacing(folder) as partial:
            write_json(partial / _DESCRIPTION, {"format": FORMAT, **self.describe()})
            write_tensors(partial / _WEIGHTS, self.state_dict())

    def describe(self) -> dict[str, Any]:
        """All that is needed to build the model again, apart from its tensors."""
        return {
            **self.describe_parts(),
            "scheme": self.scheme.model_dump(),
            "ranking": self.ranking.model_dump(),
            "decode": self.decode,
            "limits": self.limits and self.limits.model_dump(),
            "classes": self.classes,
        }

    def describe_parts(self) -> dict[str, Any]:
        return {name: describe_part(getattr(self, name)) for name in _PARTS}

    def fingerprint(self) -> str:
        """Equal for two Annotators only if they compute the same vectors and probabilities."""
        return fingerprint(self.describe() | {"decode": None}, tensors_digest(self.state_dict()))

    @property
    def device(self) -> torch.device:
        return self.calibration.bias.device

    @property
    def reads_images(self) -> bool:
        return not any(isinstance(part, GivenVectors) for part in self.prepare.modules())

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one image's input."""
        if not self.reads_images:
            return self.embed.get_buffer("mean").shape
        blank = torch.zeros(len(self.prepare.layers), 64, 64, dtype=torch.uint8, device=self.device)
        return self.prepare.assemble([blank]).shape[1:]

    def choose_decoding(self, rule: Decoding | None) -> None:
        """Set ``decode`` to a rule that a user asked for, if any."""
        if rule == "wildcards" and not self.scheme.axes:
            raise IrmanetError(f"Wildcards need IRMA codes, and this model predicts '{self.scheme.column}'.")
        self.decode = rule or self.decode

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """From prepared inputs to vectors and calibrated class probabilities."""
        vectors = self.embed(inputs)
        return vectors, self.calibration(self.head(vectors))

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
    @true_float32()
    def inputs(self, paths: Iterable[str | PathLike[str]]) -> Tensor:
        """Image files as the batch of floats that ``forward``, or the exported network, takes."""
        images = [torch.from_numpy(read_working_copy(Path(path)))[None] for path in paths]
        return to_unit(self.prepare([image.to(self.device) for image in images]))

    def decide(self, analysis: Analysis) -> Prediction:
        """Name an image's label, and the most probable other classes."""
        ((label, confidence, flag),) = self.answers(Outputs.of([analysis]))
        order = analysis.probabilities.argsort(descending=True, stable=True)[: 1 + _RUNNERS_UP]
        others = [(self.classes[at], float(analysis.probabilities[at])) for at in order]
        others = [other for other in others if other[0] != label][:_RUNNERS_UP]
        return Prediction(analysis.image, label, confidence, others, flag)

    def answers(self, outputs: Outputs) -> list[Answer]:
        """Decode each row, and flag it if it is beyond the limits."""
        probabilities = outputs.probabilities.double().numpy()
        labels, confidences = _decoder(self.scheme, tuple(self.classes), self.decode)(probabilities)
        signs = zip(probabilities.max(1).tolist(), outputs.novelties.tolist(), strict=True)
        flags = [self.limits.flag(*own, len(self.classes)) if self.limits else UNCHECKED for own in signs]
        return list(map(Answer, labels, confidences.tolist(), flags))

    @torch.no_grad()
    @true_float32()
    def _outputs(self, images: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        if not images:
            return iter(())
        vectors, probabilities = self(self.prepare([image.to(self.device) for image in images]))
        return zip(vectors.cpu(), probabilities.cpu(), self.novelty(vectors).cpu(), strict=True)


def _build(description: dict[str, Any]) -> Annotator:
    from irmanet.annotator.ensemble import Ensemble  # It is a kind of Annotator, and so imports this module.

    classes = description["classes"]
    annotator: Annotator
    if "members" in description:
        annotator = Ensemble(list(map(_build, description["members"])), description["combine"], classes)
    else:
        prepare, embed, head, novelty = (build_part(**description[name]) for name in _PARTS)
        if len(classes) != head.arguments["classes"]:
            raise ValueError("its list of classes does not fit its head")
        scheme, ranking = Scheme(**description["scheme"]), Ranking(**description["ranking"])
        annotator = Annotator(prepare, embed, head, scheme, classes, ranking)
        annotator.novelty = novelty
    annotator.decode = TypeAdapter(Decoding).validate_python(description["decode"])
    annotator.limits = description["limits"] and Limits(**description["limits"])
    return annotator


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
