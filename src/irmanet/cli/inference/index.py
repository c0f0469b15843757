"""Build a searchable archive of images, or add to one."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, add_run
from irmanet.errors import IrmanetError


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="INDEX", required=True, help="a folder")
    add_force(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.archive import Reading, build_index, keeps_own_index
    from irmanet.outputs import output_file
    from irmanet.retrieval.index import INDEX_FILE, Index
    from irmanet.retrieval.presence import pruned

    out = arguments.out.resolve()
    if keeps_own_index(out.parent) and out.name == "index":
        raise IrmanetError(f"{out} is a run's own index, which stays as it is. Name another folder.")
    if out.is_file():
        raise IrmanetError(f"{arguments.out} is a file. Name a folder.")
    annotator = Annotator.load(arguments.run, trust=arguments.trust)
    reading = Reading(annotator, arguments.paths)
    # An index needs no record to be recognised: it names its model, and is added to rather than replaced.
    with output_file(out / INDEX_FILE, "index", force=True) as partial:
        try:
            before = Index.load(out, annotator.fingerprint()) if Index.exists(out) else None
        except IrmanetError as error:
            if not arguments.force:
                raise IrmanetError(f"{error} With --force, a new index replaces it.") from error
            before = None
        added = build_index(annotator, reading.readable())
        index, dropped, away = pruned(before, added, arguments.paths) if before else (added, 0, 0)
        index.write(partial)
    print(f"Indexed {len(added.entries)} images; {arguments.out} holds {len(index.entries)}.")
    if dropped:
        print(f"Dropped {dropped} whose files were deleted, moved or changed.")
    if away:
        print(f"Kept {away} whose files cannot be reached, in case their disk is not mounted.")
    return reading.exit_code()
