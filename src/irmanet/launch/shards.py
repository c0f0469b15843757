"""Annotating an archive in shards, each a job of a Hydra launcher that writes to the command's journal."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from irmanet.archive.prediction_cache import PredictionCache
from irmanet.core.files import write_text
from irmanet.core.plugins.instantiate import literal
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError, first_few
from irmanet.launch.hydra.overrides import config_dir_entries, is_for_launcher, parse_overrides, quoted
from irmanet.launch.hydra.state import as_current, hydra_loader, load
from irmanet.launch.launchers import hand_over
from irmanet.launch.shard_job import Order
from irmanet.launch.trust import check_launcher
from irmanet.launch.worker import SHARD_FILES, ShardTask

_LAUNCHES = 3


@dataclass(frozen=True)
class Shards:
    """A ``Delegate`` that divides the files into shards, and annotates each shard in a launcher's job.

    Attributes:
        overrides: Overrides of Hydra's launcher, which is joblib by default.
        config_dir: Where a user's own launcher configs are, below ``hydra/launcher``.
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
        check_launcher(self._launcher(Path())[1])

    def __call__(self, kept: PredictionCache, files: Sequence[Path]) -> None:
        kept.journal.create()
        # A new folder each time, since jobs of a command that was killed may still be running on a cluster.
        home = Path(tempfile.mkdtemp(prefix="shards-", dir=kept.journal.folder))
        count = min(self.count, len(files))
        folders = [home / f"shard-{number + 1}" for number in range(count)]
        for number, folder in enumerate(folders):
            # Round-robin, since neighbouring files are of one kind, and some kinds take longer.
            write_text(folder / SHARD_FILES, json.dumps(list(map(str, files[number::count]))))
        order = Order(str(self.model.resolve()), list(self.trust), kept.needs, kept.journal.work)
        log(f"Launching {count} shards. Each writes its progress to job.log in its folder below {home}.")
        with stop_request.listening():
            for attempt in range(_LAUNCHES):
                if attempt:
                    log(f"Trying again with {len(folders)} of {count} shards.")
                config, launcher = self._launcher(home)
                task = ShardTask(home, folders, order=json.dumps(order))
                hand_over(task, config, [launcher] * len(folders), on_gpu=True, devices=1)
                stop_request.raise_if_stopped()
                if not (folders := [folder for folder in folders if not task.has_finished(folder)]):
                    return
                if not any(home.glob("*/job.log")):
                    raise IrmanetError("No shard was started. Mend the launcher's settings.")
        raise IrmanetError(
            f"{first_few([folder.name for folder in folders])} failed {_LAUNCHES} times; see "
            f"{folders[0] / 'job.log'}. The same command does only what is left."
        )

    def _launcher(self, home: Path) -> tuple[DictConfig, Mapping[str, Any]]:
        named = any(override.startswith("hydra/launcher=") for override in self.overrides)
        overrides = [*([] if named else ["hydra/launcher=joblib"]), *self.overrides]
        overrides += [f"hydra.searchpath=[{quoted(entry)}]" for entry in config_dir_entries(self.config_dir)]
        with hydra_loader() as loader:
            config = load(loader, overrides)
            config.hydra.sweep.dir = literal(str(home))
            with as_current(config):
                return config, cast(
                    dict[str, Any], OmegaConf.to_container(config.hydra.launcher, resolve=True)
                )
