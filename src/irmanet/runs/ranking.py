"""How a tuning ranks its trials, read from its folder without Optuna, Hydra or torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from irmanet.core.files import read_json
from irmanet.evaluation.metrics import as_macro_means
from irmanet.runs.folder import DAMAGE, Run, runs_in
from irmanet.runs.layout import TUNING_FILE, TUNING_FORMAT

_NUMBER = re.compile(r"(?:^|,)trial=(\d+)(?:,|$)")


def is_minimised(metric: str, direction: str | None = None) -> bool:
    """Whether lower is better. A value that a user's code logs needs a ``direction``."""
    return direction == "minimize" if direction else "error" in metric or metric.endswith(("mae", "rmse"))


def _trial_number(run: Run) -> int | None:
    """Return the number in a trial's name, or None for any other run, such as one that extends a trial."""
    found = _NUMBER.search(run.state.name)
    return int(found[1]) if found and not run.stored_config.get("continues") else None


@dataclass(frozen=True)
class Ranking:
    """The metric that the trials in ``home`` are ranked by.

    Attributes:
        format: That of the tuning's file. In format 1, ``val/f1`` is the macro mean even with a finding.
    """

    home: Path
    metric: str
    minimises: bool
    format: int

    @classmethod
    def of_trial(cls, run: Run) -> Self | None:
        """Return the ranking that a run takes part in, or None if it is not a trial in a tuning's folder."""
        home = run.path.resolve().parent
        if not (home / TUNING_FILE).is_file() or _trial_number(run) is None:
            return None
        stored = read_json(home / TUNING_FILE, TUNING_FORMAT)
        metric = stored["metric"]
        return cls(home, metric, is_minimised(metric, stored["sweeper"].get("direction")), stored["format"])

    def metrics_of(self, run: Run) -> dict[str, float]:
        """Return a trial's metrics, with the meaning that their names had when the tuning began."""
        return as_macro_means(run.metrics()) if self.format == 1 else run.metrics()

    def value_of(self, run: Run) -> float | None:
        return self.metrics_of(run).get(self.metric)

    def key(self, value: float, number: int) -> tuple[float, int]:
        """Return a trial's sort key: the best comes first, and in a tie the earlier."""
        return value if self.minimises else -value, number

    def best(self) -> Run | None:
        """Return the best trial so far."""
        keys = {}
        for run in runs_in(self.home):
            with suppress(*DAMAGE):
                value, number = self.value_of(run), _trial_number(run)
                if value is not None and number is not None:
                    keys[run] = self.key(value, number)
        return min(keys, key=keys.__getitem__, default=None)
