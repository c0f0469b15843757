"""``recipe.lr=auto``: the rate that a curve gives, the test on a module, and the test in a run."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from irmanet import Annotator
from irmanet.methods import learning_rate
from irmanet.training import RadiographDataModule
from irmanet.training.optimisation import Optimisation, Special
from irmanet.training.range_test import SAFE_RATE, RangeTest, run_range_test
from irmanet.training.settings import TrainerSettings
from tests.harness import NETWORK, assert_mirrored, curves_of, metrics_of
from tests.launch.stopping import EVERY_STEP, interrupt, saved_step
from tests.training.stages import CLASSES, ROWS, classifier

AUTO = (*NETWORK, "recipe.lr=auto", "trainer.max_epochs=1")
HARDWARE = {"accelerator": "cpu", "devices": 1, "precision": "32-true", "compile": None}
SETTINGS = TrainerSettings(**HARDWARE, max_epochs=1, gradient_clip_val=None, checkpoint_seconds=120)


def curve(*losses, guess=4.0):
    return RangeTest.of([1e-3 * 2**at for at in range(len(losses))], losses, guess)


@pytest.mark.parametrize(
    ("losses", "turn"),
    [
        ((2, 1.5, 1, 2.5, 3, 9), 8e-3),
        ((1, 1.2, 1.5, 2.5, 3, 9), 8e-3),  # A trained head leaves the loss little to fall.
        ((1, 3, 1, 2.5, 3, 9), 8e-3),
        ((2, 1, 1, 1, math.nan), 8e-3),
        ((2, 1, 4, 9), 2e-3 * 2**0.5),
    ],
)
def test_the_rate_is_a_seventh_of_that_where_the_loss_stays_halfway_to_guessing(losses, turn):
    assert curve(*losses).problem is None
    assert curve(*losses).lr == pytest.approx(turn / 7, rel=0.05)


@pytest.mark.parametrize(
    ("losses", "problem"),
    [((2, 1, 1, 3), "did not rise"), ((5, 4.5, 6, 9), "better than guessing"), ((math.nan,), "not finite")],
)
def test_an_inconclusive_test_says_why_and_chooses_a_cautious_rate(losses, problem):
    assert problem in curve(*losses).problem
    assert curve(*losses).lr == SAFE_RATE


@given(st.lists(st.floats(0, 1e6) | st.sampled_from([math.nan, math.inf]), min_size=1, max_size=9))
def test_any_curve_gives_a_rate_that_can_be_typed_and_stored(losses):
    test = curve(*losses)
    assert 0 < test.lr == float(f"{test.lr:g}") < test.rates[-1]
    assert repr(RangeTest.from_tensors(test.tensors()).lr) == repr(test.lr)


def range_test_of(module, rows=ROWS, **options):
    parts = np.arange(48), np.arange(48, 64)
    batches = RadiographDataModule.for_stage(rows, CLASSES, *parts, batch_size=8, seed=0, **options)
    test = run_range_test(module, batches, SETTINGS, "lr_find")
    assert len(batches.train) == 48
    return test


def linear():
    torch.manual_seed(0)
    head = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(8), nn.Linear(8, 2))
    return classifier(nn.Identity(), head, nn.CrossEntropyLoss(), Optimisation(1.0, 5))


def test_the_test_repeats_sees_no_validation_image_and_leaves_everything_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = linear()
    module.configure_callbacks = lambda: pytest.fail("a user's callbacks were built")
    first, random = range_test_of(module, accumulate=2), torch.get_rng_state()
    torch.testing.assert_close(module.state_dict(), linear().state_dict(), rtol=0, atol=0)
    assert torch.equal(random, torch.get_rng_state())
    without_validation = np.where(np.arange(64)[:, None] < 48, ROWS, np.nan).astype(np.float32)
    assert range_test_of(module, without_validation, accumulate=2) == first
    assert first.turn
    assert (module.optimisation.lr, list(tmp_path.iterdir())) == (1.0, [])


def test_layers_keep_their_share_of_the_rate(monkeypatch):
    plain = range_test_of(linear())
    quarter = lambda self: Special(dict.fromkeys(self.parameters(), 0.25), set())  # noqa: E731
    monkeypatch.setattr(type(linear()), "_special_parameters", quarter)
    assert range_test_of(linear()).turn > 2 * plain.turn


def test_a_wrong_rate_is_refused_with_one_message(work, irmanet):
    assert "a number above 0, or auto" in irmanet("train", *NETWORK, "recipe.lr=atuo", expect=1).err


@pytest.fixture
def tests_run(monkeypatch):
    """The range tests that were run. Each gives a rate of its own, so a second test would show."""
    done = []

    def counting(*arguments):
        done.append(replace(run_range_test(*arguments), lr=3e-3 / (len(done) + 1)))
        return done[-1]

    monkeypatch.setattr(learning_rate, "run_range_test", counting)
    return done


@pytest.mark.slow
def test_a_resumed_and_extended_run_tests_once_and_equals_a_run_with_that_rate(work, irmanet, tests_run):
    techniques = "recipe.layer_decay=0.7", "recipe.ema=0.9", "recipe.mixup=0.2", EVERY_STEP
    interrupt(irmanet, "train", *AUTO, *techniques, "hydra.run.dir=run", at=13)
    assert saved_step("run")[0] == "finetune"
    irmanet("resume", "run")
    irmanet("train", *AUTO, *techniques, "recipe.lr=3e-3", "hydra.run.dir=given")
    assert Annotator.load("run").fingerprint() == Annotator.load("given").fingerprint()
    assert curves_of(work / "run")["lr_find/loss", 3] == tests_run[0].losses[1]
    assert_mirrored(work / "run", work / "outputs/mlflow.db")
    assert "recipe.lr=0.003, as in the" in irmanet("resume", "run", "trainer.max_epochs=2").err
    for run in (work / "run", work / "run,max_epochs=2"):
        assert metrics_of(run)["lr_find/chosen_lr"] == 3e-3
        assert (run / "lr_find.png").exists()
    assert len(tests_run) == 1


@pytest.mark.slow
def test_folds_and_the_refit_share_one_test(work, irmanet, tests_run):
    irmanet("train", *AUTO, "split.folds=2", "split.refit=true", "hydra.run.dir=run")
    assert (len(tests_run), metrics_of(work / "run")["lr_find/chosen_lr"]) == (1, 3e-3)
