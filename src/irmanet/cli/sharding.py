"""The arguments with which ``predict`` and ``index`` spread their work over processes and machines."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from irmanet.cli.arguments import positive

if TYPE_CHECKING:
    from irmanet.launch.shards import Shards

_OVERRIDE = re.compile(r"[+~]*hydra[./][^=]*=")


def parse_with_shards(parser: ArgumentParser, argv: list[str]) -> Namespace:
    """Parse the arguments, and collect Hydra overrides from anywhere among them in ``overrides``."""
    group = parser.add_argument_group(
        "shards",
        "They run under joblib. Overrides such as hydra/launcher=submitit_slurm and "
        "hydra.launcher.partition=NAME change that, as for train.",
    )
    group.add_argument("--shards", type=positive, metavar="N", help="split the work into this many jobs")
    group.add_argument("--config-dir", type=Path, metavar="DIR", help="holds your own hydra/launcher/*.yaml")
    overrides = [word for word in argv if _OVERRIDE.match(word) and not Path(word).exists()]
    arguments = parser.parse_intermixed_args([word for word in argv if word not in overrides])
    arguments.overrides = overrides
    if (overrides or arguments.config_dir) and not arguments.shards:
        parser.error(f"{next(iter(overrides), '--config-dir')} needs --shards N")
    return arguments


def shards_of(arguments: Namespace) -> "Shards | None":
    if not arguments.shards:
        return None
    from irmanet.launch.shards import Shards

    return Shards(arguments.shards, arguments.overrides, arguments.config_dir, arguments.run, arguments.trust)
