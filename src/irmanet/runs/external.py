"""External validation: scoring a finished model on other labelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from shlex import quote

from irmanet.archive.reading import Reading
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet, read_images, refuse_unreadable
from irmanet.data.image_store import identify
from irmanet.data.patients import lack_patients, with_dicom_patients
from irmanet.data.readers.images import UnreadableImageError
from irmanet.data.records import LeftOut, Record, by_name
from irmanet.data.seen import KNOWN_PATIENT, SeenImages
from irmanet.data.sources import FolderSource, UserSource
from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.estimates import refuse_patient_column, require_subgroups
from irmanet.evaluation.label_map import LabelMap, Rule, columns_in
from irmanet.evaluation.one_vs_rest import require_positive_class
from irmanet.evaluation.scores import Scores, score
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.schemes import positive_class
from irmanet.models.annotator import Annotator, Outputs
from irmanet.models.retrieval import Index

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ExternalData:
    """Labelled images, and how to read them.

    Attributes:
        scheme: Where the labels are, if not where the model's training data had them.
        rules: Which of the model's classes a label stands for.
        by: The columns whose values divide the images into subgroups.
        other_site: Whether its patients differ from the model's training patients, whatever their ids.
    """

    source: UserSource
    scheme: Scheme | None = None
    rules: Sequence[Rule] = ()
    by: Sequence[str] = ()
    skip_unreadable: bool = False
    other_site: bool = False


def evaluate(
    annotator: Annotator, data: ExternalData, index: Index | None, seen: SeenImages | None
) -> tuple[Scores, list[LeftOut]]:
    """Score the test images, or all if none are named, except those that the model has seen.

    Args:
        index: The model's training images. Without it, retrieval is not scored.
        seen: Hashes of those images and their patients. Without the hashes, overlap is not detected.
    """
    source, positive = data.source, _named_finding(annotator, data)
    for column in data.by:
        refuse_patient_column(column, getattr(source, "patient", None))
    if isinstance(source, FolderSource):
        source = source.model_copy(update={"columns": (*source.columns, *data.by)})
    listed = by_name(source.listed())
    chosen = [record for record in listed if record.side == "test"] or listed
    truths, unfit = _truths(chosen, annotator, data)
    records, unreadable = read_images([record for record in chosen if record.id in truths], identify)
    if not (data.skip_unreadable or source.skip_unreadable):
        refuse_unreadable(unreadable, len(truths), "--skip-unreadable")
    if source.finds_patients and lack_patients(listed):
        # If an anonymiser gave all files one id, ignore it, unless the model has recorded patients.
        records = with_dicom_patients(records, unless_all_alike=not (seen and seen.patients))
    known = _seen_among(records, seen, data.other_site) if seen else []
    names = {item.record.id for item in known}
    if not (records := [record for record in records if record.id not in names]):
        raise IrmanetError(
            "Nothing is left to score: each image is unreadable or its label is left out, or the model has "
            "seen it or its patient."
        )
    for column in data.by:
        require_subgroups(records, column)
    labels = [truths[record.id] for record in records]
    scores = score(annotator, records, _outputs(annotator, records), index, labels, positive=positive)
    return scores, [*unfit, *unreadable, *known]


def _named_finding(annotator: Annotator, data: ExternalData) -> str | None:
    """The model's class that the command's ``scheme.positive`` names."""
    if not data.scheme or data.scheme.positive is None:
        return None
    scheme = annotator.scheme.model_copy(update={"positive": data.scheme.positive})
    require_positive_class(scheme, annotator.classes)
    return positive_class(scheme, annotator.classes)


def _truths(
    records: Sequence[Record], annotator: Annotator, data: ExternalData
) -> tuple[dict[str, LabelSet | None], list[LeftOut]]:
    """Return the labels of the images to score, by image id, and the images that are left out."""
    scheme = data.scheme or annotator.scheme
    if scheme.axes and annotator.scheme.axes:  # Whole codes give the classes of every such scheme.
        scheme = annotator.scheme
    _require_labels(records, scheme)
    DataSet(records).require_clear_labels(scheme)
    DataSet(records).labels(scheme)
    labels = LabelMap(scheme, annotator.scheme, annotator.classes, data.rules).truths(records)
    pairs = list(zip(records, labels, strict=True))
    truths = {record.id: truth for record, truth in pairs if not isinstance(truth, str)}
    return truths, [LeftOut(record, reason) for record, reason in pairs if isinstance(reason, str)]


def _require_labels(records: Sequence[Record], scheme: Scheme) -> None:
    present = columns_in(records)
    if not (missing := [column for column in scheme.table_columns if column not in present]):
        return
    if found := [
        name for name, header in zip(scheme.columns, scheme.table_columns, strict=False) if header in present
    ]:
        listed = ",".join(name if name.isidentifier() else f'"{name}"' for name in found)
        advice = f"To score only those that it shares, add {quote(f'scheme.columns=[{listed}]')}"
    elif scheme.axes:
        advice = "Add scheme.column=NAME for a column of IRMA codes, or scheme=column scheme.column=NAME"
    else:
        advice = "Add scheme.column=NAME, or 'scheme.columns=[A,B]' for a yes-or-no column for each label"
    raise IrmanetError(
        f"The data has no labels in a column '{missing[0]}'. It has "
        f"{first_few(present, limit=30) or 'only empty ones'}. {advice}. "
        "--map LABEL=CLASS says which of the model's classes a label stands for."
    )


def _seen_among(records: Sequence[Record], seen: SeenImages, other_site: bool) -> list[LeftOut]:
    known = seen.among(records, by_patient=not other_site)
    if by_patient := sum(item.reason == KNOWN_PATIENT for item in known):
        log(
            f"{by_patient} images are of patients that the model was trained on. "
            "If this is another site, whose ids only happen to be the same, add --other-site."
        )
    return known


def _outputs(annotator: Annotator, records: Sequence[Record]) -> Iterator[Outputs]:
    results = Reading(annotator, [record.path for record in records]).results()
    while batch := list(islice(results, _ROWS_AT_ONCE)):
        rows = []
        for result in batch:
            if isinstance(result, UnreadableImageError):  # It was readable a moment ago.
                raise result
            rows.append(result[1])
        yield Outputs.cat(rows)
