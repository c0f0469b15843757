"""``recipe.lr=auto``: the range test as a stage, which a run computes once, and what the run shows of it."""

import math
import time
from dataclasses import replace

from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import log
from irmanet.training.base import TrainingModule
from irmanet.training.curves import Point, extend_curves
from irmanet.training.datamodule import RadiographDataModule
from irmanet.training.range_test import STEPS_PER_DOUBLING, RangeTest, run_range_test
from irmanet.training.stages import Stage, StageRunner

STAGE = "lr_find"
_SPARE = f"{STAGE}."


def find_lr(
    runner: StageRunner, module: TrainingModule, batches: RadiographDataModule, earlier: RangeTest | None
) -> RangeTest:
    """Return the run's range test. Its first fold runs the test, for all folds and the refit.

    Args:
        earlier: The test of the finished run that this run extends.
    """

    def work() -> Tensors:
        test = earlier or run_range_test(module, batches, runner.settings, STAGE)
        log(f"{STAGE}: recipe.lr={test.lr:g}, {'as in the extended run.' if earlier else _reason(test)}")
        now, curves = time.time_ns() // 1_000_000, {"lr": test.rates, "loss": test.losses}
        points = [
            Point(f"{STAGE}/{name}", at * STEPS_PER_DOUBLING, value, now)
            for name, values in curves.items()
            for at, value in enumerate(values)
            if math.isfinite(value)
        ]
        extend_curves(runner.paths.curves, points)
        return test.tensors()

    return RangeTest.from_tensors(replace(runner, prefix="").compute(Stage(STAGE, None), work))


def _reason(test: RangeTest) -> str:
    if test.problem:
        return f"a cautious rate. The range test was inconclusive: {test.problem}. Try a sweep of recipe.lr."
    return f"well below {test.turn:.2g}, where the loss rises halfway to that of guessing."


def lr_metrics(test: RangeTest | None) -> dict[str, float]:
    return {f"{STAGE}/chosen_lr": test.lr, f"{STAGE}/conclusive": int(not test.problem)} if test else {}


def as_spare(test: RangeTest | None) -> Tensors:
    """Return the test as it is stored with a finished run's spare weights, for a run that extends it."""
    return {_SPARE + name: value for name, value in test.tensors().items()} if test else {}


def pop_from_spare(spare: Tensors) -> RangeTest | None:
    """Take the test out of a finished run's spare weights, if it is there."""
    stored = {name.removeprefix(_SPARE): spare.pop(name) for name in list(spare) if name.startswith(_SPARE)}
    return RangeTest.from_tensors(stored) if stored else None
