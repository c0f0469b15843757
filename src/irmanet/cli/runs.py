"""List runs and ensembles with their status, main result, size, data, and the settings that differ."""

from argparse import ArgumentParser

from irmanet.cli.arguments import run_path


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "folder",
        metavar="DIR",
        type=run_path,
        nargs="?",
        help="default outputs, and the runs elsewhere that it tracks",
    )
    folder = parser.parse_args(argv).folder

    from irmanet.runs.listing import print_runs
    from irmanet.runs.mlflow.finding import runs_to_list

    print_runs(runs_to_list(folder))
    return 0
