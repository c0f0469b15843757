"""Find likely wrong labels, copies, inverted and rotated images, outliers and unreadable files."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_dataset, add_force, add_output_root
from irmanet.core.environment import paused_gc


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_dataset(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a folder for the results")
    parser.add_argument(
        "--no-labels", action="store_true", help="check no labels, as when folders are patients"
    )
    add_force(parser)
    add_output_root(parser)
    arguments = parser.parse_intermixed_args(argv)

    with paused_gc():
        from irmanet.archive.curation.audit import audit_dataset
        from irmanet.launch.best_recipe import best_recipe
        from irmanet.launch.hydra.data_overrides import data_at

    audit_dataset(
        arguments.dataset,
        *data_at(arguments.dataset, arguments.overrides),
        best_recipe(arguments.output_root),
        with_labels=not arguments.no_labels,
        out=arguments.out,
        force=arguments.force,
    )
    return 0
