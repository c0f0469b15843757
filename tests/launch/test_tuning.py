import json
import logging
import shutil

import pytest

import irmanet as package
from tests.harness import (
    AUTOENCODER,
    finish,
    kill_tree,
    metrics_of,
    mlflow_statuses,
    start,
    state_of,
    wait_until,
)

TUNING = ("-m", "hydra/sweeper=optuna", *AUTOENCODER, "trainer.max_epochs=1")
LR = "model.mlp.lr=tag(log,interval(1e-5,1e-1))"
HERE = "hydra.sweep.dir=outputs/runs/tuning"


def trials_of(home):
    return [file.parent for file in sorted(home.glob("*/run.json"))]


@pytest.fixture
def home(work, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    return work / "outputs" / "runs" / "tuning"


def test_a_killed_tuning_ends_with_its_number_of_trials_and_grows(irmanet, work, home, caplog):
    command = ("train", *TUNING, LR, "model.batch_size=range(4,17,4)", HERE)
    process = start(*command, "hydra.sweeper.n_trials=3", cwd=work, XDG_STATE_HOME=str(work / "state"))
    wait_until(lambda: (home / "trial-001" / "run.json").exists() or not process.is_alive())
    kill_tree(process.pid)
    assert finish(process) == -9
    first = (home / "trial-000" / "metrics.json").stat().st_mtime_ns

    irmanet("resume", home)
    assert mlflow_statuses(work / "outputs" / "mlflow.db") == ["FINISHED"] * 3
    with caplog.at_level(logging.INFO):
        ended = irmanet(*command, "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.n_startup_trials=3")

    trials = trials_of(home)
    assert len({state_of(trial)["job"] for trial in trials}) == 5
    assert (home / "trial-000" / "metrics.json").stat().st_mtime_ns == first
    best = min(trials, key=lambda trial: metrics_of(trial)["val/irma_error_mean"])
    assert f"irmanet train --like outputs/runs/tuning/{best.name}\n" in ended.out
    assert "Which settings mattered" in ended.out
    assert "study" not in ended.err + caplog.text
    assert not [*home.rglob("*.pkl")]

    for other, message in [
        (("model.dropout=0.4",), "model.dropout was 0.2, not 0.4"),
        (("model.batch_size=4,8",), "its values of model.batch_size differ"),
    ]:
        assert message in irmanet(*command, *other, expect=1).err
    assert "holds a tuning" in irmanet("train", "-m", *AUTOENCODER, "seed=0,1", HERE, expect=1).err
    assert "cannot change in a tuning" in irmanet("resume", home, "trainer.max_epochs=2", expect=1).err

    outs = [word for suffix in ("html", "md", "tex", "csv") for word in ("--out", f"report.{suffix}")]
    report = irmanet("report", home, *outs).out
    assert report.count("Test accuracy in %") + report.count("Mean test ") == 1
    for text in (report, *((work / name).read_text() for name in outs[1::2])):
        assert f"--like outputs/runs/tuning/{best.name}" in text.replace("-{}-", "--")
        assert "importance" in text


def test_an_exhausted_space_ends_early_and_a_failed_trial_ends_nothing(irmanet, home):

    result = package.train(*TUNING, "model.mlp.lr=1e30,1e-3", HERE, "hydra.sweeper.n_trials=50")

    assert sorted(state_of(trial)["status"] for trial in trials_of(home)) == ["FAILED", "FINISHED"]
    assert result.runs == [result.best]
    assert state_of(result.best.folder)["swept"] == {"model.mlp.lr": "0.001"}


def test_a_key_that_an_option_does_not_read_makes_no_further_trials(irmanet, home):
    forest = ("model.height=56", "model.words=24", "model.descriptors=2000", "model.components=12")
    ended = irmanet("train", *TUNING, "model=forest,autoencoder", *forest, "model.trees=5,9", HERE)

    swept = sorted(json.dumps(state_of(trial)["swept"]) for trial in trials_of(home))
    assert swept == [
        '{"model": "autoencoder"}',
        '{"model": "forest", "model.trees": "5"}',
        '{"model": "forest", "model.trees": "9"}',
    ]
    assert "holds no other config" in ended.err


def test_resuming_refuses_changed_configs_and_a_strangers_tuning(irmanet, work, home, monkeypatch):
    (work / "mine" / "experiment").mkdir(parents=True)
    file = work / "mine" / "experiment" / "tune.yaml"
    text = (
        "# @package _global_\ndefaults:\n  - override /hydra/sweeper: optuna\nseed: 1\n"
        "hydra:\n  sweeper:\n    n_trials: 1\n    params:\n      model.mlp.lr: interval(0.001,0.01)\n"
    )
    file.write_text(text)
    irmanet("train", "-m", "--config-dir", "mine", "experiment=tune", *TUNING[2:], HERE)

    file.write_text(text.replace("seed: 1", "seed: 2"))
    assert "seed was 1, not 2" in irmanet("resume", home, "hydra.sweeper.n_trials=2", expect=1).err
    file.write_text(text)
    shutil.rmtree(work / "state")
    assert "--trust hydra" in irmanet("resume", home, "hydra.sweeper.n_trials=2", expect=1).err
    monkeypatch.chdir(home)
    irmanet("resume", ".", "hydra.sweeper.n_trials=2", "--trust", "hydra")
    assert [state_of(trial)["status"] for trial in trials_of(home)] == ["FINISHED"] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "needs something to vary"),
        (("model.mlp.lrr=interval(0,1)",), "Did you mean model.mlp.lr?"),
        (("model.dropout=interval(0,1.5)",), "model.dropout=1.5"),
        ((LR, "split.validation=0"), "there are none"),
        ((LR, "split.seed=0,1"), "split.seed changes the validation images"),
        ((LR, "scheme=irma,anatomical"), "scheme changes the validation images"),
        ((LR, "hydra.sweeper.metric=test/accuracy"), "only validation images may choose"),
        ((LR, "hydra.sweeper.metric=cv_mean/test/accuracy"), "only validation images may choose"),
        ((LR, "hydra.sweeper.metric=val/acuracy"), "Did you mean hydra.sweeper.metric=val/accuracy?"),
        ((LR, "hydra.sweeper.direction=maximize"), "would seek the worst val/irma_error_mean"),
        ((LR, "hydra.sweeper.metric=val/auroc", "hydra.sweeper.direction=minimize"), "the worst val/auroc"),
        ((LR, "hydra.sweeper.n_trials=0"), "hydra.sweeper.n_trials=0"),
        ((LR, "split.folds=2", "hydra.sweeper.direction=maximize"), "cv_mean/val/irma_error_mean"),
    ],
)
def test_a_bad_tuning_is_refused_before_its_first_trial(irmanet, home, overrides, message):
    assert message in irmanet("train", *TUNING, *overrides, HERE, expect=1).err
    assert not home.exists()


@pytest.mark.soak
def test_a_tuning_runs_in_batches_under_a_launcher(irmanet, home):
    sizes = ("hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=2")
    ended = irmanet("train", *TUNING, LR, HERE, "hydra/launcher=joblib", *sizes)

    assert [state_of(trial)["status"] for trial in trials_of(home)] == ["FINISHED"] * 3
    assert ended.err.count("Launching") == 2
