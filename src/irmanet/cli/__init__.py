"""The ``irmanet`` command. Each subcommand is a module whose ``run`` imports what it needs when called."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from irmanet import errors
from irmanet.core.environment import mark_as_command

SUMMARIES = {
    "train": "train, test and save a model; with -m, a whole sweep",
    "resume": "continue a run or a sweep",
    "runs": "list runs with their status, result and size",
    "rm": "remove runs, and free their space",
    "ui": "compare runs in the MLflow UI",
    "report": "compare runs in tables, with intervals and tests",
    "ensemble": "combine runs into one model",
    "predict": "annotate files or folders",
    "explain": "draw heat maps of where a model looked",
    "evaluate": "score a trained model on other labelled data",
    "index": "build a searchable archive, or add to one",
    "search": "find similar radiographs",
    "export": "write a model as ONNX, or its backbone for timm",
    "check": "read a data set, and report its counts and problems",
    "audit": "find wrong labels, copies, outliers, and inverted or rotated images",
    "suggest": "choose the images to label next",
    "preview": "draw the six inputs and the Radon projections of an image",
    "score": "the official IRMA error of a file of predictions",
    "completion": "the script for Tab completion in bash, zsh or fish",
}


def command_module(name: str) -> ModuleType:
    return import_module(f"irmanet.cli.{name}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    mark_as_command()
    if "_ARGCOMPLETE" in os.environ:  # A shell asks what may come next.
        command_module("completion").answer()
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label may have letters that the terminal lacks.
    parser = argparse.ArgumentParser(
        prog="irmanet",
        usage="irmanet COMMAND [ARGUMENT ...]",
        description="Annotate radiographs with their IRMA code, and find similar ones.\n\ncommands:\n"
        + "\n".join(f"  {name:12}{summary}" for name, summary in SUMMARIES.items()),
        epilog="`irmanet COMMAND --help` says more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"irmanet {version('irmanet')}")
    parser.add_argument("command", choices=SUMMARIES, metavar="COMMAND", help=argparse.SUPPRESS)
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    command = command_module(parser.parse_args([name]).command)
    try:
        return command.run(argparse.ArgumentParser(f"irmanet {name}", description=command.__doc__), arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (message := errors.explain(error)) is None:
            raise
        print(f"irmanet: {message}", file=sys.stderr)
        return 1
