"""Comparing what irmanet makes of a release's files with what that release made of them."""

from pathlib import Path

import pytest

from irmanet.core.files import read_csv
from tests.harness import assert_mirrored, curves_of


def assert_same_rows(file, expected, same=("prediction",), near="confidence"):
    """Other processors round differently."""
    rows, expected = read_csv(Path(file)), read_csv(Path(expected))
    assert [[row[name] for name in same] for row in rows] == [
        [row[name] for name in same] for row in expected
    ]
    assert [float(row[near]) for row in rows] == pytest.approx([float(r[near]) for r in expected], abs=2e-3)


def assert_ends_as_it_would_have(run):
    expected = Path("expected", run.relative_to("outputs"))
    for name in ("predictions.csv", "validation.csv"):
        rows, before = read_csv(run / name), read_csv(expected / name)
        for column in ("image_id", "prediction"):
            assert [row[column] for row in rows] == [row[column] for row in before]
        # A model that is finished now has less confidence in novel images, and the same in the others.
        falls = [float(b["confidence"]) - float(r["confidence"]) for r, b in zip(rows, before, strict=True)]
        assert min(falls) == pytest.approx(0, abs=2e-3)
    if (expected / "curves.csv").exists():
        names = {name for name, _ in curves_of(expected)}  # Later releases record more curves.
        curves = {point: value for point, value in curves_of(run).items() if point[0] in names}
        assert curves == pytest.approx(curves_of(expected), abs=2e-3)
    assert_mirrored(run, "outputs/mlflow.db")
