"""Train, test and save a model, or with -m sweep over many."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from irmanet.errors import IrmanetError
from irmanet.training.signals import stop_request

_OWN_FLAGS = ("-m", "--multirun", "-cd", "--config-dir")


def run(parser: ArgumentParser, argv: list[str]) -> int:
    if any(word.startswith("-") and word.partition("=")[0] not in _OWN_FLAGS for word in argv):
        return _ask_hydra(argv)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.config.composing import compose_launch
    from irmanet.launch.launching import launch

    with stop_request.listening():
        return (
            0 if launch(compose_launch(arguments.overrides, arguments.multirun, arguments.config_dir)) else 1
        )


def _ask_hydra(argv: list[str]) -> int:
    """--help, --cfg, --info and the like only show the config, and Hydra does that itself."""
    import hydra

    from irmanet.config.overrides import CONF, with_quoted_paths

    if not {"-h", "--help", "--hydra-help", "-c", "--cfg", "-i", "--info"} & {
        w.partition("=")[0] for w in argv
    }:
        unknown = next(word for word in argv if word.startswith("-") and word not in _OWN_FLAGS)
        raise IrmanetError(f"train has no flag {unknown}. Settings are given as key=value; see --help.")
    sys.argv[1:] = with_quoted_paths(argv, multirun=False)
    hydra.main(str(CONF), "config", version_base="1.3")(lambda config: None)()
    return 0
