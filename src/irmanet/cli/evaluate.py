"""Score a trained model on labelled data: its test images if it names any, and otherwise all."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_dataset, add_decode, add_force, add_run


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    add_dataset(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a folder for the results")
    add_force(parser)
    parser.add_argument(
        "--map",
        action="append",
        default=[],
        metavar="LABEL=CLASS",
        help="the model's class for a label of the data; LABEL= leaves it out; may be given several times",
    )
    parser.add_argument(
        "--map-table", type=Path, metavar="FILE", help="the same, in the columns label and class"
    )
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also give the figures for each value of a column, such as sex; may be given several times",
    )
    parser.add_argument(
        "--other-site", action="store_true", help="its patients are new, even if their ids are not"
    )
    parser.add_argument("--skip-unreadable", action="store_true", help="go on without them, and record them")
    add_decode(parser)
    add_code_table(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.archive.searching import run_index
    from irmanet.core.files import write_json
    from irmanet.core.outputs import output_folder
    from irmanet.core.spelling import column_name
    from irmanet.data.dataset import write_left_out
    from irmanet.data.seen import SeenImages
    from irmanet.evaluation.estimates import EstimateTables
    from irmanet.evaluation.label_map import read_rules
    from irmanet.evaluation.reporting import EvaluationReport
    from irmanet.irma import Terms
    from irmanet.launch.hydra.data_overrides import data_at
    from irmanet.models.annotator import Annotator
    from irmanet.models.annotator.storage import model_folder
    from irmanet.models.retrieval import Index
    from irmanet.runs.evaluations import Evaluation
    from irmanet.runs.external import ExternalData, evaluate
    from irmanet.runs.folder import RunFolder
    from irmanet.runs.format1 import seen_images

    out, rules = arguments.out, read_rules(arguments.map, arguments.map_table)
    by = list(dict.fromkeys(map(column_name, arguments.by)))
    inputs = [arguments.run, arguments.dataset, arguments.code_table, arguments.map_table]
    with output_folder(out, "evaluate", arguments.force, inputs) as folder:
        annotator, terms = Annotator.load(arguments.run, trust=arguments.trust), Terms(arguments.code_table)
        annotator.choose_decoding(arguments.decode)
        source, scheme = data_at(arguments.dataset, arguments.overrides, annotator.scheme)
        data = ExternalData(source, scheme, rules, by, arguments.skip_unreadable, arguments.other_site)
        index = seen = None
        if home := run_index(arguments.run):
            index = Index.load(home, annotator.fingerprint())
            seen = SeenImages.load(home) or seen_images(RunFolder(home.parent), index)
        scores, left_out = evaluate(annotator, data, index, seen)
        EvaluationReport(scores, annotator.scheme, terms).write(folder)
        tables = EstimateTables.of(scores, annotator.scheme, by)
        tables.write(folder)
        write_left_out(folder, left_out)
        Evaluation.of(model_folder(arguments.run), annotator, arguments.dataset, scores).save(folder)
        metrics = {f"test/{name}": value for name, value in scores.metrics.items()}
        write_json(folder / "metrics.json", metrics)
    tables.print(metrics)
    if left_out:
        print(f"{len(left_out)} images were left out; {out / 'skipped.csv'} says why.")
    if index is None:
        print("This model came without its index, so images that it was trained on cannot be recognised.")
    print(f"Results: {out}")
    return 0
