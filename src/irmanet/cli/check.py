"""Read every label and image of a data set, and report its counts and problems."""

from argparse import ArgumentParser
from pathlib import Path


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("dataset", metavar="DATASET", type=Path, help="an IRMA folder or a table")
    arguments = parser.parse_args(argv)

    from irmanet.data.dataset import find_leaks, read_images
    from irmanet.data.image_store import identify
    from irmanet.data.sources import read_path
    from irmanet.data.splits import SplitSettings, make_splits
    from irmanet.reports.inventory import print_inventory
    from irmanet.runs.overrides import packaged

    listed = read_path(arguments.dataset)
    records, unreadable = read_images(listed, identify)
    problems = [*unreadable, *(leaks := find_leaks(records))]
    for problem in problems:
        print(problem)
    patients = {record.patient for record in listed} - {None}
    print(f"{len(patients)} patients." if patients else "No patient is named, so one could be on both sides.")
    leaking = {leak.record.id for leak in leaks}
    records = [record for record in records if record.id not in leaking]
    if records:
        print_inventory(records, make_splits(records, SplitSettings(**packaged("split")))[0])
    print(f"{len(listed)} images: {len(unreadable)} missing or unreadable, {len(leaks)} across the split.")
    return 1 if problems else 0
