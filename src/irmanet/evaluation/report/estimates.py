"""An evaluation's metrics with their confidence intervals, as CSV files and as tables in the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from irmanet.core.files import write_csv
from irmanet.core.terminal import print_table
from irmanet.evaluation.intervals import Estimate
from irmanet.evaluation.positive_class import describe_figures
from irmanet.evaluation.scores import Scores
from irmanet.evaluation.subgroups import Estimates, estimates, subgroups
from irmanet.irma import Scheme

_HEADER = ("class", "images", "patients", "positives", "metric", "value", "low", "high")
_MOST_CLASSES_PRINTED = 30


@dataclass(frozen=True)
class EstimateTables:
    """Metrics with intervals, overall and by subgroup. Each list has the summary first, then each class.

    Attributes:
        by: The subgroups' estimates, by column and then by value.
        positive: The positive class, whose metrics then replace the macro means in the summary.
    """

    overall: Sequence[Estimates]
    by: Mapping[str, Mapping[str, Sequence[Estimates]]]
    by_patient: bool
    positive: str | None

    @classmethod
    def of(cls, scores: Scores, scheme: Scheme, columns: Sequence[str]) -> Self:
        by = {column: dict(subgroups(scores, scheme, column)) for column in columns}
        return cls(estimates(scores, scheme), by, scores.patient_groups is not None, scores.positive)

    def write(self, folder: Path) -> None:
        write_csv(folder / "intervals.csv", _HEADER, _rows(self.overall))
        if self.by:
            parts = ((column, *part) for column, values in self.by.items() for part in values.items())
            rows = ((column, value, *row) for column, value, subgroup in parts for row in _rows(subgroup))
            write_csv(folder / "subgroups.csv", ("column", "subgroup", *_HEADER), rows)

    def print(self, metrics: Mapping[str, float]) -> None:
        """Print the tables. ``metrics`` holds every metric, with or without an interval."""
        figures = {
            f"test/{name}": estimate for part in self.overall[:1] for name, estimate in part.figures.items()
        }
        rows = (
            [name, str(value) if isinstance(value, int) else f"{value:.4g}", _range(figures.get(name))]
            for name, value in metrics.items()
        )
        note = f"Intervals resample {'patients' if self.by_patient else 'images'}."
        note += f" {describe_figures(self.positive)}" if self.overall else ""
        print_table(["metric", "value", "95% interval"], rows, note=note)
        if 0 < len(classes := self.overall[1:]) <= _MOST_CLASSES_PRINTED:
            counts = [[str(part.label), f"{part.positives} of {part.images}"] for part in classes]
            _print(["class", "images"], counts, classes, "Each class against the others")
        for column, values in self.by.items():
            parts = [subgroup[0] for subgroup in values.values()]
            counts = [
                [value or "(empty)", str(part.images), str(part.patients or "-")]
                for value, part in zip(values, parts, strict=True)
            ]
            note = "Macro means are over the classes that a subgroup has."
            note = (
                f"{describe_figures(self.positive) if self.positive else note} subgroups.csv has each class."
            )
            _print([column, "images", "patients"], counts, parts, f"By {column}", note)


def _rows(parts: Sequence[Estimates]) -> Iterator[tuple[object, ...]]:
    for part in parts:
        for name, estimate in part.figures.items():
            yield part.label, part.images, part.patients, part.positives, name, *astuple(estimate)


def _print(
    header: list[str], counts: list[list[str]], parts: Sequence[Estimates], title: str, note: str = ""
) -> None:
    names = list(
        dict.fromkeys(name for p in sorted(parts, key=lambda p: -len(p.figures)) for name in p.figures)
    )
    rows = (
        [*cells, *(f"{e.mean:.3f} {_range(e)}" if (e := part.figures.get(name)) else "-" for name in names)]
        for cells, part in zip(counts, parts, strict=True)
    )
    print_table([*header, *names], rows, title, note)


def _range(estimate: Estimate | None) -> str:
    return f"[{estimate.low:.3f}, {estimate.high:.3f}]" if estimate else ""
