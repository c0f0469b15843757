"""The Annotator: the trained model that every method returns, and that predict, search and export use."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from irmanet.core.fingerprints import fingerprint
from irmanet.core.hardware import choose_device, has_bfloat16
from irmanet.core.tensor_files import tensors_digest
from irmanet.data.readers.decoding import Resolution
from irmanet.data.readers.files import each_image
from irmanet.data.readers.images import AnyImage, UnreadableImageError, name_of, read_copies
from irmanet.data.readers.parallel import read_each
from irmanet.errors import IrmanetError, explain, first_line
from irmanet.irma import Scheme
from irmanet.irma.error import Decoder, Decoding
from irmanet.irma.numbers import as_label
from irmanet.irma.schemes import LABEL_SEPARATOR, positive_class
from irmanet.models.annotator.ensemble import Ensemble
from irmanet.models.annotator.prediction_interval import COVERAGE, PredictionInterval
from irmanet.models.annotator.saliency import Explanation, explanation_of, require_explainable
from irmanet.models.annotator.storage import (
    build_part,
    building,
    custom_backbones,
    describe_part,
    model_folder,
    read_description,
    read_weights,
    require_replaceable,
    require_same_outputs,
    samples_of,
    stored_constants,
    write_folder,
)
from irmanet.models.annotator.thresholds import Thresholds
from irmanet.models.bfloat16 import float32_is_asked, in_bfloat16
from irmanet.models.discriminant.upright import ALTERATIONS, embed_upright
from irmanet.models.flags import NEVER_UNSURE, UNCHECKED, Limits
from irmanet.models.heads import Calibration, LabelCalibration
from irmanet.models.inference import Outputs, Prediction, Traits, annotate_each, runners_up
from irmanet.models.inputs.low_bits import keep_input_in_float32
from irmanet.models.inputs.prepare import Prepare
from irmanet.models.novelty import Novelty
from irmanet.models.retrieval import Ranking
from irmanet.ops import to_unit, true_float32
from irmanet.ops.constants import constants_of, restore_constants, retuned_constants

_PARTS = ("prepare", "embed", "head", "novelty")
_decoder = lru_cache(maxsize=8)(Decoder)


class Annotator(nn.Module):
    """A trained model in three parts: ``prepare``, ``embed`` and ``head``.

    Args:
        prepare: From radiographs to inputs.
        embed: From inputs to the embeddings to search by.
        head: From embeddings to the probabilities of ``classes``.
        ranking: How a search compares its embeddings.

    Attributes:
        calibration: Adjusts the head's probabilities.
        novelty: Scores how unlike the training images an embedding is, and asks its neighbours.
        limits: The limits beyond which an image is flagged.
        decode: How probabilities become a label. It can be changed at any time.
        thresholds: Replace ``decode`` in a multi-label model. They too can be changed.
        threshold: With two classes, the probability above which the finding is given, if one was chosen.
        interval: For a regression, the rule for the 90% interval.
        readings: For each working copy of an image, whether it is decoded at a reduced size, as in training.
            There is one copy, unless an ensemble's members read differently.
        allow_bfloat16: Whether the backbone predicts in bfloat16 where the hardware has it. Training sets
            this if at least 99.5% of labels stay the same. Set it to False for float32.
        ensemble: The ensemble that the parts came from, if they combine several models.
    """

    never_unsure = NEVER_UNSURE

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
        if prepare.resolution.bits > 8:
            keep_input_in_float32(embed)
        self.scheme, self.classes, self.ranking = scheme, list(classes), ranking
        self.calibration = (LabelCalibration if scheme.is_multilabel else Calibration)(len(classes))
        self.novelty = Novelty()
        self.thresholds = Thresholds.even(len(classes)) if scheme.is_multilabel else None
        self.threshold: float | None = None
        self.interval = (
            PredictionInterval.uncalibrated(scheme.places(classes)) if scheme.is_regression else None
        )
        self.limits: Limits | None = None
        self.decode: Decoding = "most_likely"
        self.readings: tuple[bool, ...] = (False,)
        self.allow_bfloat16 = False
        self.ensemble: Ensemble | None = None
        self.eval()

    @classmethod
    def of_ensemble(cls, ensemble: Ensemble) -> "Annotator":
        parts = ensemble.prepare, ensemble.embed, ensemble.head
        annotator = cls(*parts, ensemble.scheme, ensemble.classes, ensemble.ranking)
        annotator.ensemble, annotator.novelty, annotator.limits = ensemble, ensemble.novelty, ensemble.limits
        annotator.thresholds, annotator.readings = ensemble.thresholds, ensemble.readings
        annotator.threshold, annotator.interval = ensemble.threshold, ensemble.interval
        return annotator

    @classmethod
    def load(
        cls, run: str | PathLike[str], device: str | torch.device | None = None, trust: Collection[str] = ()
    ) -> "Annotator":
        """Load a run or its ``model/``, on a GPU if there is one that works. Downloads nothing.

        Args:
            trust: The packages whose code may run, for a model with a user's own backbone.
        """
        folder = Path(run)
        try:
            folder = model_folder(folder)
            description = read_description(folder)
            with building(folder, description, trust):
                annotator = _build(description)
                restore_constants(annotator, stored_constants(description))
                annotator.load_state_dict(read_weights(folder))
                annotator.allow_bfloat16 = description.get("bfloat16") is True
                require_same_outputs(folder, annotator, description.get("samples", []))
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError, OSError) as error:
            if cause := explain(error):  # Such as a missing permission, or too little memory.
                raise IrmanetError(f"The model in {folder} cannot be loaded. {cause}") from error
            raise IrmanetError(f"The model in {folder} is damaged: {first_line(error)}") from error
        return annotator.to(choose_device(device))

    def save(self, folder: str | PathLike[str], *, in_run: bool = False) -> None:
        """Write JSON and safetensors, which hold no image's path or embedding.

        Args:
            folder: A new or empty folder, or one with nothing but a saved model, which is replaced.
            in_run: Whether the folder is a run's, whose record says what may be replaced.
        """
        folder = Path(folder) if in_run else require_replaceable(Path(folder))
        description, samples = self.describe() | {"constants": constants_of(self)}, samples_of(self)
        # Not part of `describe`, and so of the fingerprint, since an index serves both precisions.
        description |= {"bfloat16": True} if self.allow_bfloat16 else {}
        write_folder(folder, description | ({"samples": samples} if samples else {}), self.state_dict())

    def describe(self) -> dict[str, Any]:
        """Return all that is needed to rebuild the model, apart from its tensors and tuning constants."""
        return {
            **(self.ensemble.describe() if self.ensemble else self._describe_parts()),
            "scheme": self.scheme.model_dump(),
            "ranking": self.ranking.model_dump(),
            "decode": self.decode,
            "limits": self.limits and self.limits.model_dump(exclude_defaults=True),
            "classes": self.classes,
            **({"thresholds": self.thresholds.model_dump(mode="json")} if self.thresholds else {}),
            **({} if self.threshold is None else {"threshold": self.threshold}),
            **({"interval": self.interval.model_dump()} if self.interval else {}),
        }

    def _describe_parts(self) -> dict[str, Any]:
        parts = {name: describe_part(getattr(self, name)) for name in _PARTS}
        return parts | ({"read_reduced": True} if all(self.readings) else {})

    def fingerprint(self) -> str:
        """Return a hash that two Annotators share only if their float32 outputs are equal."""
        tensors = tensors_digest(self.state_dict())
        return fingerprint(self.describe() | {"decode": None}, tensors, *retuned_constants(self))

    @property
    def device(self) -> torch.device:
        return self.calibration.bias.device

    @property
    def may_use_bfloat16(self) -> bool:
        """Whether both the model and the user's environment allow bfloat16, whatever the hardware."""
        return not float32_is_asked() and self.allow_bfloat16

    @property
    def predicting_embed(self) -> nn.Module:
        """``embed``, in the precision in which the model predicts on its device."""
        lower = self.may_use_bfloat16 and has_bfloat16(self.device)
        return in_bfloat16(self.embed, self.device) if lower else self.embed

    @property
    def positive(self) -> str | None:
        """The finding, if the model has two classes of which one is."""
        return positive_class(self.scheme, self.classes)

    @property
    def answers(self) -> int:
        """The number of possible answers for an image: the classes, or all sets of labels."""
        return 2 ** len(self.classes) if self.thresholds else len(self.classes)

    @property
    def resolutions(self) -> tuple[Resolution, ...]:
        """The ``side`` and the ``bits`` of each working copy that the model reads of an image."""
        if self.ensemble:
            return self.ensemble.resolutions
        return tuple(self.prepare.resolution._replace(reduced=reduced) for reduced in self.readings)

    @property
    def reads_images(self) -> bool:
        return all(traits.reads_images for traits in self.part_traits)

    @property
    def part_traits(self) -> list[Traits]:
        """What each of the model's parts declares about itself."""
        return [Traits.of(part) for part in self.modules()]

    @property
    def has_custom_code(self) -> bool:
        return bool(custom_backbones(self))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one image's input."""
        if self.ensemble:
            return self.ensemble.input_shape
        if not self.reads_images:
            return self.embed.get_buffer("mean").shape
        blank = torch.zeros(len(self.prepare.layers), 64, 64, dtype=torch.uint8, device=self.device)
        return self.prepare.assemble([blank]).shape[1:]

    def choose_decoding(self, rule: Decoding | None) -> None:
        """Set ``decode`` to a rule that a user asked for, if any."""
        if rule not in (None, "most_likely") and self.thresholds:
            raise IrmanetError(
                f"--decode {rule} needs IRMA codes, and this model gives labels by thresholds."
            )
        if rule == "wildcards" and not self.scheme.axes:
            raise IrmanetError(f"Wildcards need IRMA codes, and this model predicts '{self.scheme.column}'.")
        self.decode = rule or self.decode

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """From prepared inputs to embeddings and calibrated class probabilities, always in float32."""
        embeddings = self.embed(inputs)
        return embeddings, self.calibration(self.head(embeddings))

    def predict(self, images: "AnyImage | Iterable[AnyImage]") -> list[Prediction]:
        """Annotate files, the images below folders, arrays, PIL images or pydicom data sets.

        Raises:
            UnreadableImageError: At the first image that cannot be read.
        """
        predictions = []
        for result in self.stream(each_image(images)):
            if isinstance(result, UnreadableImageError):
                raise result
            predictions.append(result[0])
        return predictions

    def explain(self, images: "AnyImage | Iterable[AnyImage]", label: str | None = None) -> list[Explanation]:
        """Like ``predict``, with a heat map for the predicted class, or for ``label``."""
        require_explainable(self, label)
        return [explanation_of(self, self.predict(one)[0], one, label) for one in each_image(images)]

    def stream(
        self, sources: Iterable[AnyImage]
    ) -> Iterator[tuple[Prediction, Outputs] | UnreadableImageError]:
        """Each image's prediction and its row of outputs, in order, holding only a few in memory."""
        names: deque[Path] = deque()

        def noted(source: AnyImage) -> AnyImage:
            names.append(name_of(source))
            return source

        with closing(annotate_each(self, map(noted, sources))) as results:
            for result in results:
                name = names.popleft()
                if isinstance(result, UnreadableImageError):
                    yield result
                else:
                    yield self.predictions([name], result[0])[0], result[0]

    def read(self, images: Iterable[AnyImage]) -> Iterator[list[np.ndarray]]:
        """Yield each image's working copies, one for each of ``resolutions``."""
        for pixels in read_each(partial(read_copies, resolutions=self.resolutions), images):
            if isinstance(pixels, UnreadableImageError):
                raise pixels
            yield pixels

    @torch.no_grad()
    @true_float32()
    def inputs(self, images: "AnyImage | Iterable[AnyImage]") -> Tensor:
        """Images as the batch of floats that ``forward``, or the exported network, takes."""
        copies = [
            [torch.from_numpy(one).to(self.device) for one in read] for read in self.read(each_image(images))
        ]
        return to_unit(self.prepare(copies))

    @torch.no_grad()
    @true_float32()
    def outputs(self, images: Sequence[Tensor | Sequence[Tensor]]) -> Outputs:
        """Run the model on each image's ``(H, W)`` working copies. The result is on the CPU."""
        inputs = self.prepare([[copy.to(self.device) for copy in copies] for copies in images])
        embeddings, alterations = embed_upright(self.predicting_embed, inputs)
        uncalibrated = self.head(embeddings)
        probabilities, novelties = self.calibration(uncalibrated), self.novelty(embeddings)
        agreements = self.novelty.agreement(embeddings, uncalibrated)
        tensors = embeddings, probabilities, novelties, alterations, agreements
        return Outputs(*(tensor.cpu() for tensor in tensors))

    def decoded(self, probabilities: np.ndarray) -> tuple[list[str], np.ndarray]:
        if self.thresholds:
            return self.thresholds.decode(probabilities, self.classes)
        if self.interval:
            means, _, _ = self.interval.numbers(probabilities, self.scheme.places(self.classes))
            return list(map(as_label, means)), np.full(len(means), COVERAGE)
        if self.threshold is not None and self.positive is not None:
            finding = self.classes.index(self.positive)
            given = np.where(probabilities[:, finding] > self.threshold, finding, 1 - finding)
            return [self.classes[at] for at in given], probabilities[np.arange(len(given)), given]
        return _decoder(self.scheme, tuple(self.classes), self.decode)(probabilities)

    def predictions(self, images: Sequence[Path], outputs: Outputs) -> list[Prediction]:
        """Decode each row, and flag it if it is beyond the limits."""
        probabilities = outputs.probabilities.double().numpy()
        labels, confidences = self.decoded(probabilities)
        if self.thresholds:
            given, tops = [label.split(LABEL_SEPARATOR) for label in labels], confidences
        else:
            given, tops = [[label] for label in labels], probabilities.max(1)
        flags: list[str | None] = [UNCHECKED] * len(labels)
        discounts = [1.0] * len(labels)
        if limits := self.limits:
            novelties = outputs.novelties.tolist()
            agreements = [1.0] * len(labels) if outputs.agreements is None else outputs.agreements.tolist()
            flags = [
                limits.flag(top, novelty, self.answers, self.never_unsure, agreement)
                for top, novelty, agreement in zip(tops.tolist(), novelties, agreements, strict=True)
            ]
            discounts = list(map(limits.discount, novelties, agreements))
        confidences = confidences * discounts
        others = list(map(runners_up, outputs.probabilities, repeat(self.classes), given, discounts))
        alterations = repeat(0) if outputs.alterations is None else outputs.alterations.tolist()
        corrections = (ALTERATIONS[number] for number in alterations)
        vectors = outputs.embeddings.numpy(), outputs.probabilities.numpy(), repeat(self.classes)
        found = map(Prediction, images, labels, confidences.tolist(), others, flags, corrections, *vectors)
        if not self.interval:
            return list(found)
        _, lows, highs = self.interval.numbers(probabilities, self.scheme.places(self.classes))
        ends = zip(found, lows.tolist(), highs.tolist(), strict=True)
        return [replace(one, runners_up=[], low=low, high=high) for one, low, high in ends]


def _build(description: dict[str, Any]) -> Annotator:
    classes = description["classes"]
    if "members" in description:
        members = list(map(_build, description["members"]))
        annotator = Annotator.of_ensemble(Ensemble(members, description["combine"], classes))
    else:
        prepare, embed, head, novelty = (build_part(**description[name]) for name in _PARTS)
        if len(classes) != head.arguments["classes"]:
            raise ValueError("its list of classes does not fit its head")
        scheme, ranking = Scheme(**description["scheme"]), Ranking(**description["ranking"])
        annotator = Annotator(prepare, embed, head, scheme, classes, ranking)
        annotator.novelty, annotator.readings = novelty, (description.get("read_reduced") is True,)
    annotator.decode = TypeAdapter(Decoding).validate_python(description["decode"])
    annotator.limits = description["limits"] and Limits(**description["limits"])
    annotator.threshold = TypeAdapter(float | None).validate_python(description.get("threshold"))
    if annotator.interval:
        annotator.interval = PredictionInterval(**description["interval"])
    if annotator.thresholds:
        annotator.thresholds = Thresholds(**description["thresholds"])
        if len(annotator.thresholds.values) != len(classes):
            raise ValueError("its thresholds do not fit its list of classes")
    return annotator
