"""The metrics of a test with confidence intervals, overall and by subgroup, as CSV and in the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from irmanet.core.files import write_csv
from irmanet.core.spelling import column_name
from irmanet.core.terminal import print_table
from irmanet.data.patients import names_patients
from irmanet.data.records import Record, columns_in
from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.answers import GROUPS
from irmanet.evaluation.intervals import Estimate
from irmanet.evaluation.metrics import OneClass, describe_metrics
from irmanet.evaluation.ordered import agreements
from irmanet.evaluation.scores import Scores
from irmanet.evaluation.statistics import ImageMean, Jackknife, Statistic, renumbered, statistics_of
from irmanet.irma import Scheme
from irmanet.irma.error import error_name, image_error
from irmanet.irma.schemes import ROW_SEPARATOR

MOST_SUBGROUPS = 200
_FEW = 5  # In a small test, up to this many subgroups may well have one patient each.
_HEADER = ("class", "images", "patients", "positives", "metric", "value", "low", "high")
_MOST_CLASSES_PRINTED = 30


@dataclass(frozen=True)
class Estimates:
    """Metrics with their intervals, for one class or, if ``label`` is None, over all classes.

    Attributes:
        images: How many images are labelled or, for one class, have that class known.
        patients: How many patients those images show; None if patients are not known.
        positives: How many images have the class.
    """

    label: str | None
    images: int
    patients: int | None
    positives: int | None
    metrics: dict[str, Estimate]


def estimates(scores: Scores, scheme: Scheme, among: Sequence[int] | None = None) -> list[Estimates]:
    """Return the summary (the positive class's, if any) and each class's estimates, for ``among`` or all."""
    every = range(len(scores.images)) if among is None else among
    labelled = [(at, truth) for at in every if (truth := scores.images[at].truth) is not None]
    if not labelled:
        return []
    positions = np.array([at for at, _ in labelled])
    groups = None if scores.patient_groups is None else scores.patient_groups[positions]
    has_patients = groups is not None or len({scores.images[at].record.patient for at in positions}) > 1
    by_class = []

    def patients(rows: np.ndarray) -> int | None:
        return len(rows if groups is None else np.unique(groups[rows])) if has_patients else None

    def keep(one: OneClass, metrics: dict[str, Jackknife]) -> None:
        counts = len(one.true), patients(one.positions), int(one.true.sum())
        by_class.append(Estimates(one.label, *counts, _intervals(metrics)))

    overall: dict[str, Statistic] = {}
    if scheme.is_ordered:
        truths, images = [truth for _, truth in labelled], [scores.images[at] for at in positions]
        said, numbered = [image.prediction for image in images], renumbered(groups)
        overall |= agreements(scheme, truths, said, scores.known_classes, numbered)
    if scheme.is_regression:
        overall["coverage"] = ImageMean(np.array([i.is_covered for i in images], float), numbered, True)
    else:
        overall |= statistics_of(scores.answers(scheme, positions), groups, keep, scores.positive)
    if not scheme.is_multilabel:
        overall.pop("sample_f1", None)
    for name in {f"{error_name(scheme, wildcards)}_mean" for wildcards in (False, True)} & {*scores.metrics}:
        errors = [image_error(scheme, truth, scores.images[at].prediction) for at, truth in labelled]
        overall[name] = ImageMean(np.array(errors), renumbered(groups), is_share=False)
    summary = Estimates(None, len(positions), patients(np.arange(len(positions))), None, _intervals(overall))
    return [summary, *by_class]


def _intervals(statistics: Mapping[str, Statistic]) -> dict[str, Estimate]:
    return {name: statistic.interval() for name, statistic in statistics.items()}


def subgroups(scores: Scores, scheme: Scheme, column: str) -> Iterator[tuple[str, list[Estimates]]]:
    """Yield the estimates for each value of a column. Images with an empty cell come last, under ``""``."""
    positions = _by_value([image.record for image in scores.images], column)
    for value in sorted(positions, key=lambda text: (not text, text.zfill(12) if text.isdecimal() else text)):
        if found := estimates(scores, scheme, positions[value]):
            yield value, found


def refuse_patient_column(column: str, patient_column: str | None) -> None:
    if names_patients(column) or column == column_name(patient_column or ""):
        raise _of_patients(column)


def require_subgroups(records: Sequence[Record], column: str) -> None:
    values = [positions for value, positions in _by_value(records, column).items() if value]
    if not values:
        raise IrmanetError(
            f"--by {column}: the images to score have no values in such a column. "
            f"They have {first_few(sorted(columns_in(records)), limit=30)}."
        )
    if len(values) > _FEW and all(
        len({records[at].patient or at for at in positions}) == 1 for positions in values
    ):
        raise _of_patients(column)
    if len(values) > MOST_SUBGROUPS:
        raise IrmanetError(
            f"--by {column} would make {len(values)} subgroups, and the limit is {MOST_SUBGROUPS}. "
            "Add a column that groups its values."
        )


def _of_patients(column: str) -> IrmanetError:
    return IrmanetError(
        f"--by {column}: that column identifies patients, and the results would name them. "
        "Choose a column whose values many patients share, such as sex or site."
    )


def _by_value(records: Sequence[Record], column: str) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for at, record in enumerate(records):
        positions[record.labels.get(column, "").replace(ROW_SEPARATOR, "|")].append(at)
    return positions


@dataclass(frozen=True)
class EstimateTables:
    """Metrics with intervals, overall and by subgroup. Each list has the summary first, then each class.

    Attributes:
        by: The subgroups' estimates, by column and then by value.
        positive: The positive class, whose metrics then replace the macro means in the summary.
        groups: Like ``overall``, for the groups of ``data.group``.
    """

    overall: Sequence[Estimates]
    by: Mapping[str, Mapping[str, Sequence[Estimates]]]
    by_patient: bool
    positive: str | None
    groups: Sequence[Estimates] = ()

    @classmethod
    def of(cls, scores: Scores, scheme: Scheme, columns: Sequence[str]) -> Self:
        by = {column: dict(subgroups(scores, scheme, column)) for column in columns}
        groups = estimates(scores.groups, scheme) if scores.groups else []
        return cls(estimates(scores, scheme), by, scores.patient_groups is not None, scores.positive, groups)

    def write(self, folder: Path) -> None:
        write_csv(folder / "intervals.csv", _HEADER, _rows(self.overall))
        if self.groups:
            write_csv(folder / GROUPS / "intervals.csv", _HEADER, _rows(self.groups))
        if self.by:
            parts = ((column, *part) for column, values in self.by.items() for part in values.items())
            rows = ((column, value, *row) for column, value, subgroup in parts for row in _rows(subgroup))
            write_csv(folder / "subgroups.csv", ("column", "subgroup", *_HEADER), rows)

    def print(self, metrics: Mapping[str, float]) -> None:
        """Print the tables. ``metrics`` holds every metric, with or without an interval."""
        summary = {f"test/{name}": e for part in self.overall[:1] for name, e in part.metrics.items()}
        summary |= {f"test/group_{name}": e for part in self.groups[:1] for name, e in part.metrics.items()}
        rows = (
            [name, str(value) if isinstance(value, int) else f"{value:.4g}", _range(summary.get(name))]
            for name, value in metrics.items()
        )
        note = f"Intervals resample {'patients' if self.by_patient else 'images'}."
        note += f" {describe_metrics(self.positive)}" if self.overall[1:] else ""
        print_table(["metric", "value", "95% interval"], rows, note=note)
        if 0 < len(classes := self.overall[1:]) <= _MOST_CLASSES_PRINTED:
            counts = [[str(part.label), f"{part.positives} of {part.images}"] for part in classes]
            _print(["class", "images"], counts, classes, "Each class against the others")
        note = "Macro means are over the classes that a subgroup has."
        note = f"{describe_metrics(self.positive) if self.positive else note} subgroups.csv has each class."
        note = note if classes else ""
        for column, values in self.by.items():
            parts = [subgroup[0] for subgroup in values.values()]
            counts = [
                [value or "(empty)", str(part.images), str(part.patients or "-")]
                for value, part in zip(values, parts, strict=True)
            ]
            _print([column, "images", "patients"], counts, parts, f"By {column}", note)


def _rows(parts: Sequence[Estimates]) -> Iterator[tuple[object, ...]]:
    for part in parts:
        for name, estimate in part.metrics.items():
            yield part.label, part.images, part.patients, part.positives, name, *astuple(estimate)


def _print(
    header: list[str], counts: list[list[str]], parts: Sequence[Estimates], title: str, note: str = ""
) -> None:
    fullest_first = sorted(parts, key=lambda part: -len(part.metrics))
    names = list(dict.fromkeys(name for part in fullest_first for name in part.metrics))
    rows = (
        [*cells, *(f"{e.mean:.3f} {_range(e)}" if (e := part.metrics.get(name)) else "-" for name in names)]
        for cells, part in zip(counts, parts, strict=True)
    )
    print_table([*header, *names], rows, title, note)


def _range(estimate: Estimate | None) -> str:
    return f"[{estimate.low:.3f}, {estimate.high:.3f}]" if estimate else ""
