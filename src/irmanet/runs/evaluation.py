"""``irmanet evaluate``: score a finished model on other labelled images, and write a model's scores."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from shlex import quote

from irmanet.archive.reading import Reading
from irmanet.archive.searching import run_index
from irmanet.core.files import write_json
from irmanet.core.fingerprints import fingerprint
from irmanet.core.outputs import output_folder
from irmanet.core.spelling import column_name
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet, read_images, refuse_unreadable, write_left_out
from irmanet.data.groups import with_groups
from irmanet.data.image_store import identify
from irmanet.data.patients import lack_patients, with_dicom_patients
from irmanet.data.readers.images import UnreadableImageError
from irmanet.data.records import LeftOut, Record, by_name, columns_in
from irmanet.data.seen import KNOWN_GROUP, KNOWN_PATIENT, SeenImages
from irmanet.data.sources import FolderSource, UserSource
from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.estimates import EstimateTables, refuse_patient_column, require_subgroups
from irmanet.evaluation.evaluator import SplitScores
from irmanet.evaluation.label_map import LabelMap, Rule, read_rules
from irmanet.evaluation.metrics import as_macro_means, require_positive_class
from irmanet.evaluation.reporting import EvaluationReport, write_predictions, write_with_probabilities
from irmanet.evaluation.scores import Scores, score
from irmanet.irma import LabelSet, Scheme, Terms
from irmanet.irma.error import Decoding
from irmanet.irma.schemes import positive_class
from irmanet.models.annotator import Annotator, Outputs
from irmanet.models.annotator.storage import model_folder
from irmanet.models.retrieval import Index
from irmanet.runs.folder import Run
from irmanet.runs.format1 import seen_images
from irmanet.runs.layout import EVALUATION_FILE, Evaluation, File, Training

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ExternalData:
    """Labelled images, and how to read them.

    Attributes:
        source: Given the model's scheme, returns the source at ``path``, and the scheme that says where its
            labels are, if they are not where the model's training data had them.
        maps: ``LABEL=CLASS`` for each label that stands for one of the model's classes.
        map_table: A table of more such pairs.
        by: The columns whose values divide the images into subgroups.
        other_site: Whether its patients differ from the model's training patients, whatever their ids.
    """

    path: Path
    source: Callable[[Scheme], tuple[UserSource, Scheme | None]]
    maps: Sequence[str]
    map_table: Path | None
    by: Sequence[str]
    skip_unreadable: bool
    other_site: bool

    @property
    def subgroups(self) -> list[str]:
        return list(dict.fromkeys(map(column_name, self.by)))


def evaluate(
    model: Path,
    data: ExternalData,
    out: Path,
    force: bool,
    decode: Decoding | None,
    code_table: Path | None,
    trust: Collection[str],
) -> None:
    """Score a model, write the results into the folder ``out``, and print them."""
    rules = read_rules(data.maps, data.map_table)
    with output_folder(out, "evaluate", force, [model, data.path, code_table, data.map_table]) as folder:
        annotator, terms = Annotator.load(model, trust=trust), Terms(code_table)
        annotator.choose_decoding(decode)
        index = seen = None
        if home := run_index(model):
            index = Index.load(home, annotator.fingerprint())
            seen = SeenImages.load(home) or seen_images(Run(home.parent), index)
        scores, left_out = _score(annotator, data, rules, index, seen)
        EvaluationReport(scores, annotator.scheme, terms).write(folder)
        tables = EstimateTables.of(scores, annotator.scheme, data.subgroups)
        tables.write(folder)
        write_left_out(folder, left_out)
        description = _describe(model_folder(model).resolve(), annotator, data.path.absolute(), scores)
        write_json(folder / EVALUATION_FILE, description.model_dump(mode="json"))
        metrics = {f"test/{name}": value for name, value in scores.metrics.items()}
        write_json(folder / File.METRICS, metrics)
    tables.print(metrics)
    if left_out:
        print(f"{len(left_out)} images were left out; {out / File.SKIPPED} says why.")
    if index is None:
        print("This model came without its index, so images that it was trained on cannot be recognised.")
    print(f"Results: {out}")


def write_scores(folder: Path, scores: SplitScores, scheme: Scheme, terms: Terms, with_images: bool) -> None:
    """Write the index and the test report of a run or an ensemble, but not its metrics."""
    scores.index.save(folder / File.INDEX)
    if scores.val:
        write_predictions(folder / File.VALIDATION, scores.val, scheme)
    if scores.test:
        EvaluationReport(scores.test, scheme, terms).write(folder, with_images)
    if pooled := scores.out_of_fold:
        write_with_probabilities(
            folder / File.OUT_OF_FOLD_TABLE, pooled.scores, scheme, "image_id", "fold", pooled.folds
        )
        report = EvaluationReport(pooled.scores, scheme, terms, "out-of-fold images")
        # With test images, the run has pictures of mistakes already.
        report.write(folder / File.OUT_OF_FOLD, with_images and not scores.test)


def _describe(model: Path, annotator: Annotator, dataset: Path, scores: Scores) -> Evaluation:
    """Describe an evaluation's model and images well enough for a report."""
    scheme, training = annotator.scheme, None
    if renamed := scores.positive != positive_class(scheme, annotator.classes):
        scheme = scheme.model_copy(update={"positive": scores.positive})
    if model.name == File.MODEL and (run := Run(model.parent)).exists:
        metrics = {name: value for name, value in run.metrics().items() if "test/" not in name}
        training = Training(
            state=run.state.model_copy(update={"server": None}),
            config=run.stored_config | {"decode": annotator.decode, "scheme": scheme.model_dump()},
            # The run's metrics must not pass for those of another positive class.
            metrics=as_macro_means(metrics) if renamed else metrics,
        )
    return Evaluation(
        data=dataset.resolve().name if dataset.is_dir() else f"{dataset.parent.name}/{dataset.name}",
        test_set=fingerprint(
            [(i.record.id, i.record.content, i.truth, sorted(i.unknown)) for i in scores.images]
        ),
        scheme=scheme,
        decode=annotator.decode,
        training=training,
    )


def _score(
    annotator: Annotator,
    data: ExternalData,
    rules: Sequence[Rule],
    index: Index | None,
    seen: SeenImages | None,
) -> tuple[Scores, list[LeftOut]]:
    """Score the test images, or all if none are named, except those that the model has seen.

    Args:
        index: The model's training images. Without it, retrieval is not scored.
        seen: Hashes of those images and their patients. Without the hashes, overlap is not detected.
    """
    source, scheme = data.source(annotator.scheme)
    positive = _named_positive_class(annotator, scheme)
    if scheme and scheme.threshold not in (None, annotator.scheme.threshold):
        raise IrmanetError("scheme.threshold has no effect here: the model keeps what its validation chose.")
    for column in data.subgroups:
        refuse_patient_column(column, getattr(source, "patient", None))
    if isinstance(source, FolderSource):
        source = source.model_copy(update={"columns": (*source.columns, *data.subgroups)})
    listed = by_name(source.listed())
    chosen = [record for record in listed if record.split == "test"] or listed
    truths, unfit = _truths(chosen, annotator, scheme or annotator.scheme, rules)
    records, unreadable = read_images([record for record in chosen if record.id in truths], identify)
    if not (data.skip_unreadable or source.skip_unreadable):
        refuse_unreadable(unreadable, len(truths), "--skip-unreadable")
    if source.finds_patients and lack_patients(listed):
        # If an anonymiser gave all files one id, ignore it, unless the model has recorded patients.
        records = with_dicom_patients(records, unless_all_alike=not (seen and seen.patients))
    records = with_groups(records, getattr(source, "group", None))
    known = _seen_among(records, seen, data.other_site) if seen else []
    names = {item.record.id for item in known}
    if not (records := [record for record in records if record.id not in names]):
        raise IrmanetError(
            "Nothing is left to score: each image is unreadable or its label is left out, or the model has "
            "seen it, its patient or its group."
        )
    if seen and (adapted := seen.among(records, by_patient=not data.other_site, unlabelled=True)):
        log(
            f"The model was adapted on {len(adapted)} of these {len(records)} images or on their patients "
            "(data.unlabelled). It did not see their labels, so they are scored, but it may do worse on "
            "new images."
        )
    for column in data.subgroups:
        require_subgroups(records, column)
    labels = [truths[record.id] for record in records]
    scores = score(annotator, records, _outputs(annotator, records), index, labels, positive=positive)
    return scores, [*unfit, *unreadable, *known]


def _named_positive_class(annotator: Annotator, asked: Scheme | None) -> str | None:
    """The model's class that the command's ``scheme.positive`` names."""
    if not asked or asked.positive is None:
        return None
    scheme = annotator.scheme.model_copy(update={"positive": asked.positive})
    require_positive_class(scheme, annotator.classes)
    return positive_class(scheme, annotator.classes)


def _truths(
    records: Sequence[Record], annotator: Annotator, scheme: Scheme, rules: Sequence[Rule]
) -> tuple[dict[str, LabelSet | None], list[LeftOut]]:
    """Return the labels of the images to score, by image id, and the images that are left out."""
    if scheme.axes and annotator.scheme.axes:  # Whole codes give the classes of every such scheme.
        scheme = annotator.scheme
    model = annotator.scheme
    if model.is_ordered and not rules:  # The data's grades or numbers lie on the model's scale.
        scheme = model.model_copy(update={"column": scheme.column})
    elif model.is_ordered and not scheme.is_multilabel:
        scheme = Scheme(name="column", column=scheme.column)
    _require_labels(records, scheme)
    DataSet(records).require_clear_labels(scheme)
    DataSet(records).labels(scheme)
    labels = LabelMap(scheme, model, model.order or annotator.classes, rules).truths(records)
    pairs = list(zip(records, labels, strict=True))
    truths = {record.id: truth for record, truth in pairs if not isinstance(truth, str)}
    return truths, [LeftOut(record, reason) for record, reason in pairs if isinstance(reason, str)]


def _require_labels(records: Sequence[Record], scheme: Scheme) -> None:
    present = sorted(columns_in(records))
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
    for reason, kind in {KNOWN_PATIENT: "patients", KNOWN_GROUP: "groups"}.items():
        if count := sum(item.reason == reason for item in known):
            log(
                f"{count} images are of {kind} that the model was trained on. "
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
