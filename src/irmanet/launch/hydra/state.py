"""Sets up and restores Hydra's singletons, so that irmanet can run inside a user's own Hydra app."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from irmanet.errors import IrmanetError

_PACKAGE = Path(__file__).parents[2]
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


@contextmanager
def hydra_loader() -> Iterator[ConfigLoader]:
    """Yield Hydra's loader for irmanet's configs, and shorten its errors to what a user needs."""
    with _restored(), plain_errors():
        GlobalHydra.instance().clear()
        initialize_config_dir(str(CONF), job_name="irmanet", version_base="1.3")
        yield GlobalHydra.instance().config_loader()


def load(loader: ConfigLoader, overrides: Sequence[str]) -> DictConfig:
    return loader.load_configuration("config", list(overrides), RunMode.RUN)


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
