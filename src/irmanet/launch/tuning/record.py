"""``search.json``, and the trials that a tuning's folder holds."""

from collections.abc import Mapping, Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from irmanet.core.files import read_json, write_json
from irmanet.core.plugins.instantiate import importing_from
from irmanet.core.settings import Settings
from irmanet.errors import IrmanetError
from irmanet.evaluation.one_vs_rest import as_macro_means
from irmanet.launch.hydra.composing import Job, compose_job
from irmanet.launch.hydra.job import read_record
from irmanet.launch.hydra.overrides import quoted
from irmanet.launch.hydra.search_space import TUNING_FILE, Dimension, Sweeper
from irmanet.launch.like import Like
from irmanet.runs.folder import RunFolder, runs_in

FORMAT = 2  # In format 1, a metric such as val/f1 is the macro mean even with a positive class.
# The value of each tuned key, as a run's `swept` shows it.
Point = Mapping[str, str]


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
    run: RunFolder
    job: str
    point: Point
    status: str
    value: float | None

    @property
    def ended(self) -> bool:
        return self.status in ("FINISHED", "FAILED")


class Search(Settings):
    """``search.json``: a tuning's stored settings.

    Attributes:
        reference: The effective settings at the first corner of the space, kept to detect changed configs.
        validation: Equal for the configs that are validated on the same images and labels.
    """

    format: int = FORMAT
    home: Path
    output_root: Path
    command: Command
    sweeper: Sweeper
    metric: str
    reference: dict[str, Any]
    validation: str

    @classmethod
    def at(cls, home: Path) -> "Search | None":
        if not (home / TUNING_FILE).is_file():
            return None
        stored = read_json(home / TUNING_FILE, FORMAT) | {"home": home}
        if runs := runs_in(home):  # A run knows where its output_root is, even if both were moved.
            stored["output_root"] = runs[0].config()["output_root"]
        return cls(**stored)

    def save(self) -> None:
        write_json(self.home / TUNING_FILE, self.model_dump(mode="json", exclude={"home"}))

    @property
    def minimises(self) -> bool:
        return "error" in self.metric

    def trials(self) -> list[Trial]:
        """List the trials by number. A run that extends a trial is not a trial."""
        runs = (run for run in runs_in(self.home) if not run.config().get("continues"))
        return sorted(map(self.trial, runs), key=lambda trial: trial.number)

    def trial(self, run: RunFolder) -> Trial:
        state, number = run.state, read_record(run).hydra.get("job", {}).get("num")
        if not isinstance(number, int) or not state.swept.keys() <= {d.key for d in self.command.dimensions}:
            raise IrmanetError(f"{run.path} is no trial of the search whose folder it is in. Move it out.")
        return Trial(number, run, state.job, state.swept, state.status, self.metrics_of(run).get(self.metric))

    def metrics_of(self, run: RunFolder) -> dict[str, float]:
        """A trial's metrics, with the meaning that their names had when the tuning began."""
        return as_macro_means(run.metrics()) if self.format == 1 else run.metrics()

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """Sort the finished trials, the best first. In a tie, the earlier trial comes first."""
        sign = 1 if self.minimises else -1
        return sorted((t for t in trials if t.value is not None), key=lambda t: sign * (t.value or 0))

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
        return self.compose({}, 0)
