"""A tuning's stored settings and trials, the points that Optuna proposes from them, and their summary.

The trials' folders hold all state. Each query of Optuna builds a new study from the trials so far.
"""

import math
import random
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from irmanet.core.files import read_json, write_json
from irmanet.core.plugins.instantiate import importing_from
from irmanet.core.settings import Settings
from irmanet.core.terminal import as_typed
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composing import Job, compose_job
from irmanet.launch.hydra.internals import quoted
from irmanet.launch.hydra.job import read_record
from irmanet.launch.hydra.search_space import Dimension, Sweeper
from irmanet.launch.like import Like
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.comparison.tables import TextTable, TuningSummary
from irmanet.runs.folder import Run, runs_in
from irmanet.runs.layout import TUNING_FILE, TUNING_FORMAT
from irmanet.runs.ranking import Ranking, is_minimised
from irmanet.training.curves import stage_and_name

# The value of each tuned key, as a run's `swept` shows it.
Point = Mapping[str, str]
_STEERED_DRAWS, _RANDOM_DRAWS, _MOST_TO_LIST = 5, 200, 100_000
_FEWEST_FOR_IMPORTANCE = 5
_SHOWN = 20


class Command(Settings):
    """The stored command, from which further trials are composed.

    Attributes:
        fixed: The overrides that all trials have.
        cwd: The folder that their relative paths start from.
    """

    fixed: Sequence[str]
    dimensions: Sequence[Dimension]
    cwd: Path
    config_dir: Path | None
    like: Like | None
    import_folders: Sequence[str]


@dataclass(frozen=True)
class Trial:
    """One run of a tuning.

    Attributes:
        point: The tuned values, without the keys that have no effect on this trial.
        value: The tuning's metric, once the trial has finished.
    """

    number: int
    run: Run
    job: str
    point: Point
    status: str
    value: float | None

    @property
    def ended(self) -> bool:
        return self.status in ("FINISHED", "FAILED", "PRUNED")


class PruneBy(Settings):
    """The logged value that a pruner compares trials by."""

    name: str
    higher_is_better: bool


class Tuning(Settings):
    """``search.json``: a tuning's stored settings.

    Attributes:
        reference: The effective settings at the first corner of the space, kept to detect changed configs.
        validation: Equal for the configs that are validated on the same images and labels.
        prune_by: None if no trial is pruned.
    """

    format: int = TUNING_FORMAT
    home: Path
    output_root: Path
    command: Command
    sweeper: Sweeper
    metric: str
    reference: dict[str, Any]
    validation: str
    prune_by: PruneBy | None = None

    @classmethod
    def at(cls, home: Path) -> "Tuning | None":
        if not (home / TUNING_FILE).is_file():
            return None
        stored = read_json(home / TUNING_FILE, TUNING_FORMAT) | {"home": home}
        if runs := runs_in(home):  # A run knows where its output_root is, even if both were moved.
            stored["output_root"] = runs[0].stored_config["output_root"]
        return cls(**stored)

    def save(self) -> None:
        write_json(self.home / TUNING_FILE, self.model_dump(mode="json", exclude={"home"}))

    @property
    def ranking(self) -> Ranking:
        return Ranking(self.home, self.metric, is_minimised(self.metric, self.sweeper.direction), self.format)

    def trials(self) -> list[Trial]:
        """List the trials by number. A run that extends a trial is not a trial."""
        runs = (run for run in runs_in(self.home) if not run.stored_config.get("continues"))
        return sorted(map(self.trial, runs), key=lambda trial: trial.number)

    def trial(self, run: Run) -> Trial:
        state, number = run.state, read_record(run).hydra.get("job", {}).get("num")
        if not isinstance(number, int) or not state.swept.keys() <= {d.key for d in self.command.dimensions}:
            raise IrmanetError(
                f"{run.path} is in a tuning's folder, but is not one of its trials. Move it out."
            )
        return Trial(number, run, state.job, state.swept, state.status, self.ranking.value_of(run))

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """Sort the finished trials, the best first. In a tie, the earlier trial comes first."""
        finished = (trial for trial in trials if trial.value is not None)
        return sorted(finished, key=lambda trial: self.ranking.key(trial.value or 0, trial.number))

    def compose(self, point: Point, number: int) -> Job:
        """Compose a trial's job. A key that the point lacks gets its first choice or lowest value."""
        command = self.command
        arguments = [
            *command.fixed,
            *(d.argument(point.get(d.key, next(iter(d.choices), str(d.low)))) for d in command.dimensions),
            f"output_root={quoted(str(self.output_root))}",
            f"hydra.sweep.dir={quoted(str(self.home))}",
        ]
        keys = [dimension.key for dimension in command.dimensions]
        inside = chdir(command.cwd) if command.cwd.is_dir() else nullcontext()
        with inside, importing_from(command.import_folders):
            job = compose_job(arguments, keys, number, command.config_dir, command.like)
        title = ",".join(filter(None, [job.title, f"trial={number}"]))
        return replace(job, title=title, subdir=job.subdir or f"trial-{number:03}")

    def corner(self) -> Job:
        """Compose the job with every key's first choice or lowest value."""
        return self.compose({}, 0)


def proposals(tuning: Tuning, trials: Sequence[Trial], number: int) -> Iterator[Point]:
    """Yield candidate points for a trial, in order of preference, until the space seems exhausted.

    They depend only on the seed and the earlier trials, so tuning goes the same way after a kill.
    """
    settings, dimensions = tuning.sweeper.sampler, tuning.command.dimensions
    chance = random.Random(f"{settings.seed} {number}")
    if settings.name == "tpe":
        with quiet():
            # Constant liar: a running trial counts as a bad result, which spreads a batch out.
            sampler = TPESampler(
                seed=chance.getrandbits(32), n_startup_trials=settings.n_startup_trials, constant_liar=True
            )
        yield from _draws(tuning, trials, sampler, _STEERED_DRAWS)
    yield from _draws(tuning, [], RandomSampler(chance.getrandbits(32)), _RANDOM_DRAWS)
    if math.prod(dimension.size for dimension in dimensions) <= _MOST_TO_LIST:
        for values in product(*(dimension.values() for dimension in dimensions)):
            yield {dimension.key: value for dimension, value in zip(dimensions, values, strict=True)}


def _why_no_importances(tuning: Tuning, trials: Sequence[Trial]) -> str:
    """Say why these trials cannot show which settings mattered, or nothing if they can."""
    if len(tuning.command.dimensions) < 2:
        return "only one was tuned"
    if len(trials) < _FEWEST_FOR_IMPORTANCE:
        return f"that takes {_FEWEST_FOR_IMPORTANCE} finished or pruned trials, and there are {len(trials)}"
    return "" if len({trial.value for trial in trials}) > 1 else f"all trials have the same {tuning.metric}"


def _importances(tuning: Tuning, trials: Sequence[Trial]) -> dict[str, float]:
    """Return each tuned key's importance (PED-ANOVA)."""
    with quiet():
        return optuna.importance.get_param_importances(_study(tuning, trials, RandomSampler(0)))


def _draws(tuning: Tuning, trials: Sequence[Trial], sampler: BaseSampler, count: int) -> Iterator[Point]:
    dimensions = tuning.command.dimensions
    with quiet():
        study = _study(tuning, trials, sampler)
    for _ in range(count):
        with quiet():
            drawn = study.ask({dimension.key: _distribution(dimension) for dimension in dimensions}).params
        yield {dimension.key: dimension.text(drawn[dimension.key]) for dimension in dimensions}


def _study(tuning: Tuning, trials: Sequence[Trial], sampler: BaseSampler) -> optuna.Study:
    study = optuna.create_study(
        sampler=sampler, direction="minimize" if tuning.ranking.minimises else "maximize"
    )
    # Failed and pruned trials count as the worst, or Optuna would keep returning to where training diverges.
    worst = math.inf if tuning.ranking.minimises else -math.inf
    for trial in trials:
        used = [dimension for dimension in tuning.command.dimensions if dimension.key in trial.point]
        past = optuna.trial.create_trial(
            state=TrialState.COMPLETE if trial.ended else TrialState.RUNNING,
            value=worst if trial.ended and trial.value is None else trial.value,
            params={
                d.key: trial.point[d.key] if d.choices else type(d.low)(trial.point[d.key]) for d in used
            },
            distributions={dimension.key: _distribution(dimension) for dimension in used},
        )
        study.add_trial(past)
    return study


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.choices:
        return CategoricalDistribution(list(dimension.choices))
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), dimension.log, int(dimension.step or 1))
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Optuna's log lines and warnings."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def summarise(tuning: Tuning, trials: Sequence[Trial]) -> TuningSummary:
    """Build a tuning's tables. Only the best trial shows a test metric, so nobody selects on test images."""
    keys, ranked = [dimension.key for dimension in tuning.command.dimensions], tuning.ranked(trials)
    listed = [*ranked, *(trial for trial in trials if trial.value is None)]
    rows = [
        [
            trial.run.path.name,
            *(trial.point.get(key, "") for key in keys),
            trial.status.lower() if trial.value is None else f"{trial.value:.4f}",
        ]
        for trial in listed[:_SHOWN]
    ]
    pruned = [trial for trial in trials if trial.status == "PRUNED"]
    title = f"Tuning {tuning.home.name}: {len(ranked)} of {len(trials)} trials finished"
    title += f", {len(pruned)} pruned" if pruned else ""
    note = f"{'Lower' if tuning.ranking.minimises else 'Higher'} is better."
    note += f" The other {len(listed) - _SHOWN} trials are left out." if listed[_SHOWN:] else ""
    # Without the pruned trials, the setting that made them hopeless would seem not to matter.
    known = [*ranked, *(replace(trial, value=worst.value) for worst in ranked[-1:] for trial in pruned)]
    if reason := _why_no_importances(tuning, known):
        note += f" There is no table of which settings mattered: {reason}."
    tables = [TextTable(title, ["trial", *keys, tuning.metric], rows, note)]
    command = f"irmanet train --like {as_typed(ranked[0].run.path)}" if ranked else ""
    if ranked:
        tables.append(_best(tuning, ranked[0], command))
    if shares := {} if reason else _importances(tuning, known):
        rows = [[key, f"{share:.0%}"] for key, share in shares.items()]
        note = f"Optuna's PED-ANOVA on {len(known)} trials. It is rough with fewer than some dozens."
        tables.append(TextTable("Which settings mattered", ["setting", "importance"], rows, note))
    return TuningSummary(tables, command, shares)


def _best(tuning: Tuning, best: Trial, command: str) -> TextTable:
    metrics, on_test = tuning.ranking.metrics_of(best.run), f"test/{tuning.metric.rpartition('/')[2]}"
    is_logged = stage_and_name(tuning.metric) is not None
    on_test = ("test/accuracy" if "test/accuracy" in metrics else "test/mae") if is_logged else on_test
    values = {name: f"{metrics[name]:.4f}" for name in (tuning.metric, on_test) if name in metrics}
    return TextTable(
        "The best trial" if is_logged else "The best trial, chosen on validation",
        ["trial", *values],
        [[best.run.path.name, *values.values()]],
        f"Train like it with: {command}",
    )


def with_best_trials(
    runs: Sequence[RunResult], named: Collection[Path]
) -> tuple[list[RunResult], dict[Path, TuningSummary]]:
    """Drop each tuning's trials except the best and any ``named``. Also return the tunings' summaries."""
    kept = {run.folder.resolve(): run for run in runs}
    summaries = {}
    requested = {folder.resolve() for folder in named}
    for home in dict.fromkeys(folder.parent for folder in kept if folder not in requested):
        if (tuning := Tuning.at(home)) and (trials := tuning.trials()):
            best = (tuning.ranked(trials) or trials)[0].run.path
            for folder in {trial.run.path for trial in trials} - requested - {best}:
                kept.pop(folder, None)
            if best in kept:  # A running tuning may have gone on since its folder was read.
                summaries[kept[best].folder] = summarise(tuning, trials)
    return list(kept.values()), summaries
