"""Pruning: which curve a tuning's trials are compared by, and Optuna's verdict on a trial's curve."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import optuna
from optuna.pruners import BasePruner
from optuna.trial import TrialState

from irmanet.core.plugins import instantiate
from irmanet.core.settings import within
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError
from irmanet.launch.study import PruneBy, Tuning, quiet
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run
from irmanet.runs.layout import File
from irmanet.training.monitor import monitored
from irmanet.training.pruning import PERCENTAGES, Pruning, read_reports

_KEY, _SHARE = "hydra.sweeper.pruner", "best_share"
_WITHOUT = "Leave out hydra/sweeper/pruner"
# The settings that change what the validation loss measures, and not only how low it gets.
_SHAPING_THE_LOSS = (
    *("recipe.loss", "recipe.label_smoothing", "recipe.balance", "recipe.hierarchy", "recipe.mirror"),
    *("model.label_smoothing", "model.module", "sampling"),
)
Reports = Mapping[int, float]


def choose_curve(pruner: Mapping[str, Any], configs: Sequence[RunConfig]) -> PruneBy:
    """Check a pruner against the space's extremes, and return the value to compare the trials by."""
    _build(pruner)
    if not (judged := [config for config in configs if _judged_stage(config)]):
        raise IrmanetError(
            f"Pruning goes by a training curve, and model.method={configs[0].flat()['model.method']} "
            f"has none. {_WITHOUT}."
        )
    for method in sorted({config.flat()["model.method"] for config in configs if config not in judged}):
        log(f"Trials with model.method={method} have no training curve, and are never pruned.")
    if not any(map(_validates_midway, judged)):
        raise IrmanetError(
            "Pruning needs a validation before a trial's end, and these trials have none. "
            f"{_WITHOUT}, train for more epochs, or add trainer.val_check_interval=0.25."
        )
    name, higher_is_better = monitored(judged[0].trainer)
    if len({monitored(config.trainer) for config in judged}) > 1:
        raise IrmanetError(
            f"Pruning compares all trials by one trainer.monitor. {_WITHOUT}, or name only one."
        )
    if len({config.prior == "uniform" for config in judged}) > 1:
        raise IrmanetError(
            "prior=uniform weighs the validation images differently, so pruning could not compare the "
            f"trials. {_WITHOUT}, or give prior one value."
        )
    if name in ("val_loss", "train_loss") and (key := _changing_the_loss(judged)):
        other, higher_is_better = (
            ("val_mae", False) if judged[0].scheme.is_ordered else ("val_accuracy", True)
        )
        log(f"{key} changes what {name} measures, so pruning goes by {other} instead.")
        name = other
    return PruneBy(name=name, higher_is_better=higher_is_better)


def _judged_stage(config: RunConfig) -> str | None:
    """Return the last stage that Lightning trains. A later stage could make up for a poor earlier one."""
    stages = [stage for stage, is_used in config.method.trained_stages(config.trainer).items() if is_used]
    return f"{'fold1/' * (config.split.folds > 1)}{stages[-1]}" if stages else None


def _validates_midway(config: RunConfig) -> bool:
    epochs, flags = config.effective().get("trainer.max_epochs"), config.trainer.flags
    # Without epochs, the length is in steps or is the head's, and only the data can tell.
    return not epochs or "val_check_interval" in flags or epochs > flags.get("check_val_every_n_epoch", 1)


def _changing_the_loss(configs: Sequence[RunConfig]) -> str | None:
    """Return a key that gives two trials with the same judged stage different losses, if any does."""
    seen: dict[tuple[str | None, str], dict[str, Any]] = {}
    for config in configs:
        settings = config.effective()
        for group in _SHAPING_THE_LOSS:
            values = {key: value for key, value in settings.items() if within(key, group)}
            if seen.setdefault((_judged_stage(config), group), values) != values:
                return group
    return None


def _build(pruner: Mapping[str, Any]) -> BasePruner:
    # Only Optuna's classes, since a job reads this from search.json, which anyone may have written.
    if instantiate.modules_named(pruner) - {"optuna.pruners"}:
        raise IrmanetError(f"{_KEY} takes only the classes of optuna.pruners, such as PercentilePruner.")
    if not (isinstance(share := pruner.get(_SHARE, 1), int | float) and 0 < share <= 1):
        raise IrmanetError(f"{_KEY}.{_SHARE}={share} is not a share above 0 and up to 1.")
    with quiet():
        kind: type = BasePruner  # It is abstract.
        return instantiate.build({k: v for k, v in pruner.items() if k != _SHARE}, kind, _KEY)


def pruning_of(run: Run) -> Pruning | None:
    """Return the callback that judges a trial against the earlier trials that have ended by now."""
    tuning, config = Tuning.at(run.path.parent), run.config
    if not (tuning and (by := tuning.prune_by) and (stage := _judged_stage(config))) or config.continues:
        return None
    number = tuning.trial(run).number
    ended = [t for t in tuning.trials() if t.number < number and t.status in ("FINISHED", "PRUNED")]
    reports = {t.number: read_reports(t.run.path / File.CURVES, stage, by.name) for t in ended}
    ended = [trial for trial in ended if reports[trial.number]]
    # Early on, a trial need only look as the trials did that ended well. Poor ones would lower that bar.
    ranked = tuning.ranked(ended)
    poor = ranked[math.ceil(tuning.sweeper.pruner.get(_SHARE, 1) * len(ranked)) :]
    earlier = [({} if trial in poor else reports[trial.number], trial.status == "PRUNED") for trial in ended]
    judge = Judge(tuning.sweeper.pruner, by.higher_is_better, earlier)
    return Pruning(stage, by.name, run.path / File.CURVES, judge)


class Judge:
    """Asks an Optuna pruner about one trial's reports.

    The pruner sees each trial's best value so far, so a spike at the peak of the rate counts for none.

    Args:
        earlier: Each earlier trial's reports, and whether it was pruned. Without reports, it only counts.
    """

    def __init__(
        self, pruner: Mapping[str, Any], higher_is_better: bool, earlier: Sequence[tuple[Reports, bool]]
    ) -> None:
        self._pruner, self._higher_is_better, self._earlier = pruner, higher_is_better, earlier
        self._asked, self._is_hopeless = 0, False

    def __call__(self, reports: Reports) -> bool:
        """Whether the pruner stops the trial at any of these reports, which grow from call to call."""
        with quiet():
            for at, value in self._best_so_far(reports).items():
                if at > self._asked and not self._is_hopeless:
                    self._trial.report(value, at)
                    self._asked, self._is_hopeless = at, self._trial.should_prune()
        return self._is_hopeless

    def _best_so_far(self, reports: Reports) -> Reports:
        better = np.fmax if self._higher_is_better else np.fmin  # These pass over NaN.
        return dict(zip(reports, map(float, accumulate(reports.values(), better)), strict=True))

    @cached_property
    def _trial(self) -> optuna.Trial:
        """The trial, in a study that has replayed the earlier trials."""
        study = optuna.create_study(
            study_name="irmanet",  # Hyperband draws a trial's bracket from it.
            sampler=optuna.samplers.RandomSampler(0),
            pruner=_build(self._pruner),
            direction="maximize" if self._higher_is_better else "minimize",
        )
        for reports, was_pruned in self._earlier:
            trial, best = study.ask(), self._best_so_far(reports)
            last = best[max(best)] if best else 0.0
            # A trial that ended by early stopping keeps its value.
            for at in PERCENTAGES if best and not was_pruned else best:
                trial.report(best.get(at, last), at)
                trial.should_prune()  # Successive halving notes a trial's rungs only when it is asked.
            if was_pruned:
                study.tell(trial, state=TrialState.PRUNED)
            else:
                study.tell(trial, last)
        return study.ask()
