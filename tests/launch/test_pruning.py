import json
import shutil
from contextlib import chdir

import pytest
from hypothesis import given
from hypothesis import strategies as st

import irmanet as package
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.pruning import Judge, choose_curve
from irmanet.training.pruning import PERCENTAGES
from tests.harness import AUTOENCODER, FOREST, NETWORK, curves_of, query, state_of
from tests.launch.stopping import kill

MEDIAN = {"_target_": "optuna.pruners.MedianPruner", "n_startup_trials": 2, "n_warmup_steps": 25}
PRUNING = ("-m", "hydra/sweeper=optuna", "hydra/sweeper/pruner=median")
HOME = "outputs/runs/tuning"
# The sampler draws the good rate first, and the rate that learns nothing second.
TWO = (*PRUNING, "hydra.sweeper.pruner.n_startup_trials=1", f"hydra.sweep.dir={HOME}")
MLP = (*TWO, *AUTOENCODER, "model.reduction=0", "model.mlp.lr=1e-2,1e-9")


def level(value):
    return dict.fromkeys(PERCENTAGES, value)


def statuses(home):
    return [state_of(file.parent)["status"] for file in sorted(home.glob("*/run.json"))]


def reports_of(trial):
    return {key: value for key, value in curves_of(trial).items() if key[0].startswith("pruning/")}


@given(st.lists(st.integers(0, 9), min_size=2, max_size=4), st.integers(0, 9), st.booleans())
def test_the_median_prunes_only_the_worse_half_and_only_after_its_warm_up(earlier, value, higher):
    judge = Judge(MEDIAN, higher, [(level(other), False) for other in earlier])
    middle = (sorted(earlier)[len(earlier) // 2] + sorted(earlier)[(len(earlier) - 1) // 2]) / 2

    assert not judge(dict.fromkeys(range(5, 25, 5), value))
    assert judge(dict.fromkeys(range(5, 30, 5), value)) == (value < middle if higher else value > middle)


def test_a_trial_that_stopped_early_still_counts_and_a_pruned_trial_does_not():
    reports = {25: 1.0, 30: 3.0}
    assert Judge(MEDIAN, False, [({5: 0.5}, False), ({5: 0.5}, False)])(reports)
    assert not Judge(MEDIAN, False, [(level(0.5), False), (level(0.5), True)])(reports)


def test_a_spike_counts_neither_against_a_trial_nor_for_it():
    spiked = level(1.0) | {25: 9.0}
    assert not Judge(MEDIAN, False, [(level(1.0), False)] * 2)(spiked)
    assert Judge(MEDIAN, False, [(spiked, False)] * 2)({25: 2.0})


def test_a_poor_trial_counts_as_finished_but_sets_no_bar():
    assert Judge(MEDIAN, False, [(level(1.0), False), ({}, False)])({25: 1.1})


def test_successive_halving_knows_the_earlier_trials_rungs():
    halving = {"_target_": "optuna.pruners.SuccessiveHalvingPruner", "min_resource": 25}
    assert [Judge(halving, False, [(level(2), False)])(level(value)) for value in (1, 3)] == [False, True]


def curve_for(*overrides):
    launch = compose_launch([*PRUNING[1:], *overrides], True)
    return choose_curve(launch.space.sweeper.pruner, [job.config for job in launch.jobs])


@pytest.mark.parametrize(
    ("overrides", "name", "higher"),
    [
        (("recipe.lr=1e-3,1e-4",), "val_loss", False),
        (("recipe=default,hierarchical",), "val_accuracy", True),
        (("recipe.label_smoothing=interval(0,0.3)", "trainer.monitor=val_auroc"), "val_auroc", True),
    ],
)
def test_trials_are_compared_by_the_monitor_unless_their_losses_differ(overrides, name, higher):
    chosen = curve_for(*NETWORK, *overrides)
    assert (chosen.name, chosen.higher_is_better) == (name, higher)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*FOREST, "seed=0,1"), "model.method=forest has none"),
        ((*NETWORK, "seed=0,1", "trainer.max_epochs=1"), "a validation before a trial's end"),
        ((*NETWORK, "prior=uniform,training"), "give prior one value"),
        ((*NETWORK, "trainer.keep=best", "trainer.monitor=val_loss,val_auroc"), "one trainer.monitor"),
        ((*NETWORK, "seed=0,1", "hydra.sweeper.pruner._target_=mine.Pruner"), "only the classes of optuna"),
        ((*NETWORK, "seed=0,1", "hydra.sweeper.pruner.n_warmup_steps=-1"), "cannot be negative"),
    ],
)
@pytest.mark.slow
def test_pruning_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(IrmanetError, match=message):
        curve_for(*overrides)


@pytest.fixture(scope="module")
def pruned(shared, warm, irmanet):
    """A working folder with a tuning whose second trial was pruned."""

    def build(folder):
        with chdir(warm(folder)), pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_STATE_HOME", str(folder / "state"))
            (folder / "shown").write_text(irmanet("train", *MLP).out)

    return shared("pruned", build)


@pytest.fixture
def home(work, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    return work / HOME


@pytest.fixture
def copy(pruned, work, home):
    shutil.copytree(pruned / HOME, home)
    shutil.copytree(pruned / "state", work / "state")
    return home


@pytest.mark.slow
def test_a_pruned_trial_stops_early_and_keeps_only_its_curves(pruned):
    first, second = sorted((pruned / HOME).glob("trial-*"))
    steps = [max(step for name, step in curves_of(run) if name == "mlp/val_loss") for run in (first, second)]

    assert statuses(pruned / HOME) == ["FINISHED", "PRUNED"]
    assert steps[0] == 4 * steps[1]
    kept = {path.name for path in second.iterdir()}
    assert kept.isdisjoint({"checkpoints", "stages", "model", "metrics.json", "predictions.csv"})
    assert "1 of 2 trials finished, 1 pruned" in (shown := (pruned / "shown").read_text())
    assert "irmanet resume" not in shown


@pytest.mark.slow
def test_mlflow_tags_a_pruned_trial_and_shows_no_failure(pruned):
    tagged = "SELECT run_uuid, status FROM runs JOIN tags USING (run_uuid) WHERE value = 'PRUNED'"
    run_id = state_of(pruned / HOME / "trial-001")["mlflow_run_id"]
    assert query(pruned / "outputs/mlflow.db", tagged) == [(run_id, "FINISHED")]


@pytest.mark.slow
def test_a_pruned_trial_is_listed_reported_and_removed_but_never_trained_again(irmanet, copy):
    trial = copy / "trial-001"
    written = (trial / "curves.csv").stat().st_mtime_ns

    assert "Running on" not in irmanet("resume", copy).err
    assert "It was pruned" in irmanet("resume", trial).out
    assert "has no checkpoint" in irmanet("resume", trial, "trainer.max_epochs=9", expect=1).err
    assert (trial / "curves.csv").stat().st_mtime_ns == written
    assert "PRUNED" in irmanet("runs", copy).out
    assert "1 pruned" in irmanet("report", copy).out
    irmanet("rm", copy, "--yes")
    assert not copy.exists()


@pytest.mark.slow
def test_a_tuning_that_is_killed_at_the_verdict_comes_to_the_same_one(irmanet, pruned, home):
    kill("train", *MLP, once=f"{HOME}/trial-001/curves.csv")
    assert statuses(home) == ["FINISHED", "RUNNING"]
    irmanet("resume", home, "--trust", "hydra")

    assert statuses(home) == ["FINISHED", "PRUNED"]
    assert curves_of(home / "trial-001") == curves_of(pruned / HOME / "trial-001")


@pytest.mark.slow
def test_a_tuning_from_before_pruning_goes_on(irmanet, copy):
    stored = json.loads((copy / "search.json").read_text())
    del stored["prune_by"], stored["sweeper"]["pruner"]
    (copy / "search.json").write_text(json.dumps(stored))
    shutil.rmtree(copy / "trial-001")
    irmanet("resume", copy)
    assert statuses(copy) == ["FINISHED", "FINISHED"]


@pytest.mark.slow
def test_folds_are_judged_in_the_first_folds_last_stage(home):
    rates = ("model.fine_tune=true", "model.mlp.lr=1e-9", "model.joint.lr=1e-2,1e-9")
    result = package.train(*TWO, *AUTOENCODER, *rates, "split.folds=2")

    assert statuses(home) == ["FINISHED", "PRUNED"]
    assert result.runs == [result.best]
    assert {name for name, _ in reports_of(result.best.folder)} == {"pruning/fold1/joint/val_loss"}
    assert not any(name.startswith("fold2") for name, _ in curves_of(home / "trial-001"))


@pytest.mark.soak
@pytest.mark.parametrize(
    "elsewhere", [("trainer.devices=2",), ("hydra/launcher=joblib", "hydra.sweeper.n_jobs=1")]
)
def test_trials_are_pruned_in_other_processes(irmanet, home, elsewhere):
    irmanet("train", *MLP, *elsewhere)
    assert statuses(home) == ["FINISHED", "PRUNED"]
    assert not (home / "trial-001/checkpoints").exists()
