"""Read every label and image of a data set, and report its counts and problems."""

from argparse import ArgumentParser

from irmanet.cli.arguments import add_dataset


def run(parser: ArgumentParser, argv: list[str]) -> int:
    add_dataset(parser)
    arguments = parser.parse_args(argv)

    from irmanet.core.terminal import show
    from irmanet.data.dataset import (
        DataSet,
        print_inventory,
        print_label_counts,
        print_number_summary,
        read_dataset,
    )
    from irmanet.data.image_store import identify
    from irmanet.data.label_checks import log_how_labels_were_read
    from irmanet.data.patient_clues import NO_PATIENTS, ask_about_patients
    from irmanet.data.splits import SplitSettings
    from irmanet.irma import Scheme
    from irmanet.launch.hydra.data_overrides import data_at
    from irmanet.launch.hydra.overrides import packaged

    source, scheme = data_at(arguments.dataset, arguments.overrides)
    listed = source.listed()
    columns = list(dict.fromkeys(column for record in listed for column in record.labels))
    each_column = [Scheme(name="column", column=column) for column in columns]
    if scheme:
        DataSet(listed).require_learnable_labels(scheme)
    for possible in [] if scheme else each_column:
        log_how_labels_were_read(listed, possible)
    readable = read_dataset(source, listed, identify)
    dataset = readable.without_leaks()
    for problem in dataset.left_out:
        show(str(problem))
    for column in dict.fromkeys(column for record in listed for column in record.ambiguities if not scheme):
        show(f"The column '{column}' cannot be the label as it stands:", *dataset.ambiguities(column)[:3])
    patients = {*{record.id: record.patient for record in (*listed, *readable.records)}.values()} - {None}
    print(f"{len(patients)} patients." if patients else NO_PATIENTS)
    likely = scheme or (each_column[0] if len(columns) == 1 else None)
    if dataset.records:
        split = dataset.splits(SplitSettings(**packaged("split")), likely)[0]
        if scheme and scheme.is_regression:
            print_number_summary(dataset.labels(scheme), scheme, split)
        elif scheme:
            print_label_counts(dataset.label_sets(scheme), scheme, split)
        else:
            print_inventory(dataset.records, split)
    unreadable, leaks = len(readable.left_out), len(dataset.left_out) - len(readable.left_out)
    print(f"{len(listed)} images: {unreadable} missing or unreadable, {leaks} across the split.")
    if source.finds_patients:
        ask_about_patients(dataset.records, likely)
    return 1 if dataset.left_out else 0
