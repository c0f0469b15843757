"""Stratified group sampling of validation, test and folds, so that each IRMA code or label keeps its share.

Assigning groups greedily by label, as scikit-learn's StratifiedGroupKFold does, misses by far if patients
have many images of mixed labels. So a local search then moves and swaps groups while that helps.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
from numpy.random import Generator

from irmanet.core.fingerprints import derive_seed
from irmanet.data.records import Record
from irmanet.errors import IrmanetError
from irmanet.irma import LabelSet

_TOLERANCE = 0.05  # Of a label's share in a part.
_SIZE_TOLERANCE = 0.25  # How much larger or smaller than asked a part may become to reach it.
_BALANCED_LABELS = 64  # The commonest labels. Rarer labels are spread by the greedy assignment alone.
_CANDIDATES = 32  # The groups of each part that one step compares.
_PATIENCE, _MOST_STEPS, _RESTARTS = 3, 1500, 24
# Penalties that outweigh evenness: for exceeding each tolerance, and for an empty part or untrained label.
_OFF_BALANCE, _OFF_SIZE, _FORBIDDEN = 1e2, 1e4, 1e7
_IMAGES = ""  # A tally's key for its labelled images.

Group = list[int]  # The positions of related images, which stay together.
Tally = Counter[str]  # How many images have each label.


class ByCode:
    """Stratifies groups sorted by IRMA code by systematic sampling: most codes are too rare to balance."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records

    def tally(self, group: Group) -> Tally:
        return Counter(code for position in group if (code := self._records[position].code))

    def sample(self, groups: list[Group], share: float) -> list[Group]:
        """Take groups at even steps through the codes, so that each code gives about its share."""
        spare = self._spare(groups, keep=2)
        return _at_even_steps(spare, share * sum(map(len, groups)) / max(1, sum(map(len, spare))))

    def most_folds(self, groups: list[Group]) -> int:
        return len(_without_sole_holders(groups, self.tally))

    def folds(self, groups: list[Group], folds: int) -> list[list[Group]]:
        eligible = _require_enough(_without_sole_holders(groups, self.tally), folds)
        return [eligible[fold::folds] for fold in range(folds)]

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
    """Stratifies so that each split has the label mix of ``groups``. Unlabelled groups are trained on.

    Args:
        all_count: Split unlabelled groups too, since other runs on this split may have labels for them.
    """

    def __init__(
        self, labels: Sequence[LabelSet | None], groups: list[Group], seed: int, all_count: bool
    ) -> None:
        self._labels, self._seed, self._all_count = labels, seed, all_count
        self._tallies: dict[int, Tally] = {}
        self._mix = _total([self.tally(group) for group in groups])

    def tally(self, group: Group) -> Tally:
        if group[0] not in self._tallies:
            labelled = filter(None, map(self._labels.__getitem__, group))
            self._tallies[group[0]] = Counter(label for row in labelled for label in (_IMAGES, *row.positive))
        return self._tallies[group[0]]

    def sample(self, groups: list[Group], share: float) -> list[Group]:
        labelled, others = self._by_having_labels(groups)
        if not (share and _without_sole_holders(labelled, self.tally)):
            return []
        return self._held_out_parts(labelled, [1 - share, share])[0] + _at_even_steps(others, share)

    def most_folds(self, groups: list[Group]) -> int:
        return len(_without_sole_holders(self._by_having_labels(groups)[0], self.tally))

    def folds(self, groups: list[Group], folds: int) -> list[list[Group]]:
        labelled, others = self._by_having_labels(groups)
        eligible = _require_enough(_without_sole_holders(labelled, self.tally), folds)
        parts = self._held_out_parts(eligible, [0, *[1 / folds] * folds])
        return [part + others[fold::folds] for fold, part in enumerate(parts)]

    def _by_having_labels(self, groups: list[Group]) -> tuple[list[Group], list[Group]]:
        others = [group for group in groups if self._all_count and not self.tally(group)]
        return [group for group in groups if self.tally(group)], others

    def _held_out_parts(self, groups: list[Group], shares: list[float]) -> list[list[Group]]:
        """The held-out parts. If a part has all groups with some label, one of them goes to training."""
        tallies = [self.tally(group) for group in groups]
        rng = np.random.default_rng(derive_seed(self._seed, len(groups)))
        parts = _stratify(tallies, shares, self._mix, rng)
        for holders in _holders(tallies).values():
            if len(set(parts[holders])) == 1:
                parts[holders[0]] = 0
        return [[groups[at] for at in np.flatnonzero(parts == part)] for part in range(1, len(shares))]


def nested_share(groups: list[Group], tally: Callable[[Group], Tally], share: float) -> list[Group]:
    """A ``share`` of the groups, nested in every larger share: one group per class, then in proportion."""
    if share == 1:
        return groups
    total = _total([tally(group) for group in groups])
    classes = defaultdict(list)
    for group in groups:
        classes[_rarest_label(tally(group), total), bool(tally(group))].append(group)
    places = {group[0]: at / len(members) for members in classes.values() for at, group in enumerate(members)}
    return sorted(groups, key=lambda group: places[group[0]])[: math.ceil(round(share * len(groups), 6))]


def _stratify(tallies: Sequence[Tally], shares: Sequence[float], mix: Tally, rng: Generator) -> np.ndarray:
    """Assign each group to a part. Part 0 is for training, and gets nothing if its share is 0.

    Args:
        tallies: For each group, its labelled images and how many of them have each label.
        shares: Each part's share of the labelled images.
        mix: The tally whose proportions every part should have.
    """
    total = _total(tallies)
    ranked = sorted(total, key=lambda label: (label != _IMAGES, -total[label], label))
    labels, rare = ranked[: _BALANCED_LABELS + 1], set(ranked[_BALANCED_LABELS + 1 :])
    counts = np.array([[tally[label] for label in labels] for tally in tallies], dtype=np.float64)
    rarest = np.unique([_rarest_label(tally, total) for tally in tallies], return_inverse=True)[1]
    movable = np.array([rare.isdisjoint(tally) for tally in tallies])
    proportions = np.array([mix[label] / mix[_IMAGES] for label in labels[1:]])
    search = _Search(counts, np.array(shares), proportions, movable, rng)
    best, least = np.zeros(len(tallies), dtype=np.int64), np.inf
    for _ in range(_RESTARTS):
        parts = _assign_greedily(
            counts[:, 0], np.lexsort((rng.random(len(counts)), rarest)), np.array(shares)
        )
        cost, balanced = search.improve(parts)
        if cost < least:
            best, least = parts, cost
        if balanced or search.steps >= _MOST_STEPS:
            break
    return best


def _total(tallies: Sequence[Tally]) -> Tally:
    total: Tally = Counter()
    for tally in tallies:
        total.update(tally)
    return total


def _rarest_label(tally: Tally, total: Tally) -> str:
    return min(tally.keys() - {_IMAGES}, key=lambda label: (total[label], label), default=_IMAGES)


def _assign_greedily(sizes: np.ndarray, order: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Assign greedily: each group in turn goes to the part that is furthest below its share."""
    parts, owed = np.empty(len(sizes), dtype=np.int64), np.where(shares > 0, 0.0, -np.inf)
    for group in order:
        owed += shares * sizes[group]
        parts[group] = owed.argmax()
        owed[parts[group]] -= sizes[group]
    return parts


class _Search:
    """Local search, whose number of steps does not grow with the data."""

    def __init__(
        self, counts: np.ndarray, shares: np.ndarray, mix: np.ndarray, movable: np.ndarray, rng: Generator
    ) -> None:
        self._counts, self._proportions, self._movable, self._rng = counts, mix, movable, rng
        self._total, self._open = counts.sum(0), np.flatnonzero(shares).tolist()
        self._sizes = np.maximum(1, np.round(shares * self._total[0]))
        self.steps = 0

    def improve(self, parts: np.ndarray) -> tuple[float, bool]:
        """Change ``parts`` in place. Returns its cost, and whether every part is within the tolerances."""
        sums = {part: self._counts[parts == part].sum(0) for part in self._open}
        pairs, stalled = list(combinations(self._open, 2)), 0
        while stalled < _PATIENCE and self.steps < _MOST_STEPS:
            order = self._rng.permutation(len(pairs))[: _MOST_STEPS - self.steps]
            gains = [self._step(parts, sums, *pairs[at]) for at in order]
            self.steps += max(1, len(order))
            stalled = 0 if any(gains) else stalled + 1
        cost = sum(float(self._cost(sums[part], part)) for part in sums)
        return cost, not any(self._excess(sums[part], part) for part in sums)

    def _step(self, parts: np.ndarray, sums: dict[int, np.ndarray], one: int, other: int) -> bool:
        """Make the best move or swap between two parts, if any lowers the cost."""
        (ours, given), (theirs, taken) = self._candidates(parts, one), self._candidates(parts, other)
        change = taken[None] - given[:, None]
        # Rounded, so that the last bits of a machine's arithmetic break no ties.
        costs = (self._cost(sums[one] + change, one) + self._cost(sums[other] - change, other)).round(9)
        row, column = divmod(int(costs.argmin()), costs.shape[1])
        if row == column == 0:
            return False
        parts[ours[row - 1 : row]], parts[theirs[column - 1 : column]] = other, one
        sums[one] += change[row, column]
        sums[other] -= change[row, column]
        return True

    def _candidates(self, parts: np.ndarray, part: int) -> tuple[np.ndarray, np.ndarray]:
        """A sample of a part's groups, and their counts after a row of zeros that stands for no group."""
        groups = np.flatnonzero((parts == part) & self._movable)
        groups = self._rng.choice(groups, min(len(groups), _CANDIDATES), replace=False)
        return groups, np.vstack([np.zeros_like(self._total), self._counts[groups]])

    def _cost(self, sums: np.ndarray, part: int) -> np.ndarray:
        mix, size = self._deviations(sums, part)
        return (mix**2).sum(-1) + size**2 + self._excess(sums, part)

    def _excess(self, sums: np.ndarray, part: int) -> np.ndarray:
        mix, size = self._deviations(sums, part)
        untrained = ((sums == self._total)[..., 1:].sum(-1) if part else 0) + (sums[..., 0] == 0)
        return (
            _OFF_BALANCE * (mix - _TOLERANCE + 1e-9).clip(min=0).sum(-1)
            + _OFF_SIZE * (size - _SIZE_TOLERANCE).clip(min=0)
            + _FORBIDDEN * untrained
        )

    def _deviations(self, sums: np.ndarray, part: int) -> tuple[np.ndarray, np.ndarray]:
        mix = sums[..., 1:] / np.maximum(sums[..., :1], 1) - self._proportions
        return abs(mix), abs(sums[..., 0] / self._sizes[part] - 1)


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
        for label in tally.keys() - {_IMAGES}:
            holders[label].append(at)
    return dict(sorted(holders.items()))


def _without_sole_holders(groups: list[Group], tally: Callable[[Group], Tally]) -> list[Group]:
    """Drop each group that holds all images of a class, since such a group is always trained on."""
    sole = {found[0] for found in _holders([tally(group) for group in groups]).values() if len(found) == 1}
    return [group for at, group in enumerate(groups) if at not in sole]


def _require_enough(groups: list[Group], folds: int) -> list[Group]:
    if (count := len(groups)) < folds:
        raise IrmanetError(f"split.folds={folds} is more than the {count} images or patients to validate on.")
    return groups
