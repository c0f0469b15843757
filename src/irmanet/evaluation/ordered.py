"""The metrics of grades and numbers, each with what its confidence interval needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import Self

import numpy as np
from scipy import stats

from irmanet.evaluation.intervals import TAIL, Estimate
from irmanet.irma import Scheme

GRADE_METRICS, NUMBER_METRICS = ("kappa", "mae"), ("mae", "rmse", "r2")
_NO_SPREAD = 1e-12


@dataclass(frozen=True)
class Agreement:
    """A measure of how near predictions are to the truth, with its leave-one-patient-out values.

    Attributes:
        without: The measure without each patient in turn. NaN where it is then undefined.
        bounds: The least and the most that the measure can be.
    """

    value: float
    without: np.ndarray
    bounds: tuple[float, float]

    def averaged_with(self, others: Sequence[Self]) -> Self:
        """Average several models' measures on the same patients."""
        every = [self, *others]
        without = np.mean([one.without for one in every], axis=0)
        return replace(self, value=fmean(one.value for one in every), without=without)

    def interval(self) -> Estimate:
        """Return the jackknife's t interval."""
        error, degrees = self._standard_error(), len(self.without) - 1
        margin = float(stats.t.isf(TAIL, degrees)) * error if np.isfinite(error) else inf
        low, high = np.clip([self.value - margin, self.value + margin], *self.bounds).tolist()
        return Estimate(self.value, low, high)

    def change_from(self, other: Self) -> tuple[Estimate, float]:
        """Return the difference, and the p-value of its t-test."""
        change = Agreement(self.value - other.value, self.without - other.without, (-inf, inf))
        if not (error := change._standard_error()) > _NO_SPREAD:
            return change.interval(), 1.0 if np.isnan(error) or not change.value else 0.5 ** (
                len(self.without) - 1
            )
        return change.interval(), float(2 * stats.t.sf(abs(change.value) / error, len(self.without) - 1))

    def _standard_error(self) -> float:
        count = len(self.without)
        return float(np.sqrt((count - 1) * self.without.var())) if count > 1 else np.nan


def agreements(
    scheme: Scheme,
    truths: Sequence[str],
    predictions: Sequence[str],
    classes: Iterable[str] = (),
    patients: np.ndarray | None = None,
) -> dict[str, Agreement]:
    """Return those of the scheme's metrics that are defined. Kappa and R² need labels that differ.

    Args:
        classes: The model's grades. Kappa goes by rank, so a grade counts even if these images lack it.
        patients: Each image's patient, numbered from 0 without gaps.
    """
    true, said = scheme.places(truths), scheme.places(predictions)
    errors, patients = said - true, np.arange(len(true)) if patients is None else patients

    def of_means(
        formula: Callable[..., np.ndarray], *values: np.ndarray, within: tuple[float, float]
    ) -> Agreement:
        """Apply a formula to the means of some values: over all images, and without each patient."""
        sums = np.array([np.bincount(patients, one) for one in (np.ones(len(true)), *values)])
        totals = sums.sum(1, keepdims=True)
        counts, *rest = np.hstack([totals, totals - sums])
        with np.errstate(divide="ignore", invalid="ignore"):
            results = formula(*(one / counts for one in rest))
        results[~np.isfinite(results)] = np.nan
        return Agreement(float(results[0]), results[1:], within)

    found = {"mae": of_means(np.positive, abs(errors), within=(0, inf))}
    if scheme.is_regression:
        found["rmse"] = of_means(lambda square: square.clip(min=0) ** 0.5, errors**2, within=(0, inf))
        if np.ptp(true):
            scaled, misses = ((one / true.std()) for one in (true - true.mean(), errors))
            found["r2"] = of_means(_r2, misses**2, scaled, scaled**2, within=(-inf, 1))
        return found | {"bias": of_means(np.positive, errors, within=(-inf, inf))}
    grades = np.unique(np.r_[true, said, scheme.places(scheme.order or classes)])
    t, p = (grades.searchsorted(one).astype(float) for one in (true, said))
    kappa = of_means(_kappa, (t - p) ** 2, t**2 + p**2, t, p, within=(-1, 1))
    return ({} if np.isnan(kappa.value) else {"kappa": kappa}) | found


def _r2(squared_error: np.ndarray, mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    variance = mean_square - mean**2
    return 1 - squared_error / np.where(variance > _NO_SPREAD, variance, 0)


def _kappa(squared_error: np.ndarray, squares: np.ndarray, true: np.ndarray, said: np.ndarray) -> np.ndarray:
    """Quadratic kappa: one minus the squared error, as a share of that between unrelated images."""
    return 1 - squared_error / (squares - 2 * true * said)
