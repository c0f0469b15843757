"""What ``irmanet resume`` does to a search before it goes on."""

from collections.abc import Collection, Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override

from irmanet.config.keys import CIRCUMSTANCES, HARDWARE_KEYS, LOCATION_KEYS
from irmanet.config.overrides import quoted
from irmanet.config.search_space import Sweeper
from irmanet.errors import IrmanetError
from irmanet.launch.search import checks
from irmanet.launch.search.record import Search
from irmanet.launch.trust import require_search

_PATHS = (*LOCATION_KEYS, "output_root", "code_table")


def sizes(override: Override) -> bool:
    """Whether an override sets the size of a search or of its batches."""
    return override.key_or_group in ("hydra.sweeper.n_trials", "hydra.sweeper.n_jobs")


def reopen_search(home: Path, overrides: Sequence[Override], trust: Collection[str]) -> Search | None:
    """The folder's search, if it is one, as the overrides change it for the trials to come."""
    if not (search := Search.at(home)):
        return None
    require_search(home, search.command.model_dump(mode="json"), trust)
    changes = {o.key_or_group: o for o in overrides if not o.is_hydra_override()}
    searched = {dimension.key for dimension in search.command.dimensions}
    if refused := changes.keys() - ({*HARDWARE_KEYS, *LOCATION_KEYS, *CIRCUMSTANCES} - searched):
        raise IrmanetError(
            f"{min(refused)} cannot change in a search, whose trials must stay comparable. For more trials, "
            "add hydra.sweeper.n_trials=N. To train one of them further, resume its own folder."
        )
    sized = {o.key_or_group.rpartition(".")[2]: o.value() for o in overrides if sizes(o)}
    fixed = [*search.command.fixed, *map(_from_anywhere, changes.values())]
    search = search.model_copy(
        update={
            "sweeper": Sweeper.parse(search.sweeper.model_dump() | sized),
            "command": search.command.model_copy(update={"fixed": fixed}),
            **({"output_root": _path(changes["output_root"])} if "output_root" in changes else {}),
        }
    )
    search = checks.reading_as_it_began(search, search.reference)
    return search.model_copy(update={"reference": checks.require_unchanged(search, changes)})


def _from_anywhere(override: Override) -> str:
    """Trials are composed in the folder where the search began, which may not be this one."""
    is_path = override.key_or_group in _PATHS and override.value() is not None
    return f"{override.key_or_group}={quoted(str(_path(override)))}" if is_path else str(override.input_line)


def _path(override: Override) -> Path:
    return Path(str(override.value())).expanduser().resolve()
