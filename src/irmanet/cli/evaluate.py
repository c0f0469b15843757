"""Score a trained model on labelled data: its test images if it names any, and otherwise all."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_dataset, add_decode, add_force, add_run
from irmanet.core.environment import paused_gc


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    add_dataset(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a folder for the results")
    add_force(parser)
    parser.add_argument(
        "--map",
        action="append",
        default=[],
        metavar="LABEL=CLASS",
        help="the model's class for a label of the data; LABEL= leaves it out; may be given several times",
    )
    parser.add_argument(
        "--map-table", type=Path, metavar="FILE", help="the same, in the columns label and class"
    )
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also give the metrics for each value of a column, such as sex; may be given several times",
    )
    parser.add_argument(
        "--other-site", action="store_true", help="its patients are new, even if their ids are not"
    )
    parser.add_argument("--skip-unreadable", action="store_true", help="go on without them, and record them")
    add_decode(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    with paused_gc():
        from irmanet.launch.hydra.data_overrides import data_at
        from irmanet.runs.evaluation import ExternalData, evaluate

    data = ExternalData(
        arguments.dataset,
        partial(data_at, arguments.dataset, arguments.overrides),
        arguments.map,
        arguments.map_table,
        arguments.by,
        arguments.skip_unreadable,
        arguments.other_site,
    )
    evaluate(
        arguments.run,
        data,
        arguments.out,
        arguments.force,
        arguments.decode,
        arguments.code_table,
        arguments.trust,
    )
    return 0
