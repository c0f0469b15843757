"""Labels that are numbers: reading them from cells, writing them, and the bins of a regression."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?")
_DICOM_AGE = re.compile(r"(\d{3})([dwmy])")
_YEARS = {"d": 1 / 365.25, "w": 7 / 365.25, "m": 1 / 12, "y": 1}
_LEAST_IMAGES_A_BIN = 8


@lru_cache(maxsize=1 << 16)
def number_in(cell: str) -> float | None:
    """Return a cell's number, or None. A comma is a decimal point, and DICOM's ``018M`` is 1.5 years."""
    text = cell.strip().casefold().replace("\N{MINUS SIGN}", "-")
    if age := _DICOM_AGE.fullmatch(text):
        return round(int(age[1]) * _YEARS[age[2]], 4)
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def as_label(number: float, decimals: int | None = None) -> str:
    """Write a number without an exponent, trailing zeros or a negative zero."""
    return np.format_float_positional(
        (number if decimals is None else round(number, decimals)) + 0.0, trim="-"
    )


def bin_centres(numbers: Sequence[float] | np.ndarray, most: int) -> np.ndarray:
    """Choose up to ``most`` of the numbers, at even steps of their rank, so that the bins fill alike."""
    count = min(most, max(2, len(numbers) // _LEAST_IMAGES_A_BIN))
    if len(distinct := np.unique(numbers)) <= count:
        return distinct
    centres = np.unique(np.quantile(numbers, (np.arange(count) + 0.5) / count, method="inverted_cdf"))
    # If nearly all numbers are equal, the others would have no bin.
    return centres if len(centres) > 1 else np.unique([distinct[0], centres[0], distinct[-1]])


def nearest(centres: np.ndarray, numbers: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the position of each number's nearest centre. The centres may be in any order."""
    order = centres.argsort()
    return order[np.searchsorted((centres[order][:-1] + centres[order][1:]) / 2, numbers)]


def rebinning(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """``(old, new)``: each old bin's shares for the two sorted new centres around it, which keep its mean."""
    return np.column_stack([np.interp(old, new, one_hot) for one_hot in np.eye(len(new))])
