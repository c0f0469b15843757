"""List runs and ensembles with their status, main result, size, data, and the settings that differ."""

import shlex
import textwrap
from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import run_path
from irmanet.errors import IrmanetError, first_few

_COLUMNS = 100


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "folder", metavar="DIR", type=run_path, nargs="?", default=Path("outputs"), help="default outputs"
    )
    folder = parser.parse_args(argv).folder

    from rich.filesize import decimal

    from irmanet.core.terminal import show
    from irmanet.runs.listing import list_runs

    if not (entries := list_runs(folder)):
        raise IrmanetError(f"{folder} holds no runs. Train one, or name the folder that they are in.")
    widest = max(len(entry.result) for entry in entries)
    # A folder has a line to itself, so that it is never cut and can be copied into the next command.
    for entry in entries:
        size = decimal(entry.size) if entry.size else ""
        settings = first_few([f"{key}={value}" for key, value in entry.settings.items()], " ", limit=8)
        words = "  ".join(filter(None, (entry.data, settings, entry.remark)))
        figures = f"{entry.status:9}  {entry.result:{widest}}  {size:>8}  "
        lines = textwrap.wrap(
            figures + words, _COLUMNS - 2, subsequent_indent=" " * len(figures), break_on_hyphens=False
        )
        show(shlex.quote(str(entry.folder)), *lines)
    return 0
