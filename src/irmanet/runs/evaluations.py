"""``evaluation.json``, which describes an evaluation's model and images well enough for a report."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from irmanet.core.files import read_json, write_json
from irmanet.core.fingerprints import fingerprint
from irmanet.core.settings import Settings
from irmanet.evaluation.one_vs_rest import as_macro_means
from irmanet.irma import Scheme
from irmanet.irma.schemes import positive_class
from irmanet.runs.folder import RunFolder, RunState

if TYPE_CHECKING:  # These load torch, which a report must not.
    from irmanet.evaluation.scores import Scores
    from irmanet.models.annotator import Annotator

EVALUATION_FILE, _FORMAT = "evaluation.json", 1


class Training(Settings):
    """The run that trained an evaluated model, with its validation metrics."""

    state: RunState
    config: dict[str, Any]
    metrics: dict[str, float]


class Evaluation(Settings):
    """``evaluation.json``.

    Attributes:
        test_set: Equal for evaluations that scored the same images under the same labels.
        training: None for an ensemble, a fold's model, or a model without its run.
    """

    format: int = _FORMAT
    data: str
    test_set: str
    scheme: Scheme
    decode: str
    training: Training | None

    @classmethod
    def of(cls, model: Path, annotator: "Annotator", dataset: Path, scores: "Scores") -> Self:
        """Describe an evaluation of the annotator that was loaded from the folder ``model``."""
        images = [(i.record.id, i.record.content, i.truth, sorted(i.unknown)) for i in scores.images]
        place, training = dataset.absolute(), None
        folder, scheme = model.resolve(), annotator.scheme
        if renamed := scores.positive != positive_class(scheme, annotator.classes):
            scheme = scheme.model_copy(update={"positive": scores.positive})
        if folder.name == "model" and (run := RunFolder(folder.parent)).exists:
            metrics = {name: value for name, value in run.metrics().items() if "test/" not in name}
            metrics = (
                as_macro_means(metrics) if renamed else metrics
            )  # Or they would pass for this positive class's metrics.
            config = run.config() | {"decode": annotator.decode, "scheme": scheme.model_dump()}
            training = Training(
                state=run.state.model_copy(update={"server": None}), config=config, metrics=metrics
            )
        return cls(
            data=place.resolve().name if place.is_dir() else f"{place.parent.name}/{place.name}",
            test_set=fingerprint(images),
            scheme=scheme,
            decode=annotator.decode,
            training=training,
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**read_json(folder / EVALUATION_FILE, _FORMAT))

    def save(self, folder: Path) -> None:
        write_json(folder / EVALUATION_FILE, self.model_dump(mode="json"))
