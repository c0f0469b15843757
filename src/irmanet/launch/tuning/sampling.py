"""The calls to Optuna. Each query builds a new study from all the trials so far."""

import math
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from irmanet.launch.hydra.search_space import Dimension
from irmanet.launch.tuning.record import Point, Search, Trial

_STEERED_DRAWS, _RANDOM_DRAWS, _MOST_TO_LIST = 5, 200, 100_000
_FEWEST_FOR_IMPORTANCE = 5


def proposals(search: Search, trials: Sequence[Trial], number: int) -> Iterator[Point]:
    """Yield candidate points for a trial, in order of preference, until the space seems exhausted.

    They depend only on the seed and the earlier trials, so tuning goes the same way after a kill.
    """
    settings, dimensions = search.sweeper.sampler, search.command.dimensions
    chance = random.Random(f"{settings.seed} {number}")
    if settings.name == "tpe":
        with _quiet():
            # Constant liar: a running trial counts as a bad result, which spreads a batch out.
            sampler = TPESampler(
                seed=chance.getrandbits(32), n_startup_trials=settings.n_startup_trials, constant_liar=True
            )
        yield from _draws(search, trials, sampler, _STEERED_DRAWS)
    yield from _draws(search, [], RandomSampler(chance.getrandbits(32)), _RANDOM_DRAWS)
    if math.prod(dimension.size for dimension in dimensions) <= _MOST_TO_LIST:
        for values in product(*(dimension.values() for dimension in dimensions)):
            yield {dimension.key: value for dimension, value in zip(dimensions, values, strict=True)}


def importances(search: Search, trials: Sequence[Trial]) -> dict[str, float]:
    """Return each tuned key's importance (PED-ANOVA), or nothing if there is too little to go by."""
    finished = search.ranked(trials)
    few = len(finished) < _FEWEST_FOR_IMPORTANCE or len({trial.value for trial in finished}) < 2
    if few or len(search.command.dimensions) < 2:
        return {}
    with _quiet():
        return optuna.importance.get_param_importances(_study(search, finished, RandomSampler(0)))


def _draws(search: Search, trials: Sequence[Trial], sampler: BaseSampler, count: int) -> Iterator[Point]:
    dimensions = search.command.dimensions
    with _quiet():
        study = _study(search, trials, sampler)
    for _ in range(count):
        with _quiet():
            drawn = study.ask({dimension.key: _distribution(dimension) for dimension in dimensions}).params
        yield {dimension.key: dimension.text(drawn[dimension.key]) for dimension in dimensions}


def _study(search: Search, trials: Sequence[Trial], sampler: BaseSampler) -> optuna.Study:
    study = optuna.create_study(sampler=sampler, direction="minimize" if search.minimises else "maximize")
    # Optuna ignores failed trials, and would keep returning to where training diverges.
    worst = math.inf if search.minimises else -math.inf
    for trial in trials:
        used = [dimension for dimension in search.command.dimensions if dimension.key in trial.point]
        told = optuna.trial.create_trial(
            state=TrialState.COMPLETE if trial.ended else TrialState.RUNNING,
            value=worst if trial.ended and trial.value is None else trial.value,
            params={
                d.key: trial.point[d.key] if d.choices else type(d.low)(trial.point[d.key]) for d in used
            },
            distributions={dimension.key: _distribution(dimension) for dimension in used},
        )
        study.add_trial(told)
    return study


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.choices:
        return CategoricalDistribution(list(dimension.choices))
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), dimension.log, int(dimension.step or 1))
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
