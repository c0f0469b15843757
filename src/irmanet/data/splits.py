"""Seeded splits that keep related images together and rare codes in training."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field, PositiveInt
from scipy.cluster.hierarchy import DisjointSet

from irmanet.data.copies import copy_pairs
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.fingerprints import fingerprint
from irmanet.settings import Fraction, Settings

Group = list[int]


class SplitSettings(Settings):
    """Shares of the images. A source that names its own validation or test images overrules them."""

    validation: Fraction
    test: float = Field(gt=0, lt=1)
    folds: PositiveInt
    refit: bool
    seed: int


@dataclass(frozen=True)
class Split:
    """Positions in the data set's records."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def related_groups(records: Sequence[Record], near_copies: bool = True) -> list[Group]:
    """Images that share a patient or a picture, directly or through other images.

    Args:
        near_copies: Whether a picture also counts as the same if not all its pixels are.
    """
    groups = DisjointSet(range(len(records)))
    first: dict[tuple[str, str], int] = {}
    for position, record in enumerate(records):
        for kind, value in (("patient", record.patient), ("case", record.case), ("content", record.content)):
            if value is not None:
                groups.merge(position, first.setdefault((kind, value), position))
    for pair in copy_pairs([record.perceptual_hash for record in records]) if near_copies else ():
        groups.merge(*pair)
    return [sorted(group) for group in groups.subsets()]


def make_splits(records: Sequence[Record], settings: SplitSettings, near_copies: bool = True) -> list[Split]:
    """One split, or one for each fold. Neither the scheme nor the order of the rows has a say."""
    groups = sorted(
        related_groups(records, near_copies),
        key=lambda group: (
            min(records[position].code or "" for position in group),
            fingerprint(settings.seed, min(records[position].id for position in group)),
        ),
    )
    sides = {side: [group for group in groups if records[group[0]].side == side] for side in ("val", "test")}
    test = sides["test"] or _sample(records, _without(groups, sides["val"]), settings.test)
    rest = _without(groups, test)
    if settings.folds > 1:
        held_out = _deal(records, rest, settings.folds)
    else:
        held_out = [sides["val"] or _sample(records, rest, settings.validation)]
    splits = [Split(*map(_positions, (_without(rest, val), val, test))) for val in held_out]
    if not test or any(len(split.train) < 2 for split in splits):
        patients = any(record.patient for record in records)
        raise IrmanetError(
            f"{len(records)} images from {len(groups)} unrelated patients or pictures are too few "
            "to train on some and test on others."
            + (" If the patients' ids are placeholders, add data.patient=none." if patients else "")
        )
    return splits


def _sample(records: Sequence[Record], groups: list[Group], share: float) -> list[Group]:
    """Groups at even steps through the codes, so that each code gives about its share."""
    spare = _spare(records, groups, keep=2)
    step = share * sum(map(len, groups)) / max(1, sum(map(len, spare)))
    chosen, owed = [], 0.0
    for group in spare:
        owed += step * len(group)
        if owed >= len(group) / 2:
            chosen.append(group)
            owed -= len(group)
    return chosen


def _spare(records: Sequence[Record], groups: list[Group], keep: int) -> list[Group]:
    """The groups that are left when the first ``keep`` of every code are set aside for training."""
    kept: Counter[str] = Counter()
    spare = []
    for group in groups:
        codes = {code for position in group if (code := records[position].code)}
        if any(kept[code] < keep for code in codes):
            kept.update(codes)
        else:
            spare.append(group)
    return spare


def _deal(records: Sequence[Record], groups: list[Group], folds: int) -> list[list[Group]]:
    """Deal groups out in turn. One that holds a code's only images is always trained on."""
    holders = defaultdict(set)
    for group in groups:
        for position in group:
            holders[records[position].code].add(group[0])
    sole = {min(firsts) for code, firsts in holders.items() if code and len(firsts) == 1}
    dealt = [group for group in groups if group[0] not in sole]
    if len(dealt) < folds:
        raise IrmanetError(
            f"split.folds={folds} is more than the {len(dealt)} images or patients to share out."
        )
    return [dealt[fold::folds] for fold in range(folds)]


def _without(groups: list[Group], others: list[Group]) -> list[Group]:
    taken = {group[0] for group in others}
    return [group for group in groups if group[0] not in taken]


def _positions(groups: list[Group]) -> np.ndarray:
    return np.array(sorted(position for group in groups for position in group), dtype=np.int64)
