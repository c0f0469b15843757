"""What the release of format 2 stored, moved to another folder. ``write_fixtures.py`` made it."""

import hashlib
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from irmanet import Annotator, ops
from irmanet.core.files import read_csv
from irmanet.data.readers.images import read_working_copy
from irmanet.launch.hydra.composing import compose_launch
from irmanet.runs.folder import Run
from tests.formats.comparing import assert_ends_as_it_would_have, assert_same_rows
from tests.formats.write_fixtures import DEMO, ONE_LAYER_NETWORK, STOPPED_PREDICT
from tests.harness import metrics_of, state_of
from tests.models.annotator.test_constants import retune_defaults

FIXTURES = "format-2.tar.xz"
RUN = Path("outputs/runs/best")
TRUST = ("--trust", "torch")


def assert_same_predictions(file, expected):
    for column in read_csv(Path(expected))[0]:
        if column == "confidence" or column.startswith("p_"):
            assert_same_rows(file, expected, same=("image", "prediction", "flag", "undone"), near=column)


def move_journal_here():
    """Give the stopped ``predict``'s records the keys that the release would give the unpacked files.

    A key holds the file's place and the time of its last change of status, which no archive keeps.
    """
    (journal,) = Path(".stopped.csv.progress").iterdir()
    head, records, moved = struct.Struct("<16sII"), journal.read_bytes(), b""
    for image in sorted(Path("new").iterdir())[:8]:
        end, status = head.size + head.unpack_from(records)[1], image.stat()
        value, records = records[head.size : end], records[end:]
        state = f"{os.path.realpath(image)!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        key = hashlib.sha256(state.encode()).digest()[:16]
        moved += head.pack(key, len(value), zlib.crc32(key + value)) + value
    assert not records
    journal.write_bytes(moved)


def test_the_expected_predictions_rest_on_cropped_fields_and_on_corrections(stored):
    undone = {row["undone"] for row in read_csv(Path("expected/best.csv"))}
    assert undone >= {"", "turned left", "upside down", "negative", "negative, turned right"}
    plate = ops.to_unit(torch.from_numpy(read_working_copy(Path("new/16-collimated.png"))))
    top, bottom, left, right = ops.exposed_field(plate[None, None])[0]
    assert (bottom - top) * (right - left) < 0.5


@pytest.mark.parametrize("model", ["best", "label_sets", "labels"])
def test_a_model_predicts_and_embeds_as_it_did(irmanet, stored, model):
    outs = "--out", "now.csv", "--embeddings", "now.npz"
    irmanet("predict", f"outputs/runs/{model}", "new", "--probabilities", *TRUST, *outs)
    assert_same_predictions("now.csv", f"expected/{model}.csv")
    with np.load("now.npz") as now, np.load(f"expected/{model}.npz") as then:
        np.testing.assert_allclose(now["embeddings"], then["embeddings"], atol=5e-4)


def test_a_model_keeps_its_answers_and_its_index_when_the_defaults_are_retuned(irmanet, stored, monkeypatch):
    retune_defaults(Annotator.load(RUN), monkeypatch)
    irmanet("predict", RUN, "new", "--probabilities", "--out", "now.csv")
    assert_same_predictions("now.csv", "expected/best.csv")
    irmanet("search", RUN, "new/12-plain.png", "--index", "index", "--out", "found.csv")
    assert float(read_csv(Path("found.csv"))[0]["distance"]) == pytest.approx(0, abs=2e-3)


def test_a_model_is_saved_again_with_the_releases_margins_and_the_same_identity(stored, monkeypatch):
    identity = Annotator.load(RUN).fingerprint()
    retune_defaults(Annotator.load(RUN), monkeypatch)
    Annotator.load(RUN).save(Path("again"))
    margins = json.loads(Path("again/annotator.json").read_text())["constants"]["embed.margins"]
    assert margins == {"to_try": 1.1, "to_keep": 1.3, "beyond_doubt": 2.0}
    assert Annotator.load("again").fingerprint() == identity


def test_an_index_finds_what_it_did_and_can_be_added_to(irmanet, images):
    irmanet("search", RUN, *images[:4], "--index", "index", "--out", "now.csv")
    assert_same_rows("now.csv", "expected/found.csv", same=("rank", "match", "label"), near="distance")
    assert "holds 13" in irmanet("index", RUN, images[0], "--out", "index").out


def test_an_evaluation_is_reported_and_comes_out_the_same_again(irmanet, images):
    irmanet("evaluate", RUN, images[0].parents[1] / "labels.csv", "--out", "again")
    assert_same_rows("again/predictions.csv", "evaluation/predictions.csv", same=("image_id", "prediction"))
    then, now = (json.loads(Path(name, "evaluation.json").read_text()) for name in ("evaluation", "again"))
    assert now["test_set"] == then["test_set"]
    irmanet("report", "evaluation", "--out", "cells.csv")
    means = {float(row["mean"]) for row in read_csv(Path("cells.csv")) if row["mean"]}
    assert metrics_of(Path("evaluation"))["test/accuracy"] in means


def test_a_multi_label_run_is_reported(irmanet, stored):
    irmanet("report", "outputs/runs/labels", "--out", "cells.csv")
    means = {float(row["mean"]) for row in read_csv(Path("cells.csv")) if row["mean"]}
    assert metrics_of(Path("outputs/runs/labels"))["test/sample_f1"] in means


def test_a_stopped_run_goes_on_at_its_step(irmanet, stored, steps):
    run = Path("outputs/stopped/run")
    irmanet("resume", run, *TRUST)
    assert steps == list(range(6, 12))
    assert_ends_as_it_would_have(run)


def test_a_killed_run_of_the_earlier_best_recipe_finishes_with_todays(irmanet, stored):
    run = Path("outputs/stopped/best")
    irmanet("resume", run, *TRUST)
    assert state_of(run)["status"] == "FINISHED"
    assert Annotator.load(run, trust=["torch"]).describe()["embed"]["kind"] == "whitened_features"
    assert metrics_of(run)["test/accuracy"] > metrics_of(run)["test/majority_accuracy"]


@pytest.mark.slow
def test_stopped_tuning_finishes_its_trial_and_starts_the_one_that_is_left(irmanet, stored, steps):
    home = Path("outputs/stopped/tuning")
    assert [state_of(trial)["status"] for trial in sorted(home.glob("trial-*"))][1:] == ["FINISHED", "KILLED"]
    irmanet("resume", home, "--trust", "hydra")
    trials = sorted(home.glob("trial-*"))
    assert steps[0] > 0
    assert [state_of(trial)["status"] for trial in trials] == ["FINISHED"] * 4
    for trial in trials[:3]:
        assert_ends_as_it_would_have(trial)


def test_a_stopped_predict_ends_and_keeps_the_results_that_still_hold(irmanet, stored, monkeypatch):
    move_journal_here()
    annotated, outputs = [], Annotator.outputs
    monkeypatch.setattr(Annotator, "outputs", lambda *given: annotated.extend(given[1]) or outputs(*given))
    irmanet(*STOPPED_PREDICT)
    assert len(annotated) == 4
    assert_same_predictions("stopped.csv", "expected/best.csv")
    assert not Path(".stopped.csv.progress").exists()


def test_a_job_keeps_its_fingerprint_and_its_config_lacks_no_key(stored):
    """This fails when a key is added to conf/ without a line in the config's migration."""
    (job,) = compose_launch([DEMO, *ONE_LAYER_NETWORK], multirun=False).jobs
    assert job.config.fingerprint() == state_of(run := Path("outputs/stopped/run"))["job"]
    assert Run(run).config == job.config.changed({"input.working_size": 512})
