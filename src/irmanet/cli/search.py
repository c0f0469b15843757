"""Find similar radiographs, by default among the run's training images."""

from argparse import ArgumentParser
from contextlib import nullcontext
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_force, add_run, positive
from irmanet.errors import IrmanetError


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

    from irmanet.archive.reading import Reading
    from irmanet.archive.searching import report_matches, run_index, search
    from irmanet.core.files import require_suffix
    from irmanet.core.outputs import output_file
    from irmanet.irma import Terms
    from irmanet.models.annotator import Annotator
    from irmanet.models.retrieval import Index

    out, inputs = arguments.out, [*arguments.paths, arguments.code_table]
    if out:
        require_suffix(out, ".csv", ".html")
    with output_file(out, "search", arguments.force, inputs) if out else nullcontext() as partial:
        annotator, terms = Annotator.load(arguments.run, trust=arguments.trust), Terms(arguments.code_table)
        folder = arguments.index or run_index(arguments.run)
        if folder is None:
            raise IrmanetError(
                "This model came without its run's index. Build one, and name it with --index."
            )
        index = Index.load(folder, annotator.fingerprint())
        reading = Reading(annotator, arguments.paths)
        reading.protect(out, arguments.force)
        results = search(index, reading.readable(), arguments.top, arguments.exact)
        report_matches(results, annotator.scheme, terms, partial)
    if out:
        print(f"Wrote {out}")
    return reading.exit_code()
