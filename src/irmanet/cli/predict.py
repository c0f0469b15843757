"""Annotate image files, or all images below folders."""

from argparse import ArgumentParser
from contextlib import nullcontext
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_decode, add_force, add_run


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="write a table instead of printing")
    add_force(parser)
    add_decode(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.archive import Reading
    from irmanet.files import require_suffix, write_csv
    from irmanet.irma import Terms
    from irmanet.outputs import output_file
    from irmanet.reports.predictions import COLUMNS, prediction_row
    from irmanet.terminal import show

    out, inputs = arguments.out, [*arguments.paths, arguments.code_table]
    if out:
        require_suffix(out, ".csv")
    with output_file(out, "predict", arguments.force, inputs) if out else nullcontext() as partial:
        annotator, terms = Annotator.load(arguments.run), Terms(arguments.code_table)
        annotator.choose_decoding(arguments.decode)
        reading = Reading(annotator, arguments.paths)
        reading.protect(out, arguments.force)
        rows = (prediction_row(result, annotator.scheme, terms) for result in reading.results())
        if partial:
            write_csv(partial, COLUMNS, rows)
        else:
            for image, label, confidence, flag, words, others, error in rows:
                if error is None:
                    headline = f"{image}: {label} ({confidence:.3f}){f'  {flag.upper()}' if flag else ''}"
                    show(headline, *filter(None, [words, f"runners-up: {others}"]))
    if out:
        print(f"Wrote {out}")
    return reading.exit_code()
