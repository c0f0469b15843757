"""The hierarchical IRMA error, by which ImageCLEF ranked annotations."""

from functools import lru_cache

from irmanet.irma.code import AXES, CLUTTER, WILDCARD, Axis, split_code


@lru_cache(maxsize=1 << 16)
def axis_error(axis: Axis, true: str, predicted: str) -> float:
    """The error of one axis, from 0 to 1.

    A position weighs less the deeper it lies and the more branches there were to choose from.
    The first difference decides what it and every later position cost: their whole weight
    after a wrong character, and half of it after a wildcard.
    """
    if true.startswith(CLUTTER):
        return 0.0
    true, predicted = true.lower(), predicted.lower()
    cost = total = penalty = 0.0
    for depth, (expected, given) in enumerate(zip(true, predicted, strict=True)):
        weight = 1 / ((depth + 1) * axis.branches(true[:depth]))
        if not penalty and given != expected:
            penalty = 0.5 if given == WILDCARD else 1.0
        nothing_to_know = penalty == 0.5 and given == WILDCARD and expected == "0"
        cost += 0.0 if nothing_to_know else penalty * weight
        total += weight
    return cost / total


def irma_error(true: str, predicted: str) -> float:
    """The error of one image, from 0 to 1: the mean over the four axes.

    Args:
        true: A code such as ``1121-127-700-500``. An axis that starts with ``C`` is clutter and costs 0.
        predicted: A code, in which ``*`` stands for "don't know".
    """
    return sum(map(axis_error, AXES, split_code(true), split_code(predicted))) / len(AXES)
