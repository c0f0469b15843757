import weakref

import numpy as np
import pytest
from PIL import Image

from irmanet import Annotator
from irmanet.annotator.annotator import Outputs
from irmanet.data.label_table import read_label_table
from irmanet.files import read_csv, write_csv
from irmanet.irma import irma_error
from irmanet.retrieval import Index
from irmanet.scoring.assessment import assess
from tests.harness import AUTOENCODER, DISCRIMINANT, FOREST, METHODS, NETWORK, SCHEMES, metrics_of

ON_ARCHIVE = ("data=table", "data.file=archive/labels.csv")


@pytest.mark.parametrize("method", METHODS)
def test_one_run_reports_all_five_accuracies_of_the_same_predictions(trained, method):
    metrics, rows = metrics_of(trained(method)), read_csv(trained(method) / "predictions.csv")
    for at, axis in enumerate(SCHEMES.split(",")[:4]):
        right = [row["truth"].split("-")[at] == row["prediction"].split("-")[at] for row in rows]
        assert metrics["test/accuracy"] <= metrics[f"test/{axis}_accuracy"] == pytest.approx(np.mean(right))


def test_wildcards_are_marked_wherever_a_result_is_shown(work, irmanet, demo_table):
    closing = irmanet("train", *AUTOENCODER, "decode=wildcards", "hydra.run.dir=run").out
    metrics, rows = metrics_of(work / "run"), read_csv(work / "run/predictions.csv")
    errors = [irma_error(row["truth"], row["prediction"]) for row in rows]
    assert metrics["test/wildcard_error"] == pytest.approx(sum(errors))
    exact = [row["truth"] == row["prediction"].replace("*", "0") for row in rows]
    assert metrics["test/accuracy"] == pytest.approx(np.mean(exact))
    assert not any(name.partition("/")[2].startswith("irma_error") for name in metrics)
    assert not any("*" in row["match"] for row in read_csv(work / "run/matches.csv"))
    for shown in (
        closing,
        irmanet("score", "run/predictions.csv", "run/predictions.csv").out,
        *(irmanet("report", "run", "--measure", m).out for m in ("accuracy", "error", "wildcard_error")),
    ):
        assert "with wildcards" in shown
    irmanet("index", "run", demo_table.parent, "--out", "index")
    irmanet("search", "run", demo_table.parent, "--index", "index", "--out", "found.csv")
    assert "*" not in (work / "found.csv").read_text()
    irmanet("evaluate", "run", demo_table, "--decode", "least_error", "--out", "plain")
    assert "test/irma_error" in metrics_of(work / "plain")
    assert "*" not in (work / "plain/predictions.csv").read_text()


def test_refitting_trains_on_all_and_validates_on_what_each_fold_held_out(work, irmanet, trained):
    irmanet("train", *DISCRIMINANT, "split.folds=3", "split.refit=true", "hydra.run.dir=run")
    metrics, folds = metrics_of(work / "run"), read_csv(work / "run/folds.csv")
    assert (metrics["train/images"], metrics["val/images"], metrics["test/images"]) == (36, 36, 12)
    assert metrics["val/accuracy"] == pytest.approx(metrics["cv_mean/val/accuracy"], abs=0.06)
    assert not any(name.startswith("test/") for name in folds[0])
    assert len({row["image_id"] for row in read_csv(work / "run/validation.csv")}) == 36
    assert Annotator.load(work / "run").limits is not None
    assert "no common validation" in irmanet("report", "run", trained("forest")).out
    assert len(list(work.glob("outputs/cache/stages*/features*"))) == 6  # Three views, and their mirrors.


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


def test_predict_flags_noise_and_still_names_a_code(work, irmanet, trained, demo_table):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70), dtype=np.uint8)).save("noise.png")
    known = demo_table.parent / "images/synthetic-0000.png"
    irmanet("predict", trained("discriminant"), "noise.png", known, "--out", "out.csv")
    rows = read_csv(work / "out.csv")
    assert [(row["flag"], len(row["prediction"])) for row in rows] == [("unfamiliar", 16), ("", 16)]
    assert "UNFAMILIAR" in irmanet("predict", trained("discriminant"), "noise.png").out


def test_a_model_without_validation_images_says_that_it_checked_nothing(work, irmanet, demo_table):
    irmanet("train", *FOREST, "split.validation=0", "hydra.run.dir=run")
    irmanet("predict", "run", demo_table.parent / "images/synthetic-0000.png", "--out", "out.csv")
    assert read_csv(work / "out.csv")[0]["flag"] == "unchecked"


def test_scoring_holds_one_batch_of_probabilities_at_a_time(trained, demo_table):
    annotator, held = Annotator.load(trained("forest")), []
    records = read_label_table(demo_table)

    def batches():
        for start in range(0, 48, 8):
            outputs = Outputs.of(annotator.analyse(record.path for record in records[start : start + 8]))
            held.append(weakref.ref(outputs.probabilities))
            assert sum(batch() is not None for batch in held) <= 2
            yield outputs

    index = Index.load(trained("forest") / "index")
    whole = Outputs.of(annotator.analyse(record.path for record in records))
    assert assess(annotator, records, batches(), index).metrics == pytest.approx(
        assess(annotator, records, [whole], index).metrics
    )
