import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch

from irmanet import Annotator
from irmanet.core.files import read_csv
from tests.harness import AUTOENCODER, DISCRIMINANT, SCHEMES, metrics_of

THREE = ("network", "autoencoder", "forest")


def images_of(run, table):
    return [table.parent / row["image_id"] for row in read_csv(run / "predictions.csv")]


def probabilities(run, images):
    return torch.cat([row.probabilities for _, row in Annotator.load(run).stream(images)])


def labels(run):
    return [row["prediction"] for row in read_csv(run / "predictions.csv")]


@pytest.fixture(scope="module")
def of_three(shared, irmanet, trained):
    """An ensemble of three methods, in a folder ``all``."""
    members = [trained(method) for method in THREE]
    return shared("ensemble-of-three", lambda _: irmanet("ensemble", *members, "--out", "all")) / "all"


@pytest.fixture
def images(of_three, demo_table):
    """A few test images."""
    return images_of(of_three, demo_table)[:4]


def test_an_ensemble_gives_its_members_calibrated_mean(of_three, trained, images):
    mean = torch.stack([probabilities(trained(method), images) for method in THREE]).mean(0)
    calibrated = Annotator.load(of_three).calibration(mean)
    torch.testing.assert_close(probabilities(of_three, images), calibrated, atol=1e-4, rtol=0)


def test_an_ensembles_model_predicts_without_its_folder(work, irmanet, of_three, images):
    irmanet("predict", shutil.copytree(of_three / "model", "alone"), *images, "--out", "out.csv")
    assert [row["prediction"] for row in read_csv(work / "out.csv")] == labels(of_three)[: len(images)]


def test_an_ensemble_is_evaluated_as_it_was_scored(work, irmanet, of_three, demo_table):
    irmanet("evaluate", of_three, demo_table, "--out", "again")
    scored = {name: pytest.approx(value, abs=1e-4) for name, value in metrics_of(of_three).items()}
    assert metrics_of(work / "again").items() <= scored.items()


def test_an_ensemble_searches_its_training_images_and_a_new_index(work, irmanet, of_three, images):
    assert read_csv(of_three / "matches.csv")[0]["match_id"] in irmanet("search", of_three, images[0]).out
    irmanet("index", of_three, *images, "--out", "index")
    assert "1. 0.0000" in irmanet("search", of_three, images[0], "--index", "index").out


def test_an_ensemble_is_reported_alone_and_against_its_members(work, irmanet, of_three, trained):
    irmanet("report", of_three, *map(trained, THREE), "--out", "cells.csv")
    cells = {row["model"]: row for row in read_csv(work / "cells.csv")}
    assert (len(cells), cells["ensemble all"]["baseline"]) == (4, "autoencoder")
    assert cells["ensemble all"]["p"]
    assert "ensemble all" in irmanet("report", of_three).out


def test_an_ensemble_can_be_a_member(work, irmanet, of_three, images):
    alone = shutil.copytree(of_three / "model", "alone")
    assert "not scored" in irmanet("ensemble", of_three, alone, "--out", "nested").err
    assert [p.label for p in Annotator.load("nested").predict(images)] == labels(of_three)[: len(images)]


def test_an_ensemble_does_not_replace_its_member(work, irmanet, of_three):
    member = shutil.copytree(of_three, "all")
    assert "an input" in irmanet("ensemble", member, of_three, "--out", member, "--force", expect=1).err


def test_a_vote_follows_the_majority_and_the_mean_settles_ties(work, irmanet, trained, demo_table):
    irmanet("ensemble", *map(trained, THREE), "--combine", "vote", "--out", "vote")
    images, classes = images_of(work / "vote", demo_table), Annotator.load("vote").classes
    members = torch.stack([probabilities(trained(method), images) for method in THREE], dim=1)
    for label, row in zip(labels(work / "vote"), members, strict=True):
        votes = row.argmax(1).tolist()
        assert label == classes[max(votes, key=lambda at: (votes.count(at), row[:, at].mean()))]


@pytest.mark.slow
def test_four_axis_models_are_joined_into_whole_codes(work, irmanet):
    axes = SCHEMES.split(",")[:4]
    irmanet("train", "-m", *DISCRIMINANT, f"scheme={','.join(axes)}", "hydra.sweep.dir=sweep")
    runs = [work / f"sweep/scheme={axis}" for axis in axes]
    irmanet("ensemble", *reversed(runs), "--out", "whole")
    codes, side_by_side = Annotator.load("whole").classes, map("-".join, zip(*map(labels, runs), strict=True))
    agreeing = [a == b for a, b in zip(labels(work / "whole"), side_by_side, strict=True) if b in codes]
    assert len(agreeing) > 6
    assert all(agreeing)
    assert metrics_of(work / "whole")["test/irma_error_mean"] < 0.1
    assert "all four axes" in irmanet("ensemble", *runs[:3], "--out", "three", expect=1).err


@pytest.mark.slow
def test_a_run_with_folds_stands_for_all_of_them(work, irmanet):
    irmanet("train", *DISCRIMINANT, "split.folds=3", "hydra.run.dir=run")
    irmanet("ensemble", "run", "--out", "folds")
    assert len(json.loads((work / "folds/ensemble.json").read_text())["members"]) == 3
    metrics = metrics_of(work / "folds")
    assert (metrics["train/images"], metrics["test/images"], "val/images" in metrics) == (36, 12, False)
    assert "keeps its calibration" in irmanet("ensemble", "run", "--combine", "vote", "--out", "vote").err
    voted, averaged = (read_csv(work / name / "predictions.csv") for name in ("vote", "folds"))
    assert [float(row["confidence"]) for row in voted] == pytest.approx(
        [float(row["confidence"]) for row in averaged], abs=1e-5
    )
    assert "two models or more" in irmanet("ensemble", "run/model", "--out", "one", expect=1).err


def test_members_that_were_tested_on_other_images_are_not_scored(work, irmanet, trained):
    irmanet("train", *AUTOENCODER, "trainer.max_epochs=1", "data.seed=1", "hydra.run.dir=other")
    assert "different images" in irmanet("ensemble", "other", trained("forest"), "--out", "both").err
    assert sorted(path.name for path in (work / "both").glob("[!.]*")) == ["ensemble.json", "model"]
    assert "was not scored" in irmanet("report", "both", expect=1).err


def test_the_working_folder_survives_being_named_as_the_output(work, irmanet, trained, monkeypatch):
    (work / "empty").mkdir()
    monkeypatch.chdir(work / "empty")
    irmanet("ensemble", trained("forest"), trained("autoencoder"), "--out", ".")
    assert Annotator.load(".").classes == Annotator.load(trained("forest")).classes


@pytest.mark.slow
def test_an_ensemble_of_networks_is_exported(work, irmanet, trained, demo_table):
    irmanet("ensemble", trained("discriminant"), trained("autoencoder"), "--out", "both")
    irmanet("export", "both", "--out", "both.onnx")
    images = images_of(work / "both", demo_table)
    inputs = {"inputs": Annotator.load("both").inputs(images).cpu().numpy()}
    (exported,) = onnxruntime.InferenceSession("both.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(exported, probabilities("both", images), atol=1e-3)


def test_a_model_that_is_named_twice_is_refused(work, irmanet, trained):
    run = trained("network")
    assert "named twice" in irmanet("ensemble", run, run / "model", "--out", "both", expect=1).err


def test_a_failed_export_leaves_no_folders_behind(work, irmanet, of_three):
    assert "has a forest" in irmanet("export", of_three, "--out", "new/deep/all.onnx", expect=1).err
    assert not (work / "new").exists()
