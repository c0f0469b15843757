"""Find similar radiographs, by default among the run's training images."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_force, add_run, positive
from irmanet.core.environment import paused_gc


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="IMAGE", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--index", type=Path, help="one that `irmanet index` built with this model")
    parser.add_argument(
        "--top", type=positive, default=5, metavar="K", help="matches for each image; default 5"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=".csv, or .html for a page of thumbnails")
    parser.add_argument(
        "--exact", action="store_true", help="compare with every image, even in a large index"
    )
    add_force(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    with paused_gc():
        from irmanet.archive.reading import Request
        from irmanet.archive.searching import search

    request = Request(arguments.run, arguments.paths, arguments.trust, arguments.force, arguments.code_table)
    return search(request, arguments.index, arguments.top, arguments.exact, arguments.out)
