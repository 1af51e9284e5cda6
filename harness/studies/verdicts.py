"""The rules by which a figure reproduces and a claim holds. docs/reproduce.md states them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from harness.report.paired import estimate_difference

MIN_SCORE_SEEDS, MIN_CLAIM_PAIRS = 10, 5
MIN_TOLERANCE = 1.0
TOO_FEW_SEEDS = "too few seeds"


def get_tolerance(published_sd: float | None) -> float:
    return max(MIN_TOLERANCE, 2 * (published_sd or 0))


def judge_score(scores: Sequence[float], published: float, sd: float | None) -> str:
    if len(scores) < MIN_SCORE_SEEDS:
        return TOO_FEW_SEEDS
    gap = round(fmean(scores) - published, 4)  # scores are kept in single precision
    return "reproduced" if abs(gap) <= get_tolerance(sd) else "higher" if gap > 0 else "lower"


class Comparison(NamedTuple):
    """The mean of a - b with its interval, or for a cost of a / b."""

    verdict: str
    pairs: int
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan


def get_default_margin(relation: str, is_cost: bool) -> float:
    if relation == "matches":
        return 1.25 if is_cost else MIN_TOLERANCE
    return 1.0 if is_cost else 0.0


def compare_paired(
    a: Mapping[int, float], b: Mapping[int, float], relation: str, margin: float, is_cost: bool
) -> Comparison:
    """Student's interval on the differences of the values that share a seed."""
    transform, invert = (_compute_log, math.exp) if is_cost else (float, float)
    if not (seeds := sorted(a.keys() & b.keys())):
        return Comparison(TOO_FEW_SEEDS, 0)
    first, second = ({seed: transform(side[seed]) for seed in seeds} for side in (a, b))
    gap = estimate_difference(first, second)
    if len(seeds) < MIN_CLAIM_PAIRS:
        return Comparison(TOO_FEW_SEEDS, len(seeds), invert(gap.mean))
    low, high, threshold = gap.mean - gap.margin, gap.mean + gap.margin, transform(margin)
    start, end = {
        "above": (threshold, math.inf),
        "below": (-math.inf, threshold),
        "matches": (-threshold, threshold),
    }[relation]
    if start < low and high < end:
        verdict = "holds"
    else:
        verdict = "fails" if high <= start or low >= end else "inconclusive"
    return Comparison(verdict, len(seeds), invert(gap.mean), invert(low), invert(high))


def _compute_log(cost: float) -> float:
    return math.log(max(cost, 1e-9))  # a tiny run's memory can measure as 0
