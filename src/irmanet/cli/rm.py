"""Remove runs, sweeps or ensembles, with what MLflow keeps of them. Files of your own stay."""

from argparse import ArgumentParser

from irmanet.cli.arguments import run_path


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("runs", metavar="RUN", type=run_path, nargs="+", help="a run, a sweep or an ensemble")
    parser.add_argument("--yes", action="store_true", help="do not ask")
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.runs.removal import remove

    return 0 if remove(arguments.runs, ask=not arguments.yes) else 1
