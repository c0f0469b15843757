"""Choose the images of an archive to label next, and say how accurate the labels so far would be."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_force, add_output_root, positive

MOST = 2000  # More would make a page that no browser opens.


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("path", metavar="PATH", type=Path, help="a folder of images")
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="TABLE",
        help="the last round's table, with the columns image and label",
    )
    parser.add_argument("--count", type=positive, metavar="N", required=True, help=f"at most {MOST}")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="NEW.csv",
        required=True,
        help="the table to fill in; NEW.html shows the images",
    )
    add_force(parser)
    add_output_root(parser)
    arguments = parser.parse_args(argv)
    if arguments.count > MOST or not 0 <= arguments.seed < 2**32:
        parser.error(f"--count is at most {MOST}, and --seed from 0 to {2**32 - 1}")

    from irmanet.archive.curation.archive import LARGE, Archive, open_cache
    from irmanet.archive.curation.listing import images_below, real_name
    from irmanet.archive.curation.pages import write_round
    from irmanet.archive.curation.suggest import suggest
    from irmanet.archive.curation.worklist import Worklist
    from irmanet.core.files import require_suffix
    from irmanet.core.outputs import output_file
    from irmanet.core.spelling import column_name
    from irmanet.core.terminal import log
    from irmanet.data.patients import names_patients
    from irmanet.errors import IrmanetError

    out, page = arguments.out, arguments.out.with_suffix(".html")
    require_suffix(out, ".csv")
    worklist = Worklist.read(arguments.labels, arguments.path) if arguments.labels else Worklist()
    listed = images_below(arguments.path, [file for file, _ in worklist.labels])
    with (
        output_file(out, "suggest", arguments.force, [arguments.labels]) as new_table,
        output_file(page, "suggest", arguments.force) as new_page,
        open_cache(arguments.output_root / "cache") as cache,
    ):
        archive = Archive(listed, cache, [LARGE])
        for item in archive.unreadable:
            log(f"{item.record.path}: {item.reason}.")
        if not (records := archive.records):
            raise IrmanetError(f"None of the files in {arguments.path} could be read.")
        labels = {real_name(file): label for file, label in worklist.labels}
        known = {at: labels[record.id] for at, record in enumerate(records) if record.id in labels}
        chosen = suggest(
            archive.overviews(LARGE, range(len(records))), known, arguments.count, arguments.seed
        )
        files = [records[at].path for at in chosen.positions]
        worklist.write(new_table, out.parent, files)
        write_round(new_page, out, chosen, files, first_line=len(worklist.rows) + 2)
    print(chosen.verdict)
    if empty := sum(label is None for label in labels.values()):
        print(f"{empty} earlier rows have no label yet. They stay, and are not suggested again.")
    patients = [name for name in worklist.headings if names_patients(column_name(name))]
    if files and patients:
        print(f"Fill in the column '{patients[0]}' too, or train with data.patient=none.")
    if len(files) < arguments.count:
        print("Every readable image is now in the table.")
    print(f"Wrote {out}, with {len(files)} new images to label. {page} shows them.")
    return 0
