"""Annotating an archive in shards, each a job of a Hydra launcher that writes to the command's journal."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from irmanet.archive.prediction_cache import Needs, PredictionCache
from irmanet.core.files import read_json, write_text
from irmanet.core.signals import stop_request, stop_with_parent
from irmanet.core.terminal import log, progress
from irmanet.data.readers.images import UnreadableImageError
from irmanet.errors import IrmanetError, explain, first_few
from irmanet.launch.hydra.internals import check_launcher, parse_overrides
from irmanet.launch.hydra.launcher import chosen_launcher, is_for_launcher
from irmanet.launch.launchers import hand_over
from irmanet.launch.worker import SHARD_FILES, SHARD_FINISHED, ShardTask
from irmanet.models.annotator import Annotator

_LAUNCHES = 3


class Order(NamedTuple):
    """The settings that all shards share. They go on the command line, since they name trusted code."""

    model: str
    trust: list[str]
    needs: Needs
    work: str

    @classmethod
    def parse(cls, text: str) -> "Order":
        model, trust, needs, work = json.loads(text)
        return cls(model, trust, Needs(*needs), work)


@dataclass(frozen=True)
class Shards:
    """A ``Delegate`` that divides the files into shards, and annotates each shard in a launcher's job.

    Attributes:
        overrides: Overrides of Hydra's launcher, which is joblib by default.
        config_dir: Where the user's launcher configs are, below ``hydra/launcher``.
    """

    count: int
    overrides: Sequence[str]
    config_dir: Path | None
    model: Path
    trust: Sequence[str]

    def __post_init__(self) -> None:
        for override in parse_overrides(self.overrides):
            if override.is_sweep_override() or not is_for_launcher(override):
                raise IrmanetError(
                    f"{override.input_line}: shards take one value for a key of hydra.launcher."
                )
        check_launcher(self._launcher(Path()))

    def __call__(self, cache: PredictionCache, files: Sequence[Path]) -> None:
        cache.journal.create()
        # A new folder each time, since jobs of a command that was killed may still be running on a cluster.
        home = Path(tempfile.mkdtemp(prefix="shards-", dir=cache.journal.folder))
        count = min(self.count, len(files))
        folders = [home / f"shard-{number + 1}" for number in range(count)]
        for number, folder in enumerate(folders):
            # Round-robin, since neighbouring files are of one kind, and some kinds take longer.
            write_text(folder / SHARD_FILES, json.dumps(list(map(str, files[number::count]))))
        order = Order(str(self.model.resolve()), list(self.trust), cache.needs, cache.journal.work)
        log(f"Launching {count} shards. Each writes its progress to job.log in its folder below {home}.")
        with stop_request.listening():
            for attempt in range(_LAUNCHES):
                if attempt:
                    log(f"Trying again with {len(folders)} of {count} shards.")
                task = ShardTask(home, folders, order=json.dumps(order))
                hand_over(task, [self._launcher(home)] * len(folders), on_gpu=True, devices=1)
                stop_request.raise_if_stopped()
                if not (folders := [folder for folder in folders if not task.has_finished(folder)]):
                    return
                if not any(home.glob("*/job.log")):
                    raise IrmanetError("No shard was started. Correct the launcher's settings.")
        raise IrmanetError(
            f"{first_few([folder.name for folder in folders])} failed {_LAUNCHES} times; see "
            f"{folders[0] / 'job.log'}. The same command does only what is left."
        )

    def _launcher(self, home: Path) -> dict[str, Any]:
        named = any(override.startswith("hydra/launcher=") for override in self.overrides)
        default = [] if named else ["hydra/launcher=joblib"]
        return chosen_launcher([*default, *self.overrides], self.config_dir, home)


def run_shard(folder: Path, order: Order) -> None:
    """Annotate one shard's files, and mark its folder as finished."""
    annotator = Annotator.load(order.model, trust=order.trust)
    cache = PredictionCache(annotator, order.needs, folder)
    if cache.journal.work != order.work:
        raise IrmanetError(f"The model in {order.model} has changed since the command began.")
    files = list(map(Path, read_json(folder / SHARD_FILES)))
    if not any(map(os.path.exists, files)):
        raise IrmanetError(f"This machine sees none of the shard's files, such as {files[0]}. Is it mounted?")
    with progress("annotating", len(files)) as bar:
        for result in cache.annotate(files):
            if isinstance(result, UnreadableImageError):
                log(str(result))
            bar.update()
    (folder / SHARD_FINISHED).touch()


if __name__ == "__main__":  # A shard's process, as worker.py starts it.
    stop_with_parent()
    try:
        run_shard(Path(sys.argv[1]), Order.parse(sys.argv[2]))
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        sys.exit(message)
