"""A run's curves as a CSV file, with one row per curve and step even if a step was repeated."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from irmanet.core.files import read_csv, write_csv


class Point(NamedTuple):
    name: str
    step: int
    value: float
    milliseconds: int


def read_curves(path: Path) -> list[Point]:
    rows = read_csv(path) if path.exists() else []
    return [
        Point(row["name"], int(row["step"]), float(row["value"]), int(row["milliseconds"])) for row in rows
    ]


def extend_curves(path: Path, points: Iterable[Point]) -> None:
    known = {(point.name, point.step): point for point in read_curves(path)}
    count = len(known)
    for point in points:
        known.setdefault((point.name, point.step), point)
    if len(known) > count:
        write_csv(path, Point._fields, known.values())
