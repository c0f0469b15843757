"""Combine runs of one scheme, a run's folds, or runs of the four axes into a folder that works as a RUN."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_decode


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "runs", metavar="RUN", type=Path, nargs="+", help="a run with folds stands for all of them"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "--combine",
        choices=("mean", "vote"),
        default="mean",
        help="mean probability (default) or majority vote",
    )
    add_decode(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.runs.ensembling import build_ensemble
    from irmanet.terminal import print_metrics

    if metrics := build_ensemble(arguments.runs, arguments.out, arguments.combine, arguments.decode):
        print_metrics({name: value for name, value in metrics.items() if name.startswith("test/")})
    print(f"Results: {arguments.out}")
    return 0
