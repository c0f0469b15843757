"""Draw heat maps of the places in radiographs that speak for a class."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_force, add_run
from irmanet.core.environment import paused_gc


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="IMAGE", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--out", type=Path, metavar="FILE.html", required=True, help="the page to write")
    parser.add_argument(
        "--class",
        dest="label",
        metavar="CLASS",
        help="the class to explain, by its name, code or terms; by default the predicted one",
    )
    add_force(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    with paused_gc():
        from irmanet.archive.explaining import explain
        from irmanet.archive.reading import Request

    request = Request(arguments.run, arguments.paths, arguments.trust, arguments.force, arguments.code_table)
    return explain(request, arguments.out, arguments.label)
