import json
import logging
import os
import shutil
from contextlib import chdir
from types import SimpleNamespace
from unittest import mock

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


COMMAND = ("train", *TUNING, LR, "model.batch_size=range(4,17,4)", HERE)


@pytest.fixture(scope="module")
def killed_and_grown(tmp_path_factory, warm, irmanet):
    """A tuning of three trials that was killed in its second and resumed, and then given two more."""
    work = warm(tmp_path_factory.mktemp("tuning"))
    home, state = work / "outputs/runs/tuning", {"XDG_STATE_HOME": str(work / "state")}
    process = start(*COMMAND, "hydra.sweeper.n_trials=3", cwd=work, **state)
    wait_until(lambda: (home / "trial-001/run.json").exists() or not process.is_alive())
    kill_tree(process.pid)
    assert finish(process) == -9
    first = (home / "trial-000/metrics.json").stat().st_mtime_ns
    with chdir(work), mock.patch.dict(os.environ, state):
        irmanet("resume", home)
        resumed = mlflow_statuses(work / "outputs/mlflow.db")
        with mock.patch.object(logging.Logger, "handle") as handle:
            ended = irmanet(*COMMAND, "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.n_startup_trials=3")
    logged = "".join(call.args[0].getMessage() for call in handle.call_args_list)
    best = min(trials_of(home), key=lambda trial: metrics_of(trial)["val/irma_error_mean"])
    return SimpleNamespace(
        work=work, home=home, first=first, resumed=resumed, ended=ended, logged=logged, best=best
    )


@pytest.fixture
def grown(killed_and_grown, monkeypatch):
    monkeypatch.chdir(killed_and_grown.work)
    monkeypatch.setenv("XDG_STATE_HOME", str(killed_and_grown.work / "state"))
    return killed_and_grown


@pytest.mark.slow
def test_a_killed_tuning_ends_with_its_number_of_trials(grown):
    assert grown.resumed == ["FINISHED"] * 3


@pytest.mark.slow
def test_a_tuning_grows_without_repeating_a_trial(grown):
    assert len({state_of(trial)["job"] for trial in trials_of(grown.home)}) == 5
    assert (grown.home / "trial-000/metrics.json").stat().st_mtime_ns == grown.first


@pytest.mark.slow
def test_a_tuning_names_its_best_trial_and_the_settings_that_mattered(grown):
    assert f"irmanet train --like outputs/runs/tuning/{grown.best.name}\n" in grown.ended.out
    assert "Which settings mattered" in grown.ended.out


@pytest.mark.slow
def test_optuna_neither_logs_nor_stores_its_study(grown):
    assert "study" not in grown.ended.err + grown.logged
    assert not [*grown.home.rglob("*.pkl")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ((*COMMAND, "model.dropout=0.4"), "model.dropout was 0.2, not 0.4"),
        ((*COMMAND, "model.batch_size=4,8"), "its values of model.batch_size differ"),
        (("train", "-m", *AUTOENCODER, "seed=0,1", HERE), "holds a tuning"),
        (("resume", "outputs/runs/tuning", "trainer.max_epochs=2"), "cannot change in a tuning"),
    ],
)
@pytest.mark.slow
def test_a_tunings_folder_takes_no_other_settings(irmanet, grown, command, message):
    assert message in irmanet(*command, expect=1).err


@pytest.mark.slow
def test_the_best_trial_stands_for_its_tuning_in_a_report(irmanet, grown):
    outs = [word for suffix in ("html", "md", "tex", "csv") for word in ("--out", f"report.{suffix}")]
    report = irmanet("report", grown.home, *outs).out
    assert report.count("Test accuracy in %") + report.count("Mean test ") == 1
    for text in (report, *((grown.work / name).read_text() for name in outs[1::2])):
        assert f"--like outputs/runs/tuning/{grown.best.name}" in text.replace("-{}-", "--")
        assert "importance" in text


@pytest.mark.slow
def test_an_exhausted_space_ends_early_and_a_failed_trial_ends_nothing(home):
    result = package.train(*TUNING, "model.mlp.lr=1e30,1e-3", HERE, "hydra.sweeper.n_trials=50")

    assert sorted(state_of(trial)["status"] for trial in trials_of(home)) == ["FAILED", "FINISHED"]
    assert result.runs == [result.best]
    assert state_of(result.best.folder)["swept"] == {"model.mlp.lr": "0.001"}


@pytest.mark.slow
def test_a_trial_that_lost_its_metrics_is_named_and_not_trained_again(irmanet, home):
    irmanet("train", *TUNING, LR, HERE, "hydra.sweeper.n_trials=1")
    (home / "trial-000/metrics.json").unlink()
    shown = irmanet("resume", home, "hydra.sweeper.n_trials=2").out
    assert "trial-000 has finished, but its metrics.json is gone" in shown
    assert [(trial / "metrics.json").exists() for trial in trials_of(home)] == [False, True]


@pytest.mark.slow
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
    assert "which settings mattered: that takes 5 finished or pruned trials, and there are 3" in ended.out


@pytest.mark.slow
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
