import pytest

from irmanet import Annotator
from irmanet.core.files import read_csv, write_csv
from tests.harness import DISCRIMINANT, FOREST, NETWORK, metrics_of

ON_ARCHIVE = ("data=table", "data.file=archive/labels.csv")


def test_refitting_trains_on_all_and_validates_on_what_each_fold_held_out(work, irmanet, trained):
    irmanet("train", *DISCRIMINANT, "split.folds=3", "split.refit=true", "hydra.run.dir=run")
    metrics, folds = metrics_of(work / "run"), read_csv(work / "run/folds.csv")
    assert (metrics["train/images"], metrics["val/images"], metrics["test/images"]) == (36, 36, 12)
    assert metrics["val/accuracy"] == pytest.approx(metrics["cv_mean/val/accuracy"], abs=0.06)
    assert not any(name.startswith("test/") for name in folds[0])
    assert len({row["image_id"] for row in read_csv(work / "run/validation.csv")}) == 36
    assert Annotator.load(work / "run").limits is not None
    assert "no common validation" in irmanet("report", "run", trained("forest")).out
    assert len(list(work.glob("outputs/cache/stages*/features*"))) == 2  # The images, and their mirrors.


@pytest.mark.parametrize(
    "arguments",
    [DISCRIMINANT, (*NETWORK, "recipe=hierarchical", "trainer.max_epochs=14", "recipe.lr=5e-3")],
    ids=["discriminant", "network"],
)
def test_a_right_breast_is_learnt_from_mirrored_left_ones(work, irmanet, archive, arguments):
    kept = ("1124-310-620-625", "1123-110-500-000")
    rows = [row for row in read_csv(archive) if row["irma_code"] in kept]
    right = [row for row in read_csv(archive) if row["irma_code"] == "1124-310-610-625"]
    write_csv(archive, list(rows[0]), [row.values() for row in rows])
    irmanet("train", *arguments[1:], *ON_ARCHIVE, "hydra.run.dir=run")
    predictions = Annotator.load(work / "run").predict(archive.parent / row["image"] for row in right)
    assert {prediction.label for prediction in predictions} == {"1124-310-610-625"}


def test_a_uniform_prior_holds_common_classes_back_and_validates_by_class(work, irmanet, archive):
    rows = read_csv(archive)
    for row in rows[::2]:
        row["irma_code"] = "1123-110-500-000"
    write_csv(archive, list(rows[0]), [row.values() for row in rows])
    irmanet("train", "-m", *FOREST[1:], *ON_ARCHIVE, "prior=null,uniform", "hydra.sweep.dir=sweep")
    plain, uniform = (Annotator.load(work / f"sweep/prior={prior}") for prior in ("null", "uniform"))
    assert not plain.calibration.bias.any()
    assert uniform.classes[uniform.calibration.bias.argmin()] == "1123-110-500-000"
    assert "no common validation" in irmanet("report", "sweep", "--out", "cells.csv").out
    cell = next(row for row in read_csv(work / "cells.csv") if row["prior"] == "uniform")
    assert float(cell["validation"]) == metrics_of(work / "sweep/prior=uniform")["val/balanced_accuracy"]


def test_a_uniform_prior_treats_a_class_and_its_mirror_image_alike(work, irmanet):
    irmanet("train", *DISCRIMINANT, "prior=uniform", "hydra.run.dir=run")
    annotator = Annotator.load("run")
    bias = dict(zip(annotator.classes, annotator.calibration.bias.tolist(), strict=True))
    assert bias["1121-120-942-700"] == bias["1121-120-943-700"]  # The demo has no right knee.
