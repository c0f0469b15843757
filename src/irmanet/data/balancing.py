"""Sharing out whole groups of images so that every part has the same mix of labels.

Dealing groups out by their labels, as scikit-learn's StratifiedGroupKFold does, misses by far where patients
are large and mixed. So a deal is only the start, and groups are then moved and swapped while that helps.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

TOLERANCE = 0.05  # Of a label's share in a part.
_SIZE_TOLERANCE = 0.25  # How much larger or smaller than asked a part may become to reach it.
_BALANCED_LABELS = 64  # The commonest. Rarer ones are spread by the deal alone.
_CANDIDATES = 32  # The groups of each part that one step compares.
_PATIENCE, _MOST_STEPS, _DEALS = 3, 1500, 24
# What outweighs evenness: the two tolerances, and that no part is empty or holds out a whole label.
_OFF_BALANCE, _OFF_SIZE, _FORBIDDEN = 1e2, 1e4, 1e7

Tally = Counter[str]
IMAGES = ""  # A tally's key for its labelled images.


def share_out(
    tallies: Sequence[Tally], shares: Sequence[float], mix: Tally, rng: np.random.Generator
) -> np.ndarray:
    """The part of each group. Part 0 is for training, and gets nothing if its share is 0.

    Args:
        tallies: For each group, its labelled images and how many of them have each label.
        shares: Of the labelled images, for each part.
        mix: The tally whose proportions every part should have.
    """
    total = added(tallies)
    ranked = sorted(total, key=lambda label: (label != IMAGES, -total[label], label))
    labels, rare = ranked[: _BALANCED_LABELS + 1], set(ranked[_BALANCED_LABELS + 1 :])
    counts = np.array([[tally[label] for label in labels] for tally in tallies], dtype=np.float64)
    rarest = np.unique([rarest_label(tally, total) for tally in tallies], return_inverse=True)[1]
    movable = np.array([rare.isdisjoint(tally) for tally in tallies])
    proportions = np.array([mix[label] / mix[IMAGES] for label in labels[1:]])
    search = _Search(counts, np.array(shares), proportions, movable, rng)
    best, least = np.zeros(len(tallies), dtype=np.int64), np.inf
    for _ in range(_DEALS):
        parts = _deal(counts[:, 0], np.lexsort((rng.random(len(counts)), rarest)), np.array(shares))
        cost, balanced = search.improve(parts)
        if cost < least:
            best, least = parts, cost
        if balanced or search.steps >= _MOST_STEPS:
            break
    return best


def added(tallies: Sequence[Tally]) -> Tally:
    total: Tally = Counter()
    for tally in tallies:
        total.update(tally)
    return total


def rarest_label(tally: Tally, total: Tally) -> str:
    return min(tally.keys() - {IMAGES}, key=lambda label: (total[label], label), default=IMAGES)


def _deal(sizes: np.ndarray, order: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each group in turn goes to the part that is owed the most."""
    parts, owed = np.empty(len(sizes), dtype=np.int64), np.where(shares > 0, 0.0, -np.inf)
    for group in order:
        owed += shares * sizes[group]
        parts[group] = owed.argmax()
        owed[parts[group]] -= sizes[group]
    return parts


class _Search:
    """Local search, whose number of steps does not grow with the data."""

    def __init__(
        self,
        counts: np.ndarray,
        shares: np.ndarray,
        proportions: np.ndarray,
        movable: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._counts, self._proportions, self._movable, self._rng = counts, proportions, movable, rng
        self._total, self._open = counts.sum(0), np.flatnonzero(shares).tolist()
        self._sizes = np.maximum(1, np.round(shares * self._total[0]))
        self.steps = 0

    def improve(self, parts: np.ndarray) -> tuple[float, bool]:
        """Change ``parts`` in place. Returns its cost, and whether every part is within the tolerances."""
        sums = {part: self._counts[parts == part].sum(0) for part in self._open}
        pairs, idle = list(combinations(self._open, 2)), 0
        while idle < _PATIENCE and self.steps < _MOST_STEPS:
            order = self._rng.permutation(len(pairs))[: _MOST_STEPS - self.steps]
            gains = [self._step(parts, sums, *pairs[at]) for at in order]
            self.steps += max(1, len(order))
            idle = 0 if any(gains) else idle + 1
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
        """Some groups, and their counts after a row of zeros, which stands for no group."""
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
            _OFF_BALANCE * (mix - TOLERANCE + 1e-9).clip(min=0).sum(-1)
            + _OFF_SIZE * (size - _SIZE_TOLERANCE).clip(min=0)
            + _FORBIDDEN * untrained
        )

    def _deviations(self, sums: np.ndarray, part: int) -> tuple[np.ndarray, np.ndarray]:
        mix = sums[..., 1:] / np.maximum(sums[..., :1], 1) - self._proportions
        return abs(mix), abs(sums[..., 0] / self._sizes[part] - 1)
