"""Grades, numbers, operating points, groups and out-of-fold predictions, through the commands.

All data is synthetic. The runs are shared, and only read.
"""

import json
import shutil
from contextlib import chdir

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from irmanet import Annotator
from irmanet.data import draw_bones
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import compose_launch
from irmanet.models.layers import fix_statistics
from irmanet.runs.layout import uploads
from tests.harness import AUTOENCODER, BEST, NETWORK, drawing, metrics_of

ORDER = ["none", "mild", "@moderate", "severe"]
FRACTURE = ("scheme=column", "scheme.column=fracture", "scheme.threshold=sensitivity:0.8", "data.group=study")
LENGTH = ("scheme=regression", "scheme.column=change", "data.group=study")
DENSITY = ("scheme=ordinal", "scheme.column=words", f"scheme.order={ORDER}")
RUNS = {
    "length": (*AUTOENCODER[1:], *LENGTH),
    "length-best": (*(one for one in BEST[1:] if "variants" not in one), "model.upright=false", *LENGTH),
    "density": (*NETWORK[1:], "input=original", "trainer.max_epochs=1", *DENSITY, "decode=least_error"),
    "fracture": (*BEST[1:], "model.upright=false", "model.variants=0", *FRACTURE, "split.test=0"),
}


@pytest.fixture(scope="session")
def table(shared):
    def draw(folder):
        rows = pd.read_csv(path := draw_bones(folder, patients=24))
        rows.assign(change=(rows.length - 160).round(1), words=np.take(ORDER, rows.density)).to_csv(
            path, index=False
        )

    return shared("bones", draw) / "labels.csv"


@pytest.fixture(scope="session")
def run_of(shared, warm, table, irmanet):
    home = shared("bone-runs", warm)

    def trained(name):
        def train(_):
            with chdir(home), drawing(name == "length"):
                irmanet("train", "data=table", f"data.file={table}", *RUNS[name], f"hydra.run.dir={name}")

        shared(f"bones-{name}", train)
        return home / name

    return trained


def assert_numbers_score_as_in_scikit_learn(rows, metrics, prefix):
    expected = {
        "mae": sk.mean_absolute_error(rows.truth, rows.prediction),
        "rmse": sk.root_mean_squared_error(rows.truth, rows.prediction),
        "r2": sk.r2_score(rows.truth, rows.prediction),
        "coverage": rows.truth.between(rows.low, rows.high).mean(),
    }
    assert {name: metrics[prefix + name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["length", "length-best"])
def test_a_regression_is_scored_as_in_scikit_learn_and_its_model_repeats_it(
    work, irmanet, run_of, table, name
):
    run, metrics = run_of(name), metrics_of(run_of(name))
    rows = pd.read_csv(run / "predictions.csv")
    assert_numbers_score_as_in_scikit_learn(rows, metrics, "test/")
    assert_numbers_score_as_in_scikit_learn(
        pd.read_csv(run / "group_predictions.csv"), metrics, "test/group_"
    )
    assert metrics["test/mae"] < metrics["test/median_mae"]
    assert metrics["val/coverage"] >= 0.9
    assert (run / "bland_altman.png").exists()
    assert "test/accuracy" not in metrics
    irmanet("predict", run, *(table.parent / image for image in rows.image_id), "--out", "again.csv")
    columns = ["prediction", "low", "high"]
    assert pd.read_csv("again.csv")[columns].to_numpy() == pytest.approx(rows[columns].to_numpy(), abs=0.11)


def test_regressions_are_combined_evaluated_and_compared(work, irmanet, run_of, table):
    runs = run_of("length"), run_of("length-best")
    irmanet("ensemble", *runs, "--out", "both")
    assert_numbers_score_as_in_scikit_learn(
        pd.read_csv("both/predictions.csv"), metrics_of(work / "both"), "test/"
    )
    assert "cannot be voted" in irmanet("ensemble", *runs, "--combine", "vote", "--out", "no", expect=1).err
    irmanet("evaluate", runs[0], table, "data.group=study", "--by", "fracture", "--out", "tested")
    assert metrics_of(work / "tested")["test/group_mae"] == pytest.approx(
        metrics_of(runs[0])["test/group_mae"], abs=0.1
    )
    assert {"mae", "r2", "coverage"} < {*pd.read_csv("tested/groups/intervals.csv").metric}
    irmanet("report", *runs, "both", "--out", "cells.csv")
    cells = pd.read_csv("cells.csv")
    assert sorted(cells["mean"]) == pytest.approx(
        sorted(metrics_of(one)["test/mae"] for one in (*runs, work / "both"))
    )
    assert cells["mean"].between(cells.low, cells.high, "neither").all()
    assert cells.p.notna().sum() == 2


@pytest.mark.slow
def test_an_exported_regression_gives_the_number_and_its_interval(work, irmanet, run_of, table):
    rows = pd.read_csv(run_of("length") / "predictions.csv")
    irmanet("export", run_of("length"), "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    inputs = Annotator.load(run_of("length")).inputs([table.parent / image for image in rows.image_id])
    (probabilities,) = session.run(["probabilities"], {"inputs": inputs.cpu().numpy()})
    classes, interval = (
        json.loads(session.get_modelmeta().custom_metadata_map[key]) for key in ("classes", "interval")
    )
    means = probabilities @ np.array(classes, float)
    spreads = np.sqrt(probabilities @ np.array(classes, float) ** 2 - means**2) + interval["least_spread"]
    assert means + interval["scale"] * spreads == pytest.approx(rows.high, abs=0.11)


def test_named_grades_are_scored_in_their_order(work, irmanet, run_of, table):
    run, metrics = run_of("density"), metrics_of(run_of("density"))
    rows = pd.read_csv(run / "predictions.csv", keep_default_na=False)
    true, said = ([ORDER.index(cell.lstrip("'")) for cell in rows[key]] for key in ("truth", "prediction"))
    assert metrics["test/kappa"] == pytest.approx(
        sk.cohen_kappa_score(true, said, labels=range(4), weights="quadratic")
    )
    assert metrics["test/mae"] == pytest.approx(sk.mean_absolute_error(true, said))
    assert Annotator.load(run).classes == ORDER
    assert "finetune/val_mae" in (run / "curves.csv").read_text()
    assert f"{metrics['test/kappa']:.3f} [" in irmanet("report", run).out
    maps = [f"--map={number}={grade}" for number, grade in enumerate(ORDER)]
    irmanet("evaluate", run, table, "scheme.column=density", *maps, "--out", "tested")
    assert metrics_of(work / "tested")["test/kappa"] == pytest.approx(metrics["test/kappa"])


def test_every_image_and_study_has_one_out_of_fold_prediction(run_of, table):
    run, metrics = run_of("fracture"), metrics_of(run_of("fracture"))
    rows = pd.read_csv(run / "out_of_fold.csv").merge(
        pd.read_csv(table), left_on="image_id", right_on="image"
    )
    splits = pd.read_csv(run / "splits.csv", index_col="image_id")
    assert len(rows) == len(splits) == 96
    assert all(splits.loc[row.image_id, f"fold{row.fold}"] == "val" for row in rows.itertuples())
    studies = pd.read_csv(run / "out_of_fold/group_predictions.csv", index_col="group").sort_index()
    columns = ["truth", "prediction", "p_1"]
    assert studies[columns].to_numpy() == pytest.approx(rows.groupby("study")[columns].max().to_numpy())
    for prefix, part in (("out_of_fold/", rows), ("out_of_fold/group_", studies)):
        expected = {
            "sensitivity": sk.recall_score(part.truth, part.prediction),
            "specificity": sk.recall_score(part.truth, part.prediction, pos_label=0),
            "ppv": sk.precision_score(part.truth, part.prediction),
            "npv": sk.precision_score(part.truth, part.prediction, pos_label=0),
            "f1": sk.f1_score(part.truth, part.prediction),
            "auroc": sk.roc_auc_score(part.truth, part.p_1),
            "average_precision": sk.average_precision_score(part.truth, part.p_1),
        }
        assert {name: metrics[prefix + name] for name in expected} == pytest.approx(expected)
    assert "out-of-fold images" in (run / "out_of_fold/classes.html").read_text()


def test_the_model_keeps_the_point_that_validation_chose(work, irmanet, run_of, table):
    run, metrics = run_of("fracture"), metrics_of(run_of("fracture"))
    assert 0.8 <= metrics["val/sensitivity"] <= 0.9
    assert Annotator.load(run).threshold == metrics["threshold"]
    for number in range(8):
        (folder := work / "archive" / f"s{number // 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(table.parent / f"images/synthetic-{number // 2:04}-{number % 2}.png", folder)
    (work / "archive/s0/broken.png").write_text("no image")
    for flags, out in (((), "images.csv"), (("--group", "folder"), "studies.csv")):
        irmanet("predict", run, "archive", "--probabilities", *flags, "--out", out, expect=1)
    images, studies = (pd.read_csv(out).dropna(subset="prediction") for out in ("images.csv", "studies.csv"))
    assert (images.prediction == (images.p_1 > metrics["threshold"])).all()
    assert studies.p_1.tolist() == images.p_1.to_numpy().reshape(4, 2).max(1).tolist()
    assert (studies.group.tolist(), {*studies.images}) == ([f"archive/s{n}" for n in range(4)], {2})


def test_a_report_takes_the_out_of_fold_studies_and_refuses_a_run_without_any(work, irmanet, run_of):
    told = irmanet(
        "report", run_of("fracture"), "--groups", "--measure", "sensitivity", "--out", "cells.csv"
    ).out
    assert "Out-of-fold sensitivity in % (finding: 1)" in told
    expected = metrics_of(run_of("fracture"))["out_of_fold/group_sensitivity"]
    assert pd.read_csv("cells.csv")["mean"].item() == pytest.approx(expected)
    assert "data.group" in irmanet("report", run_of("density"), "--groups", expect=1).err


def test_a_server_gets_no_groups_name_unasked_and_rm_leaves_nothing(work, irmanet, run_of):
    run = shutil.copytree(run_of("fracture"), work / "copy")
    sent = [path for name in uploads(names=False, pictures=False) if (path := run / name).is_file()]
    assert run / "out_of_fold/groups/classes.csv" in sent
    assert not [path for path in sent if b"\ns10," in path.read_bytes() or b"synthetic-" in path.read_bytes()]
    irmanet("rm", run, "--yes")
    assert not run.exists()


def test_folds_with_other_bins_are_pooled_without_moving_their_numbers(work, irmanet, table):
    data = ("data=table", f"data.file={table}", *RUNS["length-best"], "split.train_fraction=0.5")
    irmanet("train", *data, "split.folds=3", "hydra.run.dir=run")
    metrics = metrics_of(work / "run")
    assert metrics["out_of_fold/mae"] < 1.25 * metrics["cv_mean/val/mae"]


def test_a_number_is_shown_with_its_interval(work, irmanet, run_of, table):
    run, image = run_of("length-best"), table.parent / "images/synthetic-0000-0.png"
    (said,) = Annotator.load(run).predict([image])
    irmanet("explain", run, image, "--out", "page.html")
    for text in (
        irmanet("predict", run, image).out,
        irmanet("search", run, image).out,
        (work / "page.html").read_text(),
    ):
        assert f"90%: {said.low:g} to {said.high:g}" in text


def test_check_summarises_numbers_and_lists_grades_in_order(work, irmanet, table):
    told = irmanet("check", table, *LENGTH).out
    assert "median" in told
    assert len(told.splitlines()) < 15
    told = irmanet("check", table, *DENSITY).out
    assert sorted(ORDER, key=told.index) == ORDER


def test_models_with_an_operating_point_cannot_vote(work, irmanet, run_of):
    twin = shutil.copytree(run_of("fracture") / "model", work / "twin")
    told = irmanet("ensemble", run_of("fracture"), twin, "--combine", "vote", "--out", "no", expect=1).err
    assert "scheme.threshold" in told


@pytest.mark.slow
def test_a_tuning_of_a_regression_seeks_the_least_error(work, irmanet, table):
    search = ("-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "model.shrinkage=interval(0.01,10)")
    data = ("data=table", f"data.file={table}", *RUNS["length-best"], "split.folds=1", "split.validation=0.3")
    told = irmanet("train", *search, *data, "hydra.sweep.dir=tuning").out
    errors = {trial.name: metrics_of(trial)["val/mae"] for trial in (work / "tuning").glob("trial-*")}
    assert f"{min(errors, key=errors.get)}" in told.rpartition("--like")[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("scheme=column", "scheme.column=density", "scheme.threshold=youden"), "needs a finding"),
        ((*FRACTURE, "split.validation=0"), "needs validation images"),
        (("scheme=ordinal", "scheme.column=density", "data.group=patient"), "which has one label"),
    ],
)
def test_what_cannot_work_is_refused_before_training(work, irmanet, table, overrides, message):
    assert (
        message
        in irmanet("train", "data=table", f"data.file={table}", *AUTOENCODER[1:], *overrides, expect=1).err
    )


def test_a_regression_zooms_only_if_asked():
    def zooms(*overrides):
        (job,) = compose_launch(["model=timm", "recipe=resnet", *LENGTH[:2], *overrides], multirun=False).jobs
        return job.config.method.augment.zoom

    assert (zooms(), zooms("scheme.zoom=true")) == (0, 0.2)
    with pytest.raises(IrmanetError, match=r"augment\.zoom"):
        zooms("augment.zoom=0.1")


def test_with_fixed_statistics_an_images_output_does_not_depend_on_its_batch():
    network, rows = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.rand(4, 3)
    fix_statistics(network)
    assert torch.allclose(network.train()(rows)[:2], network.train()(rows[:2]), atol=1e-6)
