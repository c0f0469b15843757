"""Choose the images of an archive to label next, and say how accurate the labels so far would be."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, add_output_root, positive
from irmanet.core.environment import paused_gc

MOST = 2000  # More would make a page that no browser opens.


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("path", metavar="PATH", type=Path, help="a folder of images")
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="TABLE",
        help="the last round's table, with the columns image and label",
    )
    parser.add_argument("--count", type=positive, metavar="N", required=True, help=f"at most {MOST}")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="NEW.csv",
        required=True,
        help="the table to fill in; NEW.html shows the images",
    )
    add_force(parser)
    add_output_root(parser)
    arguments = parser.parse_args(argv)
    if arguments.count > MOST or not 0 <= arguments.seed < 2**32:
        parser.error(f"--count is at most {MOST}, and --seed from 0 to {2**32 - 1}")

    with paused_gc():
        from irmanet.archive.curation.suggest import suggest_images
        from irmanet.launch.best_recipe import best_recipe

    suggest_images(
        arguments.path,
        arguments.labels,
        best_recipe(arguments.output_root),
        count=arguments.count,
        seed=arguments.seed,
        out=arguments.out,
        force=arguments.force,
    )
    return 0
