"""Score a trained model on labelled data: its test images if it names any, and otherwise all."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_decode, add_run
from irmanet.errors import IrmanetError


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("dataset", metavar="DATASET", type=Path, help="an IRMA folder or a table")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument("--skip-unreadable", action="store_true", help="go on without them, and record them")
    add_decode(parser)
    add_code_table(parser)
    arguments = parser.parse_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.archive import own_index
    from irmanet.data.dataset import write_left_out
    from irmanet.data.sources import read_path
    from irmanet.files import write_json
    from irmanet.irma import Terms
    from irmanet.methods.evaluating import evaluate
    from irmanet.reports.findings import Findings
    from irmanet.retrieval import Index
    from irmanet.terminal import print_metrics

    out = arguments.out
    if out.exists() and any(out.iterdir()):
        raise IrmanetError(f"{out} is not empty. Name a new folder, so that nothing is overwritten.")
    annotator, terms = Annotator.load(arguments.run), Terms(arguments.code_table)
    annotator.choose_decoding(arguments.decode)
    trained_on = own_index(arguments.run)
    index = Index.load(trained_on, annotator.fingerprint()) if trained_on else None
    assessment, left_out = evaluate(annotator, read_path(arguments.dataset), index, arguments.skip_unreadable)
    Findings(assessment, annotator.scheme, terms).write(out)
    write_left_out(out, left_out)
    metrics = {f"test/{name}": value for name, value in assessment.metrics.items()}
    write_json(out / "metrics.json", metrics)
    print_metrics(metrics)
    if left_out:
        print(f"{len(left_out)} images were left out; {out / 'skipped.csv'} says why.")
    if index is None:
        print("This model came without its index, so images that it was trained on cannot be recognised.")
    print(f"Results: {out}")
    return 0
