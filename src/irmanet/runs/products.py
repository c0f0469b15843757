"""Writes the files that a finished run and an ensemble have in common."""

from collections.abc import Iterable
from pathlib import Path

from irmanet.core.files import write_csv
from irmanet.data.dataset import DataSet
from irmanet.data.seen import SeenImages
from irmanet.data.splits import Split
from irmanet.evaluation.evaluator import SplitScores
from irmanet.evaluation.reporting import EvaluationReport, write_predictions
from irmanet.irma import Scheme, Terms
from irmanet.models.annotator import Annotator
from irmanet.runs.serving import declare_mlflow_model


def write_split(folder: Path, dataset: DataSet, split: Split) -> None:
    rows = zip((record.id for record in dataset.records), split.sides(len(dataset.records)), strict=True)
    write_csv(folder / "split.csv", ("image_id", "split"), rows)


def write_seen(folder: Path, dataset: DataSet, split: Split, sources: Iterable[SeenImages]) -> None:
    SeenImages.of([dataset.records[at] for at in (*split.train, *split.val)], sources).save(folder / "index")


def write_model(folder: Path, annotator: Annotator) -> None:
    annotator.save(folder / "model")
    declare_mlflow_model(folder / "model")


def write_scores(folder: Path, scores: SplitScores, scheme: Scheme, terms: Terms, with_images: bool) -> None:
    """Write the index and the results, except ``metrics.json``, which marks a folder as finished."""
    scores.index.save(folder / "index")
    if scores.val:
        write_predictions(folder / "validation.csv", scores.val, scheme)
    if scores.test:
        EvaluationReport(scores.test, scheme, terms).write(folder, with_images)
