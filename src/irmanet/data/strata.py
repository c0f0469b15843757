"""Drawing groups of related images for a side or for folds, by their IRMA codes or by any labels."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from irmanet.data.balancing import IMAGES, Tally, added, rarest_label, share_out
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.fingerprints import derive_seed
from irmanet.irma import LabelSet

Group = list[int]


class ByCode:
    """For groups in the order of their codes. Most of IRMA's codes are too rare for a share to be met."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records

    def tally(self, group: Group) -> Tally:
        return Counter(code for position in group if (code := self._records[position].code))

    def sample(self, groups: list[Group], share: float) -> list[Group]:
        """Groups at even steps through the codes, so that each code gives about its share."""
        spare = self._spare(groups, keep=2)
        return _at_even_steps(spare, share * sum(map(len, groups)) / max(1, sum(map(len, spare))))

    def most_folds(self, groups: list[Group]) -> int:
        return len(_without_sole_holders(groups, self.tally))

    def deal(self, groups: list[Group], folds: int) -> list[list[Group]]:
        dealt = _without_sole_holders(groups, self.tally)
        _require_enough(dealt, folds)
        return [dealt[fold::folds] for fold in range(folds)]

    def _spare(self, groups: list[Group], keep: int) -> list[Group]:
        """The groups that are left when the first ``keep`` of every code are set aside for training."""
        kept: Counter[str] = Counter()
        spare = []
        for group in groups:
            codes = self.tally(group).keys()
            if any(kept[code] < keep for code in codes):
                kept.update(codes)
            else:
                spare.append(group)
        return spare


class ByLabel:
    """Gives each side the mix of labels that ``groups`` have. Groups without a label are trained on.

    Args:
        all_count: Share those out too, since other runs on this split learn labels that they may have.
    """

    def __init__(
        self, labels: Sequence[LabelSet | None], groups: list[Group], seed: int, all_count: bool
    ) -> None:
        self._labels, self._seed, self._all_count = labels, seed, all_count
        self._tallies: dict[int, Tally] = {}
        self._mix = added([self.tally(group) for group in groups])

    def tally(self, group: Group) -> Tally:
        if group[0] not in self._tallies:
            labelled = filter(None, map(self._labels.__getitem__, group))
            self._tallies[group[0]] = Counter(label for own in labelled for label in (IMAGES, *own.positive))
        return self._tallies[group[0]]

    def sample(self, groups: list[Group], share: float) -> list[Group]:
        labelled, others = self._by_having_labels(groups)
        if not (share and _without_sole_holders(labelled, self.tally)):
            return []
        return self._shared_out(labelled, [1 - share, share])[0] + _at_even_steps(others, share)

    def most_folds(self, groups: list[Group]) -> int:
        return len(_without_sole_holders(self._by_having_labels(groups)[0], self.tally))

    def deal(self, groups: list[Group], folds: int) -> list[list[Group]]:
        labelled, others = self._by_having_labels(groups)
        dealt = _without_sole_holders(labelled, self.tally)
        _require_enough(dealt, folds)
        parts = self._shared_out(dealt, [0, *[1 / folds] * folds])
        return [part + others[fold::folds] for fold, part in enumerate(parts)]

    def _by_having_labels(self, groups: list[Group]) -> tuple[list[Group], list[Group]]:
        others = [group for group in groups if self._all_count and not self.tally(group)]
        return [group for group in groups if self.tally(group)], others

    def _shared_out(self, groups: list[Group], shares: list[float]) -> list[list[Group]]:
        """Each held-out part. If it has all groups with some label, the first goes back to training."""
        tallies = [self.tally(group) for group in groups]
        rng = np.random.default_rng(derive_seed(self._seed, len(groups)))
        parts = share_out(tallies, shares, self._mix, rng)
        for holders in _holders(tallies).values():
            if len(set(parts[holders])) == 1:
                parts[holders[0]] = 0
        return [[groups[at] for at in np.flatnonzero(parts == part)] for part in range(1, len(shares))]


def nested_share(groups: list[Group], tally: Callable[[Group], Tally], share: float) -> list[Group]:
    """The start of an order that has one group of each class first, and then all in proportion."""
    if share == 1:
        return groups
    total = added([tally(group) for group in groups])
    classes = defaultdict(list)
    for group in groups:
        classes[rarest_label(tally(group), total), bool(tally(group))].append(group)
    places = {group[0]: at / len(own) for own in classes.values() for at, group in enumerate(own)}
    return sorted(groups, key=lambda group: places[group[0]])[: math.ceil(round(share * len(groups), 6))]


def _at_even_steps(groups: list[Group], share: float) -> list[Group]:
    chosen, owed = [], 0.0
    for group in groups:
        owed += share * len(group)
        if owed >= len(group) / 2:
            chosen.append(group)
            owed -= len(group)
    return chosen


def _holders(tallies: Sequence[Tally]) -> dict[str, list[int]]:
    holders = defaultdict(list)
    for at, tally in enumerate(tallies):
        for label in tally.keys() - {IMAGES}:
            holders[label].append(at)
    return dict(sorted(holders.items()))


def _without_sole_holders(groups: list[Group], tally: Callable[[Group], Tally]) -> list[Group]:
    """A group that holds all images of a class is always trained on."""
    sole = {own[0] for own in _holders([tally(group) for group in groups]).values() if len(own) == 1}
    return [group for at, group in enumerate(groups) if at not in sole]


def _require_enough(groups: list[Group], folds: int) -> None:
    if len(groups) < folds:
        raise IrmanetError(
            f"split.folds={folds} is more than the {len(groups)} images or patients to share out."
        )
