"""Build a searchable archive of images, or add to one."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, add_run
from irmanet.cli.sharding import parse_with_shards, shards_of
from irmanet.errors import IrmanetError


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="INDEX", required=True, help="a folder")
    add_force(parser)
    arguments = parse_with_shards(parser, argv)

    from irmanet.archive.indexing import write_grown_index
    from irmanet.archive.prediction_cache import Needs, PredictionCache
    from irmanet.archive.reading import Reading
    from irmanet.archive.searching import keeps_run_index
    from irmanet.core.journal import discarded_when_done, journal_folder
    from irmanet.core.outputs import output_file
    from irmanet.models.annotator import Annotator
    from irmanet.models.retrieval import Index
    from irmanet.models.retrieval.storage import INDEX_FILE

    shards, out = shards_of(arguments), arguments.out.resolve()
    if keeps_run_index(out.parent) and out.name == "index":
        raise IrmanetError(f"{out} is a run's own index, which stays as it is. Name another folder.")
    if out.is_file():
        raise IrmanetError(f"{arguments.out} is a file. Name a folder.")
    annotator = Annotator.load(arguments.run, "cpu" if shards else None, arguments.trust)
    reading, journal = Reading(annotator, arguments.paths), journal_folder(out / INDEX_FILE)
    # An index needs no record to be recognised: it names its model, and is added to rather than replaced.
    with discarded_when_done(journal), output_file(out / INDEX_FILE, "index", force=True) as partial:
        try:
            before = Index.load(out, annotator.fingerprint()) if Index.exists(out) else None
        except IrmanetError as error:
            if not arguments.force:
                raise IrmanetError(f"{error} With --force, a new index replaces it.") from error
            before = None
        kept = PredictionCache(annotator, Needs(embeddings=True, digests=True), journal)
        reading.writes(arguments.out / INDEX_FILE)
        if not arguments.force:
            reading.expect(kept.done_before())
        growth = write_grown_index(partial, before, reading, kept, shards, arguments.force)
    print(f"Indexed {growth.named} images; {arguments.out} holds {growth.total}.")
    if growth.unchanged:
        print(f"{growth.unchanged} of them were in it already and unchanged, and were not read again.")
    if growth.dropped:
        print(f"Dropped {growth.dropped} whose files were deleted, moved or changed.")
    if growth.away:
        print(f"Kept {growth.away} whose files cannot be reached, in case their disk is not mounted.")
        print("If you deleted them, remove their empty folder too, and index the folder above it.")
    return reading.exit_code()
