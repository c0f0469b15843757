"""Score a trained model on labelled data: its test images if it names any, and otherwise all."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_dataset, add_decode, add_force, add_run


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    add_dataset(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a folder for the results")
    add_force(parser)
    parser.add_argument("--skip-unreadable", action="store_true", help="go on without them, and record them")
    add_decode(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.archive import own_index
    from irmanet.config.data_overrides import data_at
    from irmanet.data.dataset import write_left_out
    from irmanet.data.seen import SeenImages
    from irmanet.files import write_json
    from irmanet.irma import Terms
    from irmanet.launch.format1.seen import seen_images
    from irmanet.outputs import output_folder
    from irmanet.reports.findings import Findings
    from irmanet.retrieval import Index
    from irmanet.runs.folder import RunFolder
    from irmanet.scoring.external import evaluate
    from irmanet.terminal import print_metrics

    out = arguments.out
    inputs = [arguments.run, arguments.dataset, arguments.code_table]
    with output_folder(out, "evaluate", arguments.force, inputs) as folder:
        annotator, terms = Annotator.load(arguments.run, trust=arguments.trust), Terms(arguments.code_table)
        annotator.choose_decoding(arguments.decode)
        source, scheme = data_at(arguments.dataset, arguments.overrides, annotator.scheme)
        if scheme not in (None, annotator.scheme):
            parser.error("the model has another scheme")
        index = seen = None
        if home := own_index(arguments.run):
            index = Index.load(home, annotator.fingerprint())
            seen = SeenImages.load(home) or seen_images(RunFolder(home.parent), index)
        scores, left_out = evaluate(
            annotator, source, index, seen, arguments.skip_unreadable or source.skip_unreadable
        )
        Findings(scores, annotator.scheme, terms).write(folder)
        write_left_out(folder, left_out)
        metrics = {f"test/{name}": value for name, value in scores.metrics.items()}
        write_json(folder / "metrics.json", metrics)
    print_metrics(metrics)
    if left_out:
        print(f"{len(left_out)} images were left out; {out / 'skipped.csv'} says why.")
    if index is None:
        print("This model came without its index, so images that it was trained on cannot be recognised.")
    print(f"Results: {out}")
    return 0
