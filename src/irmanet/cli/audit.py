"""Find likely wrong labels, copies, negatives, turned images, outliers and unreadable files."""

from argparse import ArgumentParser
from pathlib import Path

from irmanet.cli.arguments import add_dataset, add_force, add_output_root


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_dataset(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a folder for the results")
    parser.add_argument("--no-labels", action="store_true", help="judge none, as where folders are patients")
    add_force(parser)
    add_output_root(parser)
    arguments = parser.parse_intermixed_args(argv)

    from irmanet.archive.curation.archive import LARGE, SMALL, Archive, open_cache
    from irmanet.archive.curation.audit import audit
    from irmanet.archive.curation.listing import labelled_images
    from irmanet.archive.curation.pages import print_audit, write_audit
    from irmanet.core.outputs import output_folder
    from irmanet.core.terminal import log
    from irmanet.data.patients import lack_patients, with_dicom_patients
    from irmanet.launch.hydra.data_overrides import data_at

    source, scheme = data_at(arguments.dataset, arguments.overrides)
    listed, scheme = labelled_images(source, scheme, not arguments.no_labels)
    if scheme:
        log(f"The labels are those in {', '.join(map(repr, scheme.table_columns))}.")
    with (
        output_folder(arguments.out, "audit", arguments.force, [arguments.dataset]) as folder,
        open_cache(arguments.output_root / "cache") as cache,
    ):
        archive = Archive(listed, cache, [LARGE, SMALL])
        records = archive.records
        if source.finds_patients and lack_patients(listed):
            records = with_dicom_patients(records, unless_all_alike=True)
        result = audit(archive, records, scheme)
        write_audit(folder, result, scheme, archive.thumbnail)
    print_audit(result)
    print(f"Results: {arguments.out / 'audit.html'} and {arguments.out / 'findings.csv'}")
    return 0
