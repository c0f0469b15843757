"""Annotate image files, or all images below folders."""

from argparse import ArgumentParser
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from irmanet.cli.arguments import add_code_table, add_decode, add_force, add_run
from irmanet.cli.sharding import parse_with_shards, shards_of


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="write a table instead of printing")
    parser.add_argument("--probabilities", action="store_true", help="add a column p_CLASS for each class")
    parser.add_argument(
        "--embeddings", type=Path, metavar="FILE.npz", help="also write the images' names and embeddings"
    )
    add_force(parser)
    add_decode(parser)
    add_code_table(parser)
    arguments = parse_with_shards(parser, argv)
    if arguments.shards and not (arguments.out or arguments.embeddings):
        parser.error("--shards needs --out, beside which the shards keep their work")

    from irmanet.archive.prediction_cache import Needs, PredictionCache
    from irmanet.archive.predictions import report_predictions, saving_embeddings
    from irmanet.archive.reading import Reading, predicted_images
    from irmanet.core.files import require_suffix
    from irmanet.core.journal import discarded_when_done, journal_folder
    from irmanet.core.outputs import output_file
    from irmanet.irma import Terms
    from irmanet.models.annotator import Annotator

    shards, inputs = shards_of(arguments), [*arguments.paths, arguments.code_table]
    named = {".csv": arguments.out, ".npz": arguments.embeddings}
    outs = {suffix: out for suffix, out in named.items() if out}
    for suffix, out in outs.items():
        require_suffix(out, suffix)
    journal = next(map(journal_folder, outs.values()), None)
    with discarded_when_done(journal), ExitStack() as stack:
        partials = {
            suffix: stack.enter_context(output_file(out, "predict", arguments.force, inputs))
            for suffix, out in outs.items()
        }
        annotator = Annotator.load(arguments.run, "cpu" if shards else None, arguments.trust)
        annotator.choose_decoding(arguments.decode)
        terms, reading = Terms(arguments.code_table), Reading(annotator, arguments.paths)
        for out in outs.values():
            reading.protect(out, arguments.force)
        kept = journal and PredictionCache(annotator, Needs(embeddings=bool(arguments.embeddings)), journal)
        if kept and not arguments.force:
            reading.expect(chain(kept.done_before(), *map(predicted_images, outs.values())))
        results = reading.kept_results(kept, shards) if kept else reading.results()
        if arguments.embeddings:
            results = saving_embeddings(results, partials[".npz"])
        classes = annotator.classes if arguments.probabilities else []
        report_predictions(results, annotator.scheme, terms, classes, partials.get(".csv"))
    for out in outs.values():
        print(f"Wrote {out}")
    return reading.exit_code()
