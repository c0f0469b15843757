"""The ``irmanet`` command. Each module here is one subcommand, and imports what it needs when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from irmanet.errors import explain

_COMMANDS = {
    "train": "train, test and save a model; with -m, a whole sweep",
    "resume": "continue a run or a sweep",
    "ui": "compare runs in the MLflow UI",
    "score": "the official IRMA error of a file of predictions",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="irmanet",
        usage="irmanet COMMAND [ARGUMENT ...]",
        description="Annotate radiographs with their IRMA code, and find similar ones.\n\ncommands:\n"
        + "\n".join(f"  {name:10}{summary}" for name, summary in _COMMANDS.items()),
        epilog="`irmanet COMMAND --help` says more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"irmanet {version('irmanet')}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    command = import_module(f"irmanet.cli.{parser.parse_args([name]).command}")
    try:
        return command.run(argparse.ArgumentParser(f"irmanet {name}", description=command.__doc__), arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        print(f"irmanet: {message}", file=sys.stderr)
        return 1
