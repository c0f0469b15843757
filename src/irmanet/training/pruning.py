"""The callback that stops a tuning's hopeless trial. It reports a metric to a pruner, and obeys it."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from pytorch_lightning import LightningModule, Trainer

from irmanet.errors import NO_USE_RESUMING, IrmanetError
from irmanet.training.curves import Point, extend_curves, read_curves
from irmanet.training.lightning_internals import LateCallback, logged_names
from irmanet.training.monitor import never_logged

# The pruner's steps are percentages of the stage, so that trials of any length and batch size compare.
PERCENTAGES = range(5, 100, 5)


class TrialPruned(Exception):  # noqa: N818, since it is no error, and Optuna has this name.
    """A trial was stopped as hopeless. That is no failure."""


class Pruning(LateCallback):
    """Reports ``monitor`` at each percentage that training has passed, and stops the stage when told to.

    The reports are a curve of the run. So later trials can read them, and resuming needs no state.

    Args:
        stage: The stage's name, prefixed with its fold's.
        is_hopeless: Decides from all reports so far. DDP's processes get it by pickle.
    """

    _has_validated = False

    def __init__(
        self, stage: str, monitor: str, curves: Path, is_hopeless: Callable[[Mapping[int, float]], bool]
    ) -> None:
        self.stage, self._monitor, self._curves, self._is_hopeless = stage, monitor, curves, is_hopeless

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._has_validated = True
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_validated and self._monitor not in trainer.callback_metrics:
            raise IrmanetError(f"{never_logged(self._monitor, trainer.callback_metrics)} {NO_USE_RESUMING}")
        self._report(trainer)

    def raise_if_pruned(self) -> None:
        """Call this once the Trainer has stopped, which under DDP happened in other processes."""
        if self._is_hopeless(reports := self._reports()):
            raise TrialPruned(
                f"its {self._monitor} of {reports[max(reports)]:.4g} after {max(reports)}% of {self.stage} "
                "is behind the earlier trials"
            )

    def _reports(self) -> dict[int, float]:
        return read_reports(self._curves, self.stage, self._monitor)

    def _report(self, trainer: Trainer) -> None:
        if trainer.should_stop or trainer.global_step >= trainer.max_steps:
            return  # Training is over, so pruning would save little and might lose the best trial.
        if self._monitor not in logged_names(trainer):  # callback_metrics also keeps older values.
            return
        value, stop = trainer.callback_metrics[self._monitor], False
        if trainer.is_global_zero:
            passed = [at for at in PERCENTAGES if at * trainer.max_steps <= 100 * trainer.global_step]
            name, now = _curve_name(self.stage, self._monitor), time.time_ns() // 1_000_000
            # A percentage keeps the first value that was reported for it.
            extend_curves(self._curves, [Point(name, at, float(value), now) for at in passed])
            stop = self._is_hopeless(self._reports())
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(stop, all=False)


def read_reports(curves: Path, stage: str, monitor: str) -> dict[int, float]:
    """Return what a trial has reported, by percentage."""
    name = _curve_name(stage, monitor)
    return {point.step: point.value for point in read_curves(curves) if point.name == name}


def _curve_name(stage: str, monitor: str) -> str:
    return f"pruning/{stage}/{monitor}"
