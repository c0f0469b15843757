"""Train, test and save a model, or with -m sweep over many."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from irmanet.cli.arguments import run_path
from irmanet.core.signals import stop_request
from irmanet.errors import IrmanetError

_HYDRA_ANSWERS = {"-h", "--help", "--hydra-help", "-i", "--info"}
_OTHER_PRIMARY = {"-cn", "--config-name", "-cp", "--config-path"}


def run(parser: ArgumentParser, argv: list[str]) -> int:
    flags = {word.partition("=")[0] for word in argv if word.startswith("-")}
    if flags & _HYDRA_ANSWERS:
        return _ask_hydra(argv)
    if refused := flags & _OTHER_PRIMARY:
        raise IrmanetError(
            f"{min(refused)} would replace irmanet's own config, which every job needs. Put your settings "
            "in DIR/experiment/NAME.yaml, and add --config-dir DIR experiment=NAME."
        )
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("--like", type=run_path)
    parser.add_argument("--trust", action="append", default=[])
    parser.add_argument("-c", "--cfg", choices=("job", "hydra", "all"))
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        raise IrmanetError(f"train has no flag {unknown[0]}. Settings are given as key=value; see --help.")
    if arguments.cfg:
        return _show_config(arguments)
    if arguments.package or arguments.resolve:
        raise IrmanetError("--package and --resolve only shape what --cfg shows. Add --cfg job.")

    from irmanet.launch.api import start

    with stop_request.listening():
        launched = start(
            arguments.overrides, arguments.multirun, arguments.config_dir, arguments.like, arguments.trust
        )
    return 0 if launched.succeeded else 1


def _show_config(arguments: Namespace) -> int:
    """Print the first job's config. Hydra's own --cfg would refuse overrides that work here."""
    import yaml
    from omegaconf import OmegaConf

    from irmanet.launch.api import read_like
    from irmanet.launch.hydra.grid import Grid
    from irmanet.launch.hydra.state import as_current, hydra_loader

    like = read_like(arguments.like) if arguments.like else None
    with hydra_loader() as loader:
        grid = Grid.of(loader, arguments.overrides, arguments.multirun, arguments.config_dir, like)
        config = grid.compose(grid.cells()[0], 0).config
        config.hydra.help.template = config.hydra.hydra_help.template = ""  # Hydra leaves them out too.
        keys = [str(key) for key in config if arguments.cfg in ("all", "hydra" if key == "hydra" else "job")]
        shown = OmegaConf.select(config, arguments.package) if arguments.package else config
        if not OmegaConf.is_config(shown):
            raise IrmanetError(f"--package {arguments.package}: the config has no such group.")
        with as_current(config):
            values = yaml.safe_load(OmegaConf.to_yaml(shown, resolve=arguments.resolve))
    values = values if arguments.package else {key: values[key] for key in keys}
    print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")
    return 0


def _ask_hydra(argv: list[str]) -> int:
    """Let Hydra answer --help and --info, which only describe the config."""
    import hydra

    from irmanet.launch.hydra.overrides import with_quoted_paths
    from irmanet.launch.hydra.state import CONF

    sys.argv[1:] = with_quoted_paths(argv, multirun=False)
    hydra.main(str(CONF), "config", version_base="1.3")(lambda config: None)()
    return 0
