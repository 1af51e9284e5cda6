"""Axis scales that exclude outliers, so that the other rows stay distinguishable."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator

# The strip covers the curves that rise through it, and markers lie on the strip.
MARKER_ZORDER = 3


def set_log_scale(axes: Axes, low: float, high: float) -> None:
    axes.set(xscale="log", xlim=(low, high))
    for max_ratio, multiples in ((5, (1, 1.5, 2, 3, 5, 7)), (150, (1, 2, 5)), (math.inf, (1,))):
        if high / low < max_ratio:
            axes.xaxis.set_major_locator(LogLocator(subs=multiples, numticks=12))
            break
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())


def find_in_range(scores: np.ndarray) -> np.ndarray:
    """A mask of the scores above the first wide gap that has only a minority below it."""
    ranked = np.sort(scores)[::-1]
    for above, (upper, lower) in enumerate(pairwise(ranked), 1):
        if above > len(ranked) / 2 and upper - lower > max(3, 0.75 * (ranked[0] - upper)):
            return scores >= upper
    return np.full(len(scores), True)


def set_score_scale(axes: Axes, low: float, high: float, outliers: np.ndarray) -> float:
    """Shows `low` to `high`, over a strip for the (x, score) points in `outliers`.

    Returns the height at which to mark the outliers. The x scale must be set first.
    """
    span = max(high - low, 1)
    middle = (low + high) / 2
    edge, top, strip = middle - 0.58 * span, middle + 0.65 * span, 0.15 * span * bool(outliers.size)
    axes.set_ylim(edge - strip, top)
    ticks = np.array(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(edge, top))
    axes.yaxis.set_major_locator(FixedLocator(list(ticks[(ticks >= edge) & (ticks <= 100)])))
    if strip:
        axes.axhspan(edge - strip, edge, color="#F1F1F1", lw=0, zorder=2.2, label="off the scale")
        _annotate_scores(axes, outliers, edge - strip / 2)
    return edge - strip / 2


def _annotate_scores(axes: Axes, points: np.ndarray, height: float) -> None:
    """Writes each score to the left of its marker. Nearby points share one range."""
    left, right = axes.get_xlim()
    costs, scores = points[points[:, 0].argsort()].T
    breaks = 1 + np.flatnonzero(np.diff(np.log(costs)) > 0.25 * math.log(right / left))
    placement: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "va": "center"}
    for xs, ys in zip(np.split(costs, breaks), np.split(scores, breaks), strict=True):
        text = "–".join(dict.fromkeys(f"{y:.1f}" for y in (ys.min(), ys.max())))
        axes.annotate(text, (xs[0], height), (-5, 0), size=6.5, **placement)
