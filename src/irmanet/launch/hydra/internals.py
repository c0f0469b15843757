"""Hydra's singletons, config loader, override parser and plugins, none of which is its public interface.

The singletons are restored after each use, so that irmanet can run inside a user's own Hydra app.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep as IntervalSweep
from hydra.core.override_parser.types import Override as Override
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.override_parser.types import RangeSweep as RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from irmanet.core.plugins import instantiate
from irmanet.core.plugins.instantiate import TARGET
from irmanet.errors import IrmanetError

_PACKAGE = Path(__file__).parents[2]
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


@dataclass(frozen=True)
class Loader:
    """Reads irmanet's config files, and those on the search path."""

    configs: ConfigLoader

    def load(self, overrides: Sequence[str], search_path: Sequence[str] = ()) -> DictConfig:
        return self.configs.load_configuration("config", [*_searching(search_path), *overrides], RunMode.RUN)

    def options(self, group: str, search_path: Sequence[str]) -> list[str]:
        return self.configs.get_group_options(group, overrides=_searching(search_path))

    def groups(self, search_path: Sequence[str]) -> list[str]:
        return self.configs.get_group_options("", ObjectType.GROUP, overrides=_searching(search_path))


def _searching(entries: Sequence[str]) -> list[str]:
    return [f"hydra.searchpath=[{','.join(map(quoted, entries))}]"] if entries else []


@contextmanager
def hydra_loader() -> Iterator[Loader]:
    """Yield the loader of irmanet's configs. Within the context, Hydra's errors become ``IrmanetError``."""
    with _restored(), plain_errors():
        GlobalHydra.instance().clear()
        initialize_config_dir(str(CONF), job_name="irmanet", version_base="1.3")
        yield Loader(GlobalHydra.instance().config_loader())


def parse_overrides(arguments: Sequence[str], loader: Loader | None = None) -> list[Override]:
    """Parse overrides one by one. Only ``glob(...)`` needs the loader."""
    parser = OverridesParser.create(loader.configs if loader else None)
    overrides = []
    for argument in arguments:
        try:
            overrides += parser.parse_overrides([argument])
        except HydraException as error:
            raise IrmanetError(
                f"{argument!r} is not an override such as key=value. A value with special characters needs "
                "inner quotes: \"key='a (b)'\"."
            ) from error
    return overrides


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def check_launcher(launcher: Mapping[str, Any]) -> None:
    """Refuse anything but a launcher from an installed Hydra plugin, and any ``_target_`` inside it."""
    if not Plugins.is_in_toplevel_plugins_module(str(target := launcher.get(TARGET))):
        raise IrmanetError(f"hydra.launcher: {target} is none of Hydra's launchers.")
    if instantiate.packages_named(list(launcher.values())):
        raise IrmanetError(f"hydra.launcher: its settings cannot hold another {TARGET}.")
    names = {**dict.fromkeys(launcher), TARGET: target}  # The values may be unresolved.
    instantiate.check(names, Launcher, "hydra.launcher")  # type: ignore[type-abstract]


def launch_with_plugin(
    launcher: Mapping[str, Any], home: Path, job: Callable[[int], None], count: int
) -> None:
    """Have a launcher plugin call ``job`` with each number below ``count``, and wait for all calls."""
    instantiate.check(launcher, Launcher, "hydra.launcher")  # type: ignore[type-abstract]
    with hydra_loader() as loader:
        config = loader.load([f"hydra.sweep.dir={quoted(str(home))}"])
        with open_dict(config):
            config.hydra.launcher = dict(launcher)
        HydraConfig.instance().set_config(config)
        context = HydraContext(config_loader=loader.configs, callbacks=Callback())  # type: ignore[arg-type]
        plugin = Plugins.instance().instantiate_launcher(context, partial(_task_function, job), config)
        for result in plugin.launch([[] for _ in range(count)], initial_job_idx=0):
            _ = result.return_value  # Raises what went wrong around a job, as opposed to in it.


def _task_function(job: Callable[[int], None], _config: DictConfig) -> None:
    job(HydraConfig.get().job.num)


@contextmanager
def as_current(config: DictConfig) -> Iterator[None]:
    """Let ``HydraConfig.get()`` and ``${hydra:...}`` answer from this config."""
    with _restored():
        setup_globals()
        HydraConfig.instance().set_config(config)
        OmegaConf.set_readonly(config.hydra, None)
        yield


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the errors of Hydra and OmegaConf as ``IrmanetError``, cut to what a user needs."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        message = str(error).partition("Config search path:")[0].partition("\n    full_key")[0]
        place = f"{error.full_key}: " if isinstance(error, OmegaConfBaseException) and error.full_key else ""
        raise IrmanetError(place + " ".join((message or str(error.__cause__)).split())) from error


@contextmanager
def _restored() -> Iterator[None]:
    app, config = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    version, runtime = VersionBase.instance().version_base, JobRuntime().conf.copy()
    absent = [name for name in ("now", "hydra", "python_version") if not OmegaConf.has_resolver(name)]
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = app, config
        VersionBase.instance().version_base, JobRuntime().conf = version, runtime
        for name in absent:
            OmegaConf.clear_resolver(name)
