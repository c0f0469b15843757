"""Scoring a finished model on other labelled images."""

from collections.abc import Sequence
from dataclasses import replace

from irmanet.annotator import Annotator
from irmanet.annotator.annotator import Outputs
from irmanet.annotator.archive import Reading
from irmanet.data.dataset import DataSet, LeftOut, read_images, refuse_unreadable
from irmanet.data.image_store import identify
from irmanet.data.records import Record
from irmanet.data.tables import folded
from irmanet.errors import IrmanetError, first_few
from irmanet.methods.assessment import Assessment, assess
from irmanet.retrieval import Index
from irmanet.terminal import tell


def evaluate(
    annotator: Annotator, listed: Sequence[Record], index: Index | None, skip_unreadable: bool
) -> tuple[Assessment, list[LeftOut]]:
    """Score the test images, or all if none are named, except those that the model was trained on.

    Args:
        index: The model's training images. Without it, retrieval is not scored and overlap goes unseen.
    """
    chosen = [record for record in listed if record.side == "test"] or listed
    chosen = [_in_the_models_spelling(record, annotator) for record in chosen]
    labels = DataSet(chosen).labels(annotator.scheme)
    if unknown := sorted({label for label in labels if label} - {*annotator.classes}):
        tell(f"The model was not trained on these classes, so they count as wrong: {first_few(unknown)}.")
    records, left_out = read_images(chosen, identify)
    if not skip_unreadable:
        refuse_unreadable(left_out, len(chosen), "--skip-unreadable")
    seen = {entry.content: entry.id for entry in index.entries} if index else {}
    left_out += [
        LeftOut(r, f"the model was trained on it, as {seen[r.content]}") for r in records if r.content in seen
    ]
    records = [record for record in records if record.content not in seen]
    if not records:
        raise IrmanetError(
            "Nothing is left to score: each image is unreadable, or the model was trained on it."
        )
    outputs = Outputs.of(Reading(annotator, [record.path for record in records]).analyses())
    return assess(annotator, records, outputs, index), left_out


def _in_the_models_spelling(record: Record, annotator: Annotator) -> Record:
    column = annotator.scheme.column
    if annotator.scheme.axes or column not in record.labels:
        return record
    written = folded(record.labels[column])
    known = next((label for label in annotator.classes if folded(label) == written), record.labels[column])
    return replace(record, labels={**record.labels, column: known})
