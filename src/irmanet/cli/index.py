"""Build a searchable archive of images, or add to one."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, add_run, parse_with_shards, shards_of
from irmanet.core.environment import paused_gc


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="INDEX", required=True, help="a folder")
    add_force(parser)
    arguments = parse_with_shards(parser, argv)

    with paused_gc():
        from irmanet.archive.indexing import index
        from irmanet.archive.reading import Request

    request = Request(arguments.run, arguments.paths, arguments.trust, arguments.force)
    return index(request, arguments.out, shards_of(arguments))
