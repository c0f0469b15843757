"""Remove runs, sweeps or ensembles, with what MLflow keeps of them. Files of your own stay."""

import sys
from argparse import ArgumentParser

from irmanet.cli.arguments import run_path
from irmanet.errors import IrmanetError, first_few


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("runs", metavar="RUN", type=run_path, nargs="+", help="a run, a sweep or an ensemble")
    parser.add_argument("--yes", action="store_true", help="do not ask")
    arguments = parser.parse_intermixed_args(argv)
    if not (arguments.yes or (sys.stdin and sys.stdin.isatty())):
        raise IrmanetError("Nothing was removed, since there is no terminal to ask at. Add --yes.")

    from rich.filesize import decimal

    from irmanet.core.terminal import log, show
    from irmanet.runs.mlflow.removal import removal_of

    with removal_of(arguments.runs) as removal:
        for item in removal.items:
            log(f"{item.folder}{f' ({item.remark})' if item.remark else ''}")
        freed = decimal(removal.freed)
        if not arguments.yes:
            print(f"Remove for good, which frees {freed}? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                log("Nothing was removed.")
                return 1
        removal.carry_out()
    for item in removal.items:
        if kept := item.kept():
            log(f"Kept in {item.folder}, as changed or not written by irmanet: {first_few(kept, limit=50)}.")
        for folder in (folder for folder in item.artifacts if folder.exists()):
            log(f"{folder} stays, since it holds other artifacts.")
        if left := sorted(path.name for path in item.folder.glob("*")):
            log(f"{item.folder} stays, since it holds other files: {first_few(left)}.")
    show(f"Freed {freed}.")
    return 0
