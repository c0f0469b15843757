"""Combine runs of one scheme, a run's folds, or runs of the four axes into a folder that works as a RUN."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_decode, add_force, add_trust, model_path
from irmanet.core.environment import paused_gc


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "runs", metavar="RUN", type=model_path, nargs="+", help="a run with folds stands for all of them"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a folder")
    add_force(parser)
    parser.add_argument(
        "--combine",
        choices=("mean", "vote"),
        default="mean",
        help="mean probability (default) or majority vote",
    )
    add_decode(parser)
    add_trust(parser)
    arguments = parser.parse_intermixed_args(argv)

    with paused_gc():
        from irmanet.runs.ensembling import build_ensemble

    build_ensemble(
        arguments.runs, arguments.out, arguments.force, arguments.combine, arguments.decode, arguments.trust
    )
    return 0
