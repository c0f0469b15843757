"""Starts a tuning, and adds trials to its folder until there are enough."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from irmanet.core.plugins.instantiate import import_folders, importing_from, packages_named
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log, print_table
from irmanet.errors import IrmanetError
from irmanet.launch import trust
from irmanet.launch.hydra.composing import Launch
from irmanet.launch.hydra.job import Callbacks, around_launch, read_record
from irmanet.launch.hydra.search_space import Space
from irmanet.launch.launchers import jobs_at_once, runs_here
from irmanet.launch.launching import Launched, check_job, create_run, home_of, take_up
from irmanet.launch.like import Like
from irmanet.launch.preflight import Preflight
from irmanet.launch.sweep import Sweep, print_next_step, run_batch
from irmanet.launch.tuning import checks
from irmanet.launch.tuning.record import Command, Point, Search, Trial
from irmanet.launch.tuning.sampling import proposals
from irmanet.launch.tuning.summary import summarise
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import locked, runs_in

# So many invalid points in a row have a common cause, such as data that has changed.
_MOST_INVALID = 20


def launch_tuning(request: Launch, space: Space, config_dir: Path | None, like: Like | None) -> Launched:
    """Check the extremes of the space, and then start a new tuning or continue the folder's tuning."""
    trust.check_launcher(request.launcher)
    command = Command(
        fixed=space.fixed,
        dimensions=space.dimensions,
        cwd=Path.cwd(),
        config_dir=config_dir and config_dir.resolve(),
        like=like,
        import_folders=import_folders(),
    )
    with importing_from(folder for job in request.jobs for folder in job.hydra.import_folders):
        preflight = Preflight(runs_here(request.launcher))
        if request.folder and (stored := Search.at(request.folder)):
            _follow_first_trial(stored, request.jobs[0].config, preflight)
        checked = [check_job(job, preflight) for job in request.jobs]
        validation = checks.require_one_validation(request.jobs, checked)
        metric = checks.choose_metric(space.sweeper, request.jobs, checked)
        with locked(home := home_of(request)):
            search = Search(
                home=home,
                output_root=request.jobs[0].config.output_root,
                command=command,
                sweeper=space.sweeper,
                metric=metric,
                reference={},
                validation=validation,
            )
            if stored := Search.at(home):
                search = checks.reading_as_it_began(search, stored.reference)
            search = search.model_copy(update={"reference": checks.settings_of(search.corner())})
            _take_up_folder(search)
            return run_tuning(search, Sweep(home, request.launcher), preflight)


def _follow_first_trial(search: Search, config: RunConfig, preflight: Preflight) -> None:
    for trial in search.trials()[:1]:
        if RunConfig.parse(trial.run.config()).split == config.split:
            with suppress(IrmanetError):  # If the data differs, comparing the validation images says so.
                preflight.follow(trial.run, config)


def _take_up_folder(search: Search) -> None:
    """Refuse a folder whose runs are not trials of this tuning."""
    home, stored = search.home, Search.at(search.home)
    if not runs_in(home):
        return
    if not stored:
        raise IrmanetError(f"{home} holds runs that are no search. Name another folder.")
    spaces = [{d.key: d for d in tuning.command.dimensions} for tuning in (stored, search)]
    other = [key for key in spaces[0] | spaces[1] if spaces[0].get(key) != spaces[1].get(key)]
    difference = f"its values of {other[0]} differ" if other else ""
    difference = difference or checks.differences(stored.reference, search.reference)
    if difference or stored.validation != search.validation:
        raise IrmanetError(
            f"{home} holds another search ({difference or 'its validation images differ'}). "
            "Name another folder, or continue this one with `irmanet resume`."
        )
    for trial in (trial for trial in search.trials() if not trial.run.finished):
        job = search.compose(trial.point, trial.number)
        if packages_named(trial.run.config()) - packages_named(job.config.as_dict()):
            raise IrmanetError(f"{trial.run.path} names other code than this command. Name another folder.")
        take_up(trial.run, job, home)


def run_tuning(search: Search, sweep: Sweep, preflight: Preflight) -> Launched:
    """Resume interrupted and failed trials, and add new trials. The caller has locked the folder."""
    search.save()
    trust.remember_tuning(search.command.model_dump(mode="json"))
    sweep.save()
    trials, callbacks, complete = {trial.number: trial for trial in search.trials()}, Callbacks(), False
    maker = _TrialMaker(search, sweep, preflight)
    try:
        with ExitStack() as events:
            mirrored = [trial.run for trial in trials.values() if trial.run.finished]
            run_batch(search.home, mirrored, sweep, preflight, callbacks)
            batch = [trial for trial in trials.values() if not trial.run.finished] or maker.add_batch(trials)
            if batch:
                events.enter_context(around_launch(batch[0].run, True, callbacks))
            while batch:
                with importing_from(f for trial in batch for f in maker.import_folders(trial)):
                    run_batch(search.home, [trial.run for trial in batch], sweep, preflight, callbacks)
                trials |= {trial.number: search.trial(trial.run) for trial in batch}
                _require_metric(search, [trials[trial.number] for trial in batch])
                if not all(trials[trial.number].ended for trial in batch):
                    break  # The launcher failed, and would do so again.
                batch = maker.add_batch(trials)
            complete = not batch
    finally:
        ended = search.trials()
        _print_results(search, ended, complete)
    best = next((trial.run for trial in search.ranked(ended)), None)
    return Launched(search.home, [trial.run for trial in ended], True, complete and bool(best), best)


class _TrialMaker:
    """Gives folders to the points that Optuna proposes, unless they are invalid or have been tried."""

    def __init__(self, search: Search, sweep: Sweep, preflight: Preflight) -> None:
        self._search, self._sweep, self._preflight = search, sweep, preflight
        self._passed_over: list[Point] = []
        self._made: set[int] = set()
        self._exhausted = False

    def import_folders(self, trial: Trial) -> Sequence[str]:
        """Return a new trial's import folders. The caller has decided which stored trials to trust."""
        return read_record(trial.run).import_folders if trial.number in self._made else []

    def add_batch(self, trials: dict[int, Trial]) -> list[Trial]:
        sweeper, size = self._search.sweeper, 1
        batch: list[Trial] = []
        while len(batch) < size and len(trials) < sweeper.n_trials and not self._exhausted:
            number = next(number for number in count() if number not in trials)
            if trial := self._add(list(trials.values()), number):
                trials[number] = trial
                batch.append(trial)
                config = RunConfig.parse(trial.run.config())
                size = sweeper.n_jobs or jobs_at_once(self._sweep.launcher, sweeper.n_trials, config)
            else:
                self._exhausted = True
                log(f"The search ends after {len(trials)} trials, since its space holds no other config.")
        return batch

    def _add(self, trials: Sequence[Trial], number: int) -> Trial | None:
        search, invalid = self._search, 0
        checks.require_unchanged(search)
        if not self._made:
            _follow_first_trial(search, search.corner().config, self._preflight)
        for point in proposals(search, trials, number):
            stop_request.raise_if_stopped()
            if any(
                known.items() <= point.items() for known in [*(t.point for t in trials), *self._passed_over]
            ):
                continue
            try:
                job = search.compose(point, number)
                with importing_from(job.hydra.import_folders):
                    data = check_job(job, self._preflight)
                if checks.validation_of(data) != search.validation:
                    raise IrmanetError("Its validation images are not those that the search began with.")
            except IrmanetError as error:
                if (invalid := invalid + 1) == _MOST_INVALID:
                    raise
                log(f"Passing over {','.join(f'{key}={value}' for key, value in point.items())}: {error}")
                self._passed_over.append(point)
                continue
            if any(trial.job == job.config.fingerprint() for trial in trials):
                self._passed_over.append(job.swept)
                continue
            self._made.add(number)
            with importing_from(job.hydra.import_folders):
                return search.trial(create_run(search.home, job, data, multirun=True))
        return None


def _require_metric(search: Search, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if trial.status == "FINISHED" and trial.value is None:
            raise IrmanetError(f"{trial.run.path} has no {search.metric}. Name another hydra.sweeper.metric.")


def _print_results(search: Search, trials: Sequence[Trial], complete: bool) -> None:
    for table in summarise(search, trials).tables:
        print_table(table.header, table.rows, table.title)
        if table.note:  # As a line of its own, so that a command in it can be copied whole.
            print(f"{table.note}\n")
    for trial in (trial for trial in trials if trial.status == "FAILED"):
        print(f"{trial.run.state.name} failed: {trial.run.state.error}")
    print_next_step(search.home, [trial.run for trial in trials], complete, is_tuning=True)
