"""Find similar radiographs, by default among the run's training images."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_run, positive
from irmanet.errors import IrmanetError


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="IMAGE", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--index", type=Path, help="one that `irmanet index` built with this model")
    parser.add_argument(
        "--top", type=positive, default=5, metavar="K", help="matches for each image; default 5"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=".csv, or .html for a page of thumbnails")
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.archive import Reading, own_index, search
    from irmanet.files import require_own_csv, require_suffix
    from irmanet.irma import Terms
    from irmanet.reports.matches import COLUMNS, report_matches
    from irmanet.retrieval import Index

    if arguments.out and require_suffix(arguments.out, ".csv", ".html") == ".csv":
        require_own_csv(arguments.out, COLUMNS)
    annotator, terms = Annotator.load(arguments.run), Terms(arguments.code_table)
    folder = arguments.index or own_index(arguments.run)
    if folder is None:
        raise IrmanetError("This model came without its run's index. Build one, and name it with --index.")
    index = Index.load(folder, annotator.fingerprint())
    reading = Reading(annotator, arguments.paths)
    report_matches(
        search(annotator, index, reading.analyses(), arguments.top), annotator.scheme, terms, arguments.out
    )
    return reading.exit_code()
