"""Seeded splits that keep related images together, and finding the leaks in a data set's given split."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field, PositiveInt
from scipy.cluster.hierarchy import DisjointSet

from irmanet.core.fingerprints import fingerprint
from irmanet.core.settings import Fraction, Settings
from irmanet.data.copies import Link, copy_groups, find_copies
from irmanet.data.records import LeftOut, Record, SplitName, by_name
from irmanet.data.strata import ByCode, ByLabel, Group, nested_share
from irmanet.errors import IrmanetError
from irmanet.irma import LabelSet, Scheme
from irmanet.irma.numbers import bin_centres, nearest

_ORDER = (None, "train", "val", "test")
_STRATA = 8  # Of a regression.


class SplitSettings(Settings):
    """How to split the images. Validation or test images that a source names override these shares.

    Attributes:
        balance_on: The scheme to stratify by in a sweep over several: the first, so all runs share a split.
    """

    validation: Fraction
    test: Fraction
    folds: PositiveInt
    refit: bool
    seed: int
    train_fraction: float = Field(default=1.0, gt=0, le=1)
    balance_on: Scheme | None = None


@dataclass(frozen=True)
class Split:
    """The positions of the train, val and test records. Any other record is unused."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    @property
    def parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.train, self.val, self.test

    def names(self, records: int) -> list[str]:
        """The name of each record's split."""
        names = np.full(records, "unused", dtype=object)
        names[self.train], names[self.val], names[self.test] = "train", "val", "test"
        return names.tolist()


def related_groups(records: Sequence[Record], near_copies: bool = True) -> list[Group]:
    """Group the images that share a patient or a picture, directly or through other images.

    Args:
        near_copies: Whether altered copies count as the same picture, besides identical pixels.
    """
    links = find_copies([record.signature for record in records]) if near_copies else ()
    return linked_groups(records, links)


def linked_groups(records: Sequence[Record], links: Iterable[Link]) -> list[Group]:
    """Group the images that share a patient, pixels or an export's source, or that ``links`` join."""
    groups = DisjointSet(range(len(records)))
    first: dict[tuple[str, str], int] = {}
    for position, record in enumerate(records):
        # A name is enough to keep images together, but not to refuse a split that the data comes with.
        source = None if record.split else record.export_source
        shared = {
            "patient": record.patient,
            "case": record.case,
            "group": record.group,
            "content": record.signature.content,
            "source": source,
        }
        for kind, value in shared.items():
            if value is not None:
                groups.merge(position, first.setdefault((kind, value), position))
    for link in links:
        groups.merge(link.one, link.other)
    return [sorted(group) for group in groups.subsets()]


def make_splits(
    records: Sequence[Record], settings: SplitSettings, scheme: Scheme | None = None, near_copies: bool = True
) -> list[Split]:
    """Make one stratified split, or one for each fold. The order of the rows does not matter.

    Args:
        scheme: The labels to stratify by, unless the records have IRMA codes or ``balance_on`` is set.
    """
    groups = sorted(
        related_groups(records, near_copies),
        key=lambda group: (
            min(records[position].code or "" for position in group),
            fingerprint(settings.seed, min(records[position].id for position in group)),
        ),
    )
    strata = _strata(records, groups, settings, scheme)
    given = {name: [group for group in groups if records[group[0]].split == name] for name in ("val", "test")}
    test = given["test"] or strata.sample(_without(groups, given["val"]), settings.test)
    rest = _without(groups, test)
    test = test if settings.test else []  # Named test images are not trained on, even if none are wanted.
    if settings.folds > 1:
        # Folds that only calibrate a refitted model may be fewer than asked for, or none.
        folds = min(settings.folds, strata.most_folds(rest)) if settings.refit else settings.folds
        held_out = strata.folds(rest, folds) if folds > 1 else [[]]
    else:
        held_out = [given["val"] or strata.sample(rest, settings.validation)]
    trainable = rest if settings.folds > 1 else _without(rest, held_out[0])
    trained = nested_share(trainable, strata.tally, settings.train_fraction)
    splits = [Split(*map(_positions, (_without(trained, val), val, test))) for val in held_out]
    if (settings.test and not test) or any(len(split.train) < 2 for split in splits):
        patients = any(record.patient for record in records)
        raise IrmanetError(
            f"{len(records)} images from {len(groups)} unrelated patients or pictures are too few "
            "to train on some and test on others of the same class."
            + (" If the patients' ids are placeholders, add data.patient=none." if patients else "")
            + (" To test on none, add split.test=0." if settings.test and not test else "")
            + (" Raise split.train_fraction." if settings.train_fraction < 1 else "")
        )
    return splits


def make_benchmark_splits(
    records: Sequence[Record],
    left_out: Sequence[LeftOut],
    settings: SplitSettings,
    scheme: Scheme | None = None,
) -> list[Split]:
    """Make IRMA's splits, which stay comparable however well copies are recognised.

    Only images with the same pixels are kept together. An altered copy of a test image is assigned to a
    split like any image and then dropped, so that no other image moves.

    Args:
        records: In the order of their names.
    """
    absent = [item.record for item in left_out if item.keeps_place]
    everything = by_name([*records, *absent]) if absent else records
    positions = {record.id: at for at, record in enumerate(records)}
    moved = np.array([positions.get(record.id, -1) for record in everything])
    return [
        Split(*(moved[part][moved[part] >= 0] for part in split.parts))
        for split in make_splits(everything, settings, scheme, near_copies=False)
    ]


def _strata(
    records: Sequence[Record], groups: list[Group], settings: SplitSettings, scheme: Scheme | None
) -> ByCode | ByLabel:
    if not any(record.code for record in records):
        for chosen in filter(None, (settings.balance_on, scheme)):
            if any(labels := [chosen.label_set(record.labels) for record in records]):
                labels = _in_bins(labels, chosen) if chosen.is_regression else labels
                drawn = [group for group in groups if records[group[0]].split != "test"]
                return ByLabel(labels, drawn, settings.seed, all_count=settings.balance_on is not None)
    return ByCode(records)


def _in_bins(labels: Sequence[LabelSet | None], scheme: Scheme) -> list[LabelSet | None]:
    """Replace each number by a coarse bin, since most numbers occur too seldom to stratify by."""
    numbers = scheme.places(min(label.positive) for label in labels if label)
    bins = iter(nearest(bin_centres(numbers, _STRATA), numbers).tolist())
    return [label and LabelSet(frozenset([str(next(bins))])) for label in labels]


def _without(groups: list[Group], others: list[Group]) -> list[Group]:
    taken = {group[0] for group in others}
    return [group for group in groups if group[0] not in taken]


def _positions(groups: list[Group]) -> np.ndarray:
    return np.array(sorted(position for group in groups for position in group), dtype=np.int64)


def find_leaks(records: Sequence[Record]) -> list[LeftOut]:
    """The images that share a patient or a picture with an image in a more held-out split."""
    if len({record.split for record in records}) < 2:
        return []
    links = find_copies([record.signature for record in records])
    in_place = {at for at, _ in _leaking(records, [link for link in links if link.in_place])}
    twins: dict[int, dict[SplitName | None, Record]] = {}  # By position, the first copy in each split.
    for group in copy_groups(links):
        by_split = {records[at].split: records[at] for at in reversed(group)}
        twins.update(dict.fromkeys(group, by_split))
    leaks = []
    for at, held_out in _leaking(records, links):
        record, twin = records[at], twins.get(at, {}).get(held_out.split)
        shared = "picture" if twin else _shared_by(record, held_out)
        reason = f"in {record.split}, but the same {shared} as {(twin or held_out).id} in {held_out.split}"
        leaks.append(LeftOut(record, reason, leaks=True, keeps_place=at not in in_place))
    return leaks


def _shared_by(one: Record, other: Record) -> str:
    """Name what relates two images that are no copies. They may be related only through a third image."""
    if one.patient and one.patient == other.patient:
        return "patient"
    return "group" if one.group and one.group == other.group else "picture or patient"


def _leaking(records: Sequence[Record], links: Iterable[Link]) -> Iterator[tuple[int, Record]]:
    """Each leaking position, with an image from the most held-out split of its group."""
    for group in linked_groups(records, links):
        held_out = max((records[at] for at in group), key=lambda record: _ORDER.index(record.split))
        yield from ((at, held_out) for at in group if records[at].split != held_out.split)
