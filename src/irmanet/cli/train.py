"""Train, test and save a model, or with -m sweep over many."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import run_path
from irmanet.core.nodes import nodes
from irmanet.core.signals import stop_request
from irmanet.errors import IrmanetError

_HYDRA_ANSWERS = {"-h", "--help", "--hydra-help", "-i", "--info"}
_OTHER_PRIMARY = {"-cn", "--config-name", "-cp", "--config-path"}


def run(parser: ArgumentParser, argv: list[str]) -> int:
    flags = {word.partition("=")[0] for word in argv if word.startswith("-")}
    if flags & _HYDRA_ANSWERS:
        from irmanet.launch.hydra.composing import let_hydra_answer

        let_hydra_answer(argv)
        return 0
    if refused := flags & _OTHER_PRIMARY:
        raise IrmanetError(
            f"{min(refused)} would replace irmanet's primary config, which every job needs. Put your "
            "settings in DIR/experiment/NAME.yaml, and add --config-dir DIR experiment=NAME."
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
    if (arguments.package or arguments.resolve) and not arguments.cfg:
        raise IrmanetError("--package and --resolve only shape what --cfg shows. Add --cfg job.")

    from irmanet.launch.api import launch, read_like
    from irmanet.launch.hydra.composing import config_as_yaml

    command = arguments.overrides, arguments.multirun, arguments.config_dir
    if arguments.cfg:
        like = read_like(arguments.like) if arguments.like else None
        text = config_as_yaml(
            *command, like, part=arguments.cfg, package=arguments.package, resolve=arguments.resolve
        )
        print(text, end="")
        return 0
    with stop_request.listening():
        return 0 if nodes.lead(lambda: launch(*command, arguments.like, arguments.trust).succeeded) else 1
