"""Annotate image files, or all images below folders."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_decode, add_run


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="write a table instead of printing")
    add_decode(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.archive import Reading
    from irmanet.files import require_own_csv, require_suffix, write_csv
    from irmanet.irma import Terms
    from irmanet.reports.predictions import COLUMNS, prediction_row
    from irmanet.terminal import show

    if arguments.out:
        require_suffix(arguments.out, ".csv")
        require_own_csv(arguments.out, COLUMNS)
    annotator, terms = Annotator.load(arguments.run), Terms(arguments.code_table)
    annotator.choose_decoding(arguments.decode)
    reading = Reading(annotator, arguments.paths)
    rows = (prediction_row(annotator, result, terms) for result in reading.results())
    if arguments.out:
        write_csv(arguments.out, COLUMNS, rows)
        print(f"Wrote {arguments.out}")
    else:
        for image, label, confidence, flag, words, others, error in rows:
            if error is None:
                headline = f"{image}: {label} ({confidence:.3f}){f'  {flag.upper()}' if flag else ''}"
                show(headline, *filter(None, [words, f"runners-up: {others}"]))
    return reading.exit_code()
