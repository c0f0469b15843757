"""List runs and ensembles with their status, main result, size, data, and the settings that differ."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import run_path


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "folder", metavar="DIR", type=run_path, nargs="?", default=Path("outputs"), help="default outputs"
    )
    folder = parser.parse_args(argv).folder

    from irmanet.runs.listing import print_runs

    print_runs(folder)
    return 0
