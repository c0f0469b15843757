"""External validation: scoring a finished model on other labelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from irmanet.annotator import Annotator, Outputs
from irmanet.annotator.archive import Reading
from irmanet.data.dataset import DataSet, LeftOut, read_images, refuse_unreadable
from irmanet.data.image_store import identify
from irmanet.data.patient_column import NO_COLUMN
from irmanet.data.patients import lack_patients, with_dicom_patients
from irmanet.data.records import Record, by_name
from irmanet.data.seen import KNOWN_PATIENT, SeenImages
from irmanet.data.sources import UserSource
from irmanet.errors import IrmanetError, first_few
from irmanet.readers.images import UnreadableImageError
from irmanet.readers.tables import folded
from irmanet.retrieval import Index
from irmanet.scoring.scores import Scores, score
from irmanet.terminal import tell

_ROWS_AT_ONCE = 256


def evaluate(
    annotator: Annotator,
    source: UserSource,
    index: Index | None,
    seen: SeenImages | None,
    skip_unreadable: bool,
) -> tuple[Scores, list[LeftOut]]:
    """Score the test images, or all if none are named, except those that the model has seen.

    Args:
        index: The model's training images. Without it, retrieval is not scored.
        seen: Their hashes and their patients'. Without them, overlap goes unseen.
    """
    if source.finds_patients and not (seen and seen.patients):  # There is none to recognise.
        source = source.model_copy(update={"patient": NO_COLUMN})
    listed = by_name(source.listed())
    chosen = _in_the_models_spelling([r for r in listed if r.side == "test"] or listed, annotator)
    DataSet(chosen).require_clear_labels(annotator.scheme)
    labels = DataSet(chosen).labels(annotator.scheme)
    if unknown := sorted({label for label in labels if label} - {*annotator.classes}):
        tell(f"The model was not trained on these classes, so they count as wrong: {first_few(unknown)}.")
    records, unreadable = read_images(chosen, identify)
    if not skip_unreadable:
        refuse_unreadable(unreadable, len(chosen), "--skip-unreadable")
    if source.finds_patients and lack_patients(listed):
        records = with_dicom_patients(records)
    known = seen.among(records) if seen else []
    names = {item.record.id for item in known}
    advice = "If this is another site, whose ids only happen to be the same, add data.patient=none."
    if by_patient := sum(item.reason == KNOWN_PATIENT for item in known):
        tell(f"{by_patient} images are of patients that the model was trained on. {advice}")
    if not (records := [record for record in records if record.id not in names]):
        raise IrmanetError(
            "Nothing is left to score: each image is unreadable, or the model has seen it or its patient."
        )
    return score(annotator, records, _outputs(annotator, records), index), [*unreadable, *known]


def _outputs(annotator: Annotator, records: Sequence[Record]) -> Iterator[Outputs]:
    results = Reading(annotator, [record.path for record in records]).results()
    while batch := list(islice(results, _ROWS_AT_ONCE)):
        rows = []
        for result in batch:
            if isinstance(result, UnreadableImageError):  # It was readable a moment ago.
                raise result
            rows.append(result[1])
        yield Outputs.cat(rows)


def _in_the_models_spelling(records: Sequence[Record], annotator: Annotator) -> list[Record]:
    """``Hand`` is the model's ``hand``, and ``1`` its ``01`` unless it has both."""
    column = annotator.scheme.column
    if annotator.scheme.axes:
        return list(records)
    known = {folded(label): label for label in annotator.classes}
    without_zeros = {text.lstrip("0"): label for text, label in known.items() if text.isdecimal()}

    def respelt(written: str) -> str:
        text = folded(written)
        return known.get(text) or (text.isdecimal() and without_zeros.get(text.lstrip("0"))) or written

    return [
        replace(r, labels={**r.labels, column: respelt(r.labels[column])}) if column in r.labels else r
        for r in records
    ]
