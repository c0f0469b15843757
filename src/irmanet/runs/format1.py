"""Reads the folds, stages and training images of format 1 runs, which stored them differently.

Format 1 named stages and checkpoints by fingerprints that covered every setting and pixel, so those cannot
be computed again. Its index has exact pixel digests, but no other hashes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from irmanet.core.fingerprints import digest, fingerprint
from irmanet.core.spelling import folded
from irmanet.core.tensor_files import read_tensors
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet, read_images
from irmanet.data.image_store import identify
from irmanet.data.patients import lack_patients, with_dicom_patients
from irmanet.data.readers.images import is_read_as_in_format1
from irmanet.data.readers.tables import image_path, read_table
from irmanet.data.records import Record
from irmanet.data.seen import SeenImages
from irmanet.data.splits import Split, SplitSettings
from irmanet.errors import IrmanetError
from irmanet.models.retrieval import Index
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run
from irmanet.runs.layout import File
from irmanet.training.checkpoints import Checkpoints

Group = list[int]
_PATIENT_COLUMN = re.compile(r"(patient|subject)_?(id|no\.?|nr\.?|number)?")


class Comparison(NamedTuple):
    """A data set as it is now, compared with the hashes that a run stored.

    Attributes:
        links: For each unchanged image, the values that put it into one group with other images.
    """

    changed: list[str]
    read_differently: list[str]
    links: list[tuple[str | None, ...]]


def compare(stored: Mapping[str, str], dataset: DataSet, config: RunConfig) -> Comparison:
    """Find the images that have changed. Format 1 stored one hash for an image's pixels and labels."""
    records, found = dataset.records, Comparison([], [], [])
    labels = [(config.scheme.label(record.labels), record.code) for record in records]
    other_labels = list(product({*labels, (None, None)}, {record.split for record in records}))
    for at, (record, patient) in enumerate(zip(records, _patients(config, records), strict=True)):
        content = record.content if dataset.features is None else digest(dataset.features[at].tobytes())
        before = stored[record.id]
        if before == fingerprint(content, *labels[at], record.split, patient)[:12]:
            found.links.append((patient, record.content, record.content and before))
        elif (
            dataset.features is not None
            or is_read_as_in_format1(record.path)
            or any(before == fingerprint(content, *pair, side, patient)[:12] for pair, side in other_labels)
        ):
            found.changed.append(record.id)
        else:
            found.read_differently.append(record.id)
            found.links.append((patient, None, before))
    return found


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
    for position, image_links in enumerate(links):
        for kind, value in enumerate(image_links):
            if value is not None:
                groups.merge(position, first.setdefault((kind, value), position))
    return [sorted(group) for group in groups.subsets()]


def splits(records: Sequence[Record], comparison: Comparison, settings: SplitSettings) -> list[Split]:
    """Format 1's splitter. It must never change, and so shares no code with today's."""
    groups = _groups(comparison.links)
    codes = {group[0]: [records[at].code or "" for at in group] for group in groups}
    groups.sort(key=lambda g: (min(codes[g[0]]), fingerprint(settings.seed, min(records[at].id for at in g))))

    def named(split: str) -> list[Group]:
        return [group for group in groups if records[group[0]].split == split]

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
        shared_out = without(rest, [found[0] for found in holders.values() if len(found) == 1])
        held_out = [shared_out[fold :: settings.folds] for fold in range(settings.folds)]
    return [
        Split(*(np.array(sorted(at for g in part for at in g), np.int64) for part in parts))
        for parts in ((without(rest, val), val, test) for val in held_out)
    ]


def _sample(groups: list[Group], codes: Mapping[int, list[str]], share: float) -> Iterator[Group]:
    kept: Counter[str] = Counter()
    spare = []
    for group in groups:
        group_codes = set(codes[group[0]]) - {""}
        if any(kept[code] < 2 for code in group_codes):
            kept.update(group_codes)
        else:
            spare.append(group)
    step, owed = share * sum(map(len, groups)) / max(1, sum(map(len, spare))), 0.0
    for group in spare:
        owed += step * len(group)
        if owed >= len(group) / 2:
            yield group
            owed -= len(group)


def migrate_stages(run: Run, config: RunConfig, images: int) -> None:
    """Give format 1's stages and checkpoints the current format. It is safe to repeat after a kill."""
    stages = run.path / File.STAGES
    stored = {name: list(stages.glob(f"{name}-*.safetensors")) for name in _trained_stages(config)}
    finished = {name: max(files, key=lambda f: f.stat().st_mtime) for name, files in stored.items() if files}
    current = next((name for name in stored if name not in finished), "")
    checkpoints = Checkpoints(run.path / File.CHECKPOINTS, current)
    for path in checkpoints.whole():
        checkpoint = checkpoints.load_checkpoint(path)
        if (label := checkpoint["irmanet"])["format"] > 1:
            continue
        # A finished stage left its checkpoints behind until the next one replaced them.
        if any(_is_result_of(label["stage"], file, config, images) for file in finished.values()):
            path.unlink()
        else:
            checkpoints.write(checkpoint, path)
    for name, file in finished.items():
        file.replace(run.stage_paths.trained(name))
    for metrics in stages.glob("fold*/metrics-*"):  # Scored again, so that all folds are scored alike.
        metrics.unlink()


def _trained_stages(config: RunConfig) -> Iterator[str]:
    """Yield the names of the stages that train, in the order in which they run."""
    flat, folds = config.flat(), config.split.folds
    if flat["model.method"] == "finetuning":
        has_head = not config.continues and (flat["recipe.head.epochs"] or flat["recipe.head.steps"])
        stages = {"head": has_head, "finetune": config.uses("recipe.lr")}
    elif flat["model.method"] == "autoencoder":
        stages = {"autoencoder": flat["model.reduction"], "mlp": True, "joint": flat["model.fine_tune"]}
    else:
        stages = {}
    prefixes = [""]
    if folds > 1 and not config.continues:
        prefixes = [*(f"fold{number + 1}/" for number in range(folds)), *([""] if config.split.refit else [])]
    return (prefix + name for prefix in prefixes for name, runs in stages.items() if runs)


def _is_result_of(stage: str, file: Path, config: RunConfig, images: int) -> bool:
    """Whether a file is a stage's result. Its name hashes the stage, planned steps and steps per epoch."""
    ends = [step for name, step, *_ in read_tensors(file)[1] if name == "train_loss"]
    first, last, length = min(ends, default=1), max(ends, default=1), config.length
    most_rows = images * (1 + config.flat().get("model.augmented_copies", 0))
    epoch_lengths = [first] if first < last else range(first, first + most_rows // 2)
    plans = product({last, length.max_steps or length.max_epochs * first}, epoch_lengths)
    return any(file.stem.endswith(fingerprint(stage, *plan)) for plan in plans)


def seen_images(run: Run, index: Index) -> SeenImages:
    """Hash a run's training files and look up their patients, as far as both are still in place."""
    listed = _listed(run)
    indexed = []
    for entry in index.entries:
        record = Record(entry.id, "", Path(entry.path), {}, content=entry.content)
        row = (listed or {}).get(entry.id, record)
        indexed.append(replace(record, patient=row.patient, case=row.case))
    readable, gone = read_images(indexed, identify)
    if listed is None:
        log("This model's table of labels cannot be read, so the patients that it names are not recognised.")
    if gone:
        log(f"{len(gone)} of its training files are gone, so only exact copies of those are recognised.")
    if lack_patients(indexed):
        readable = with_dicom_patients(readable, unless_all_alike=True)
    contents = {record.id: record.content for record in indexed}
    return SeenImages.of([*(replace(r, content=contents[r.id]) for r in readable), *(x.record for x in gone)])


def _listed(run: Run) -> dict[str, Record] | None:
    with suppress(IrmanetError):
        if run.exists:
            source = run.config.data
            listed = source.listed(format2=True) if source.name == "table" else []
            return {record.id: record for record in listed}
    return None
