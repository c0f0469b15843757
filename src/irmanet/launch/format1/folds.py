"""The data of a run of format 1, which stored neither its folds nor a hash of its files' bytes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from irmanet.config.run_config import RunConfig
from irmanet.data.dataset import DataSet
from irmanet.data.records import Record
from irmanet.data.splits import Split, SplitSettings
from irmanet.files import read_csv
from irmanet.fingerprints import digest, fingerprint
from irmanet.readers.images import is_read_as_in_format1
from irmanet.readers.tables import folded, image_path, read_table
from irmanet.runs.folder import RunFolder
from irmanet.runs.run_data import RunData, refuse_differences, split_of

Group = list[int]
_PATIENT_COLUMN = re.compile(r"(patient|subject)_?(id|no\.?|nr\.?|number)?")


def recall_format1(
    folder: RunFolder, stored: Mapping[str, str], dataset: DataSet, config: RunConfig
) -> RunData:
    """A run's data with the folds that it had, unless an image or its labels have changed."""
    patients = _patients(config, dataset.records)
    records = dataset.records
    unchanged = [  # One hash covered the pixels and the labels.
        stored[r.id]
        == fingerprint(_content(dataset, at), config.scheme.label(r.labels), r.code, r.side, patient)[:12]
        for at, (r, patient) in enumerate(zip(records, patients, strict=True))
    ]
    labels = [(config.scheme.label(record.labels), record.code) for record in records]
    other_labels = list(product({*labels, (None, None)}, {record.side for record in records}))
    changed, read_differently, links = [], [], []
    for at, (record, patient) in enumerate(zip(records, patients, strict=True)):
        content, before = _content(dataset, at), stored[record.id]
        if unchanged[at]:
            links.append((patient, record.content, record.content and before))
        elif (
            dataset.features is not None
            or is_read_as_in_format1(record.path)
            or any(before == fingerprint(content, *own, side, patient)[:12] for own, side in other_labels)
        ):
            changed.append(record.id)
        else:
            read_differently.append(record.id)
            links.append((patient, None, before))
    refuse_differences(folder, changed=changed)
    if config.split.folds == 1 and (written := folder.path / "split.csv").exists():
        splits = [split_of([row["split"] for row in read_csv(written)])]
    else:
        splits = _splits(records, _groups(links), config.split)
    return RunData(dataset, config.scheme, splits, read_differently)


def _content(dataset: DataSet, at: int) -> str | None:
    return dataset.records[at].content if dataset.features is None else digest(dataset.features[at].tobytes())


def _patients(config: RunConfig, records: Sequence[Record]) -> list[str | None]:
    """Each record's patient as format 1 saw it, by the name of that patient's first image."""
    source = config.data
    if source.name != "table":
        return [None] * len(records)
    named: dict[str, str] = {}
    for row in read_table(source.file, "image", encoding=source.encoding, check_quotes=False).rows:
        for column in filter(_PATIENT_COLUMN.fullmatch, row.cells):
            named[image_path(row["image"])] = folded(row[column]).lstrip("0")
    first: dict[str, str] = {}
    return [first.setdefault(named[r.id], r.id) if r.id in named else None for r in records]


def _groups(links: Sequence[Sequence[str | None]]) -> list[Group]:
    groups = DisjointSet(range(len(links)))
    first: dict[tuple[int, str], int] = {}
    for position, own in enumerate(links):
        for kind, value in enumerate(own):
            if value is not None:
                groups.merge(position, first.setdefault((kind, value), position))
    return [sorted(group) for group in groups.subsets()]


def _splits(records: Sequence[Record], groups: list[Group], settings: SplitSettings) -> list[Split]:
    """Format 1's splitter. It must never change, and so shares no code with today's."""
    codes = {group[0]: [records[at].code or "" for at in group] for group in groups}
    groups.sort(key=lambda g: (min(codes[g[0]]), fingerprint(settings.seed, min(records[at].id for at in g))))

    def named(side: str) -> list[Group]:
        return [group for group in groups if records[group[0]].side == side]

    def without(some: list[Group], others: list[Group]) -> list[Group]:
        taken = {group[0] for group in others}
        return [group for group in some if group[0] not in taken]

    test = named("test") or list(_sample(without(groups, named("val")), codes, settings.test))
    rest = without(groups, test)
    if settings.folds == 1:
        held_out = [named("val") or list(_sample(rest, codes, settings.validation))]
    else:
        holders = defaultdict(list)
        for group in rest:
            for code in set(codes[group[0]]) - {""}:
                holders[code].append(group)
        dealt = without(rest, [own[0] for own in holders.values() if len(own) == 1])
        held_out = [dealt[fold :: settings.folds] for fold in range(settings.folds)]
    return [
        Split(*(np.array(sorted(at for g in side for at in g), np.int64) for side in sides))
        for sides in ((without(rest, val), val, test) for val in held_out)
    ]


def _sample(groups: list[Group], codes: Mapping[int, list[str]], share: float) -> Iterator[Group]:
    kept: Counter[str] = Counter()
    spare = []
    for group in groups:
        own = set(codes[group[0]]) - {""}
        if any(kept[code] < 2 for code in own):
            kept.update(own)
        else:
            spare.append(group)
    step, owed = share * sum(map(len, groups)) / max(1, sum(map(len, spare))), 0.0
    for group in spare:
        owed += step * len(group)
        if owed >= len(group) / 2:
            yield group
            owed -= len(group)
