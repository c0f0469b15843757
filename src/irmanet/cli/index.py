"""Build a searchable archive of images, or add to one."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_run
from irmanet.errors import IrmanetError


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, metavar="INDEX", required=True, help="a folder")
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.annotator import Annotator
    from irmanet.annotator.archive import Reading, build_index, keeps_own_index
    from irmanet.retrieval import Index
    from irmanet.runs.folder import holding

    out = arguments.out.resolve()
    if keeps_own_index(out.parent) and out.name == "index":
        raise IrmanetError(f"{out} is a run's own index, which stays as it is. Name another folder.")
    annotator = Annotator.load(arguments.run)
    reading = Reading(annotator, arguments.paths)
    out.mkdir(parents=True, exist_ok=True)
    with holding(out):
        before = Index.load(out, annotator.fingerprint()) if Index.exists(out) else None
        added = build_index(annotator, reading.analyses())
        index = before.extended(added) if before else added
        index.save(out)
    print(f"Indexed {len(added.entries)} images; {arguments.out} holds {len(index.entries)}.")
    return reading.exit_code()
