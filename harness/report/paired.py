"""Confidence intervals over seeds, and differences between two rows paired by seed."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean

from scipy.special import stdtrit

FALSE_ALARM_RATE = 0.05
MIN_SEED_COUNT = 3
ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Estimate:
    mean: float
    # The half-width of the confidence interval. NaN with fewer than MIN_SEED_COUNT values.
    margin: float

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.margin)

    @property
    def is_significant(self) -> bool:
        return abs(self.mean) > self.margin + ROUNDING_TOLERANCE

    @property
    def is_within_noise(self) -> bool:
        return self.has_interval and not self.is_significant


def compute_mean(values: Collection[float]) -> float:
    return fmean(values) if values else math.nan


def compute_sd(values: Collection[float]) -> float:
    """The sample standard deviation. statistics.stdev computes with fractions, which is slow."""
    if len(values) < 2:
        return math.nan
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def estimate_mean(values: Collection[float], comparison_count: int = 1) -> Estimate:
    """A t interval. The false-alarm rate is divided by `comparison_count` (Bonferroni)."""
    if len(values) < MIN_SEED_COUNT:
        return Estimate(compute_mean(values), math.nan)
    quantile = stdtrit(len(values) - 1, 1 - FALSE_ALARM_RATE / (2 * comparison_count))
    return Estimate(fmean(values), float(quantile) * compute_sd(values) / math.sqrt(len(values)))


def estimate_difference(
    first: Mapping[int, float], second: Mapping[int, float], comparison_count: int = 1
) -> Estimate:
    """`first` minus `second` over their shared seeds; with none, the difference of their means."""
    if differences := [first[seed] - second[seed] for seed in first if seed in second]:
        return estimate_mean(differences, comparison_count)
    return Estimate(compute_mean(first.values()) - compute_mean(second.values()), math.nan)
