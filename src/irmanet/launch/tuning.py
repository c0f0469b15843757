"""Tuning as a launch's source of jobs: it adds trials until there are enough, and keeps them comparable."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.instantiate import importing_from
from irmanet.core.settings import CIRCUMSTANCES, HARDWARE_KEYS, LOCATION_KEYS, READ_REDUCED, sets_key
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log, print_table
from irmanet.errors import IrmanetError, first_few
from irmanet.launch.folders import changed_settings, check_job, create_run, require_same_code, take_up
from irmanet.launch.hydra.composing import Job, Launch
from irmanet.launch.hydra.internals import Override, quoted
from irmanet.launch.hydra.job import read_record
from irmanet.launch.hydra.overrides import PATH_KEYS
from irmanet.launch.hydra.search_space import Sweeper
from irmanet.launch.launchers import jobs_at_once
from irmanet.launch.preflight import Preflight
from irmanet.launch.pruning import choose_curve
from irmanet.launch.study import Command, Point, Trial, Tuning, proposals, summarise
from irmanet.launch.sweep import Jobs, Sweep, lost_its_metrics
from irmanet.launch.trust import remember_tuning, require_tuning
from irmanet.launch.tuning_metric import choose_metric, lack_of_metric
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run, runs_in
from irmanet.runs.migration import without_unused_additions
from irmanet.runs.run_data import RunData
from irmanet.training.curves import stage_and_name

# So many invalid points in a row have a common cause, such as data that has changed.
_MOST_INVALID = 20


def plan_tuning(request: Launch, preflight: Preflight) -> Callable[[Path], Jobs]:
    """Check the space's extremes. Return the function that starts or continues a locked folder's tuning."""
    space, jobs = request.space, request.jobs
    assert space
    if request.folder and (stored := Tuning.at(request.folder)):
        _follow_first_trial(stored, jobs[0].config, preflight)
    checked = [check_job(job, preflight) for job in jobs]
    validation = _require_one_validation(jobs, checked)
    metric = choose_metric(space.sweeper, jobs, checked)
    sweeper = space.sweeper
    prune_by = choose_curve(sweeper.pruner, [job.config for job in jobs]) if sweeper.prunes else None
    command = Command(
        fixed=space.fixed,
        dimensions=space.dimensions,
        cwd=Path.cwd(),
        config_dir=request.config_dir and request.config_dir.resolve(),
        like=request.like,
        import_folders=request.import_folders,
    )

    def place(home: Path) -> Jobs:
        tuning = Tuning(
            home=home,
            output_root=jobs[0].config.output_root,
            command=command,
            sweeper=sweeper,
            metric=metric,
            reference={},
            validation=validation,
            prune_by=prune_by,
        )
        if stored := Tuning.at(home):
            tuning = _reading_as_it_began(tuning, stored.reference)
        tuning = tuning.model_copy(update={"reference": _settings_of(tuning.corner())})
        _take_up_folder(tuning, stored)
        return Trials(tuning, Sweep(home, request.launcher), preflight)

    return place


def sizes(override: Override) -> bool:
    """Whether an override sets the number of trials, in all or in one batch."""
    return override.key_or_group in ("hydra.sweeper.n_trials", "hydra.sweeper.n_jobs")


def reopen_tuning(home: Path, overrides: Sequence[Override], trust: Collection[str]) -> Tuning | None:
    """Load the folder's tuning, if it has one, with the overrides applied to future trials."""
    if not (tuning := Tuning.at(home)):
        return None
    require_tuning(home, tuning.command.model_dump(mode="json"), trust)
    changes = {o.key_or_group: o for o in overrides if not o.is_hydra_override()}
    tuned = {dimension.key for dimension in tuning.command.dimensions}
    if refused := changes.keys() - ({*HARDWARE_KEYS, *LOCATION_KEYS, *CIRCUMSTANCES} - tuned):
        raise IrmanetError(
            f"{min(refused)} cannot change in a tuning, whose trials must stay comparable. For more trials, "
            "add hydra.sweeper.n_trials=N. To train a trial further, resume that trial's folder."
        )
    sized = {o.key_or_group.rpartition(".")[2]: o.value() for o in overrides if sizes(o)}
    fixed = [*tuning.command.fixed, *map(_from_anywhere, changes.values())]
    tuning = tuning.model_copy(
        update={
            "sweeper": Sweeper.parse(tuning.sweeper.model_dump() | sized),
            "command": tuning.command.model_copy(update={"fixed": fixed}),
            **({"output_root": _path(changes["output_root"])} if "output_root" in changes else {}),
        }
    )
    tuning = _reading_as_it_began(tuning, tuning.reference)
    return tuning.model_copy(update={"reference": _require_unchanged(tuning, changes)})


class Trials(Jobs):
    """A tuning's jobs: its interrupted and failed trials, and then new trials that Optuna proposes."""

    def __init__(self, tuning: Tuning, sweep: Sweep, preflight: Preflight) -> None:
        super().__init__(tuning.home, [], sweep, preflight)
        self._tuning, self._launcher = tuning, sweep.launcher
        self._passed_over: list[Point] = []
        self._has_added = self._exhausted = self._complete = False
        tuning.save()
        remember_tuning(tuning.command.model_dump(mode="json"))

    def batches(self) -> Generator[Sequence[Run], None, None]:
        tuning = self._tuning
        trials = {trial.number: trial for trial in tuning.trials()}
        yield [trial.run for trial in trials.values() if trial.run.is_over]  # MLflow may lack them.
        left = [t for t in trials.values() if not t.run.is_over and not lost_its_metrics(t.run)]
        while batch := left or self._add_batch(trials):
            # The caller has decided which stored trials to trust, so only new trials add import folders.
            imports = [] if left else [f for trial in batch for f in read_record(trial.run).import_folders]
            with importing_from(imports):
                yield [trial.run for trial in batch]
            batch, left = [tuning.trial(trial.run) for trial in batch], []
            trials |= {trial.number: trial for trial in batch}
            for trial in (t for t in batch if t.status == "FINISHED" and t.value is None):
                # A logged value can be NaN in some trials, which then count as the worst.
                if not (stage_and_name(tuning.metric) and tuning.ranked(list(trials.values()))):
                    raise IrmanetError(lack_of_metric(trial.run, tuning.metric))
            if not all(trial.ended for trial in batch):
                return  # The launcher failed, and would do so again.
        self._complete = True

    @property
    def succeeded(self) -> bool:
        """Whether all trials have ended, and any has finished."""
        return self._complete and self.best is not None

    def print_results(self, failures: Mapping[Run, str]) -> None:
        """Read ``runs`` and ``best`` from the trials' folders, and print their summary."""
        trials = self._tuning.trials()
        self.runs = [trial.run for trial in trials]
        self.best = next((trial.run for trial in self._tuning.ranked(trials)), None)
        for table in summarise(self._tuning, trials).tables:
            print_table(table.header, table.rows, table.title)
            if table.note:  # On a separate line, so that a command in it can be copied whole.
                print(f"{table.note}\n")
        # An incomplete tuning can always be resumed, since it has trials to come.
        self.print_next_step([run.state for run in self.runs], hopeless=None, complete=self._complete)

    def _add_batch(self, trials: dict[int, Trial]) -> list[Trial]:
        sweeper, size = self._tuning.sweeper, 1
        batch: list[Trial] = []
        while len(batch) < size and len(trials) < sweeper.n_trials and not self._exhausted:
            number = next(number for number in count() if number not in trials)
            if trial := self._add(list(trials.values()), number):
                trials[number] = trial
                batch.append(trial)
                hardware = trial.run.config.trainer
                size = sweeper.n_jobs or jobs_at_once(self._launcher, sweeper.n_trials, hardware)
            else:
                self._exhausted = True
                log(f"Tuning ends after {len(trials)} trials, since its space holds no other config.")
        return batch

    def _add(self, trials: Sequence[Trial], number: int) -> Trial | None:
        """Give a folder to the first point that Optuna proposes and that is valid and has not been tried."""
        tuning, invalid, tried = self._tuning, 0, [trial.point for trial in trials]
        _require_unchanged(tuning)
        if not self._has_added:
            _follow_first_trial(tuning, tuning.corner().config, self.preflight)
        for point in proposals(tuning, trials, number):
            stop_request.raise_if_stopped()
            if any(known.items() <= point.items() for known in [*tried, *self._passed_over]):
                continue
            try:
                job = tuning.compose(point, number)
                with importing_from(job.hydra.import_folders):
                    data = check_job(job, self.preflight)
                if _validation_of(data) != tuning.validation:
                    raise IrmanetError("Its validation images are not those that the tuning began with.")
            except IrmanetError as error:
                if (invalid := invalid + 1) == _MOST_INVALID:
                    raise
                log(f"Passing over {','.join(f'{key}={value}' for key, value in point.items())}: {error}")
                self._passed_over.append(point)
                continue
            if any(trial.job == job.config.fingerprint() for trial in trials):
                self._passed_over.append(job.swept)
                continue
            self._has_added = True
            with importing_from(job.hydra.import_folders):
                return tuning.trial(create_run(tuning.home, job, data, multirun=True))
        return None


def _follow_first_trial(tuning: Tuning, config: RunConfig, preflight: Preflight) -> None:
    """Give new trials the first trial's images and split, so that they stay comparable with it."""
    for trial in tuning.trials()[:1]:
        if trial.run.config.split == config.split:
            with suppress(IrmanetError):  # If the data differs, comparing the validation images says so.
                preflight.follow(trial.run, config)


def _take_up_folder(tuning: Tuning, stored: Tuning | None) -> None:
    """Refuse a folder whose runs are not trials of this tuning."""
    home = tuning.home
    if not runs_in(home):
        return
    if not stored:
        raise IrmanetError(f"{home} holds runs that are not those of a tuning. Name another folder.")
    old, new = ({d.key: d for d in one.command.dimensions} for one in (stored, tuning))
    changes = [f"its values of {key} differ" for key in old | new if old.get(key) != new.get(key)]
    difference = first_few(changes or changed_settings(stored.reference, tuning.reference), "; ", limit=3)
    if difference or stored.validation != tuning.validation:
        raise IrmanetError(
            f"{home} holds another tuning ({difference or 'its validation images differ'}). "
            "Name another folder, or continue this one with `irmanet resume`."
        )
    for trial in (trial for trial in tuning.trials() if not trial.run.is_over):
        job = tuning.compose(trial.point, trial.number)
        require_same_code(trial.run, job)
        take_up(trial.run, job, home)


def _validation_of(data: RunData) -> str:
    """Return a fingerprint of the validation images and their labels."""
    records, labels = data.dataset.records, data.dataset.labels(data.scheme)
    folds = [[(records[at].id, labels[at]) for at in split.val if labels[at]] for split in data.splits]
    if not all(folds):
        raise IrmanetError(
            "Tuning ranks its trials on validation images, and there are none. "
            "Add split.validation=0.1 or split.folds=5."
        )
    return fingerprint(folds)


def _require_one_validation(jobs: Sequence[Job], checked: Sequence[RunData]) -> str:
    first, *others = map(_validation_of, checked)
    if differing := [job for job, validation in zip(jobs[1:], others, strict=True) if validation != first]:
        keys = min(
            ([k for k, v in job.swept.items() if jobs[0].swept.get(k) != v] for job in differing), key=len
        )
        raise IrmanetError(
            f"{', '.join(keys)} changes the validation images or their labels, so the trials could not be "
            "ranked. Give it one value, and tune once for each."
        )
    return first


def _settings_of(job: Job) -> dict[str, Any]:
    """Return the settings that affect a job's result."""
    shaping = without_unused_additions(job.config.effective())
    return {key: value for key, value in shaping.items() if key not in CIRCUMSTANCES}


def _reading_as_it_began(tuning: Tuning, reference: Mapping[str, Any]) -> Tuning:
    """Keep reading images at full size if the tuning's trials did, unless its command says otherwise."""
    command = tuning.command
    is_named = sets_key(command.fixed, READ_REDUCED) or any(d.key == READ_REDUCED for d in command.dimensions)
    if READ_REDUCED in reference or is_named or not tuning.corner().config.read_reduced:
        return tuning
    command = command.model_copy(update={"fixed": [*command.fixed, f"{READ_REDUCED}=false"]})
    return tuning.model_copy(update={"command": command})


def _require_unchanged(tuning: Tuning, apart_from: Collection[str] = ()) -> dict[str, Any]:
    """Compose the tuning's reference settings again, and refuse them if configs or user code have changed."""
    now = _settings_of(tuning.corner())
    if changed := changed_settings(tuning.reference | {key: now.get(key) for key in apart_from}, now):
        raise IrmanetError(
            f"The configs have changed since the tuning in {tuning.home} began "
            f"({first_few(changed, '; ', limit=3)}). Put them back, or start a new tuning."
        )
    return now


def _from_anywhere(override: Override) -> str:
    """Make an override's path absolute, since trials are composed in the folder where tuning began."""
    is_path = override.key_or_group in PATH_KEYS and override.value() is not None
    return f"{override.key_or_group}={quoted(str(_path(override)))}" if is_path else str(override.input_line)


def _path(override: Override) -> Path:
    return Path(str(override.value())).expanduser().resolve()
