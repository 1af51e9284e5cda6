"""The kinds of plot that show one section on one pair of axes."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from harness.report.columns import format_seconds
from harness.report.paired import compute_mean
from harness.report.palette import Palette
from harness.report.rows import Row
from harness.report.scales import MARKER_ZORDER, find_in_range, set_log_scale, set_score_scale
from harness.report.style import escape_text
from harness.report.summary import Section

# A figure with more rows is illegible, and slow to draw.
MAX_FIGURE_ROWS = 30
GUIDE_COLOUR = "#777777"
GUIDE_LINE: dict[str, Any] = {"color": GUIDE_COLOUR, "linewidth": 0.8}
DELAYED_ALPHA = 0.3
DELAYED_LABEL = "faint: CPU contention"

_PHASES = {
    "prepare": ("prepare_s", "#2B2B2B"),
    "sample": ("sample_s", "#DDAA33"),
    "compute": ("compute_s", "#6F8FB5"),
    "evaluate": ("eval_s", "#DADADA"),
}
_CALLOUT = {
    "arrowstyle": "-",
    "color": GUIDE_COLOUR,
    "linewidth": 0.4,
    "relpos": (1, 0.5),
    "shrinkA": 0,
}
_CURVE_POINT_COUNT = 28
_MIN_COST = 1e-3
# The first validations are near chance, so the axis starts this far below the lowest final score.
_CURVE_SCORE_RANGE = 4


@dataclass(frozen=True)
class PanelKind:
    name: str
    caption: str
    draw: Callable[[Axes, Section, Palette], None]
    # The measurement that a row must have to appear.
    get_measurement: Callable[[Section], str]
    # Whether the rows are named on the y axis instead of in a legend.
    has_row_axis: bool = False
    has_lines: bool = False

    def filter_rows(self, section: Section) -> Section:
        measurement = self.get_measurement(section)
        return replace(section, rows=[row for row in section.rows if row.get_values(measurement)])

    def get_height(self, section: Section) -> float:
        """In inches."""
        return 0.75 + 0.15 * len(section.rows) if self.has_row_axis else 2.5


def limit_rows(section: Section) -> Section:
    """At most MAX_FIGURE_ROWS scored rows: each method's best on validation, then its next best."""
    counts: Counter[str] = Counter()
    ranks = {}
    scored = [row for row in section.rows if row.is_scored]
    for row in sorted(scored, key=lambda row: -row.get_mean("valid_score")):
        ranks[row] = counts[row.method]
        counts[row.method] += 1
    selected = set(sorted(ranks, key=ranks.__getitem__)[:MAX_FIGURE_ROWS])
    return replace(section, rows=[row for row in scored if row in selected])


def find_pareto_front(points: list[tuple[float, float]]) -> list[int]:
    """The indices of the undominated (cost, score) points, by ascending cost."""
    front: list[int] = []
    for index in sorted(range(len(points)), key=lambda i: (points[i][0], -points[i][1])):
        if not front or points[index][1] > points[front[-1]][1]:
            front.append(index)
    return front


def compute_curve_band(row: Row) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times, and the mean and standard deviation over seeds of the best validation score so far.

    The times start when every seed has a score, and end with the median seed.
    """
    results = row.timed_results.values()
    curves = [np.array([each.curve.seconds, each.curve.valid_score], float) for each in results]
    curves = [finite for each in curves if (finite := each[:, np.isfinite(each).all(0)]).size]
    if not curves:
        return np.empty(0), np.empty(0), np.empty(0)
    start = max(_MIN_COST / 1000, *(curve[0, 0] for curve in curves))
    stop = max(start, np.median([curve[0, -1] for curve in curves]))
    times = np.geomspace(start, stop, _CURVE_POINT_COUNT)
    scores = np.array([np.interp(times, x, np.maximum.accumulate(y)) for x, y in curves])
    return times, scores.mean(0), scores.std(0, ddof=min(1, len(curves) - 1))


def _draw_trade_off(location: str | None, axes: Axes, section: Section, palette: Palette) -> None:
    """Test score against the memory at `location`, or against time if that is None."""
    rows = section.rows
    if location:
        costs = np.array([row.get_max(section.get_memory_measurement(location)) for row in rows])
        axes.set_xlabel(format_memory_label(section, location))
    else:
        costs = np.array([row.get_mean("time_to_convergence_s") for row in rows])
        axes.set_xlabel("Time to convergence (s)")
    axes.set_ylabel(escape_text(f"Test {section.identity.metric} (%)"))
    costs = costs.clip(_MIN_COST)
    scores = np.array([row.get_mean("test_score") for row in rows])
    spreads = np.nan_to_num([row.get_sd("test_score") for row in rows])
    in_range, ratio = find_in_range(scores), max(costs.max() / costs.min(), 2)
    set_log_scale(axes, costs.min() / ratio**0.3, costs.min() * ratio**1.08)
    low, high = (scores - spreads)[in_range].min(), (scores + spreads)[in_range].max()
    outliers = np.column_stack([costs, scores])[~in_range]
    heights = np.where(in_range, scores, set_score_scale(axes, low, high, outliers))
    delayed = np.array([row.is_delayed and not location for row in rows])
    for index, row in enumerate(rows):
        style, gid = palette.get_style(row), palette.get_gid([row])
        x, y, alpha = costs[index], heights[index], DELAYED_ALPHA if delayed[index] else 1
        if spread := spreads[index] * in_range[index]:
            bar = [y - spread, y + spread]
            axes.plot([x, x], bar, color=style.colour, linewidth=0.7, alpha=alpha / 2, gid=gid)
        axes.plot(x, y, **style.point, markersize=5, alpha=alpha, gid=gid, zorder=MARKER_ZORDER)
    if spreads[in_range].any():
        axes.plot([], [], "|", color=GUIDE_COLOUR, ms=7, mew=0.7, label="± 1 s.d. over seeds")
    if delayed.any():
        add_delayed_legend_entry(axes)
    _draw_constant(axes, section, "test_score", low)
    ranked = np.flatnonzero(~delayed & [row.beats_constant is not False for row in rows])
    front = ranked[find_pareto_front([(costs[i], scores[i]) for i in ranked])]
    if front.size:
        steps = [*costs[front], axes.get_xlim()[1]], [*heights[front], heights[front[-1]]]
        axes.plot(*steps, drawstyle="steps-post", **GUIDE_LINE, zorder=2.3, label="Pareto front")
    labelled = front[in_range[front]]
    _annotate_points(axes, [(rows[i].overview_label, costs[i], scores[i]) for i in labelled])


def format_memory_label(section: Section, location: str) -> str:
    return f"{'Training' if section.has_training_peak else 'Whole-run'} {location} memory (MiB)"


def add_delayed_legend_entry(axes: Axes) -> None:
    axes.plot([], [], "o", color="black", alpha=DELAYED_ALPHA, ms=4, label=DELAYED_LABEL)


def _draw_constant(axes: Axes, section: Section, score: str, low: float) -> None:
    """A line for the constant predictor, or its score as text if it is below `low`."""
    constant = compute_mean(section.get_constant_scores(score))
    if constant >= low:
        axes.set_ylim(top=max(axes.get_ylim()[1], constant + 0.1 * (constant - low)))
        axes.axhline(constant, **GUIDE_LINE, linestyle=":", label="constant predictor")
    elif not math.isnan(constant):
        text = f"constant predictor: {constant:.1f}"
        axes.text(0.01, 1, text, transform=axes.transAxes, va="top", size=6, color="#555555")


def _annotate_points(axes: Axes, points: list[tuple[str, float, float]]) -> None:
    """Labels the points of a Pareto front on their left, where no other point can be."""
    (left, right), (bottom, top) = np.log(axes.get_xlim()), axes.get_ylim()
    label_y = -math.inf
    for label, x, y in points:
        axes_x, axes_y = (math.log(x) - left) / (right - left), (y - bottom) / (top - bottom)
        label_y = max(axes_y + 0.03, label_y + 0.06)
        # A character is about 1/42 of the width. Labels that do not fit are only in the legend.
        if len(label) / 42 < axes_x - 0.02 and label_y < 0.94:
            axes.annotate(
                escape_text(label),
                (x, y),
                (axes_x - 0.025, label_y),
                textcoords="axes fraction",
                ha="right",
                va="center",
                size=6.5,
                bbox={"color": "white", "alpha": 0.7, "pad": 0, "linewidth": 0},
                arrowprops=_CALLOUT if label_y > axes_y + 0.05 else None,
            ).set_in_layout(False)


def _draw_curves(axes: Axes, section: Section, palette: Palette) -> None:
    axes.set_xlabel("Preparation and training (s)")
    axes.set_ylabel(escape_text(f"Best validation {section.identity.metric} (%)"))
    axes.axhline(section.target, **GUIDE_LINE, linestyle=(0, (6, 3)), label="target")
    bands = [(row, *band) for row in section.rows if (band := compute_curve_band(row))[0].size]
    if not bands:
        return
    rows, *arrays = zip(*bands, strict=True)
    times, means, spreads = map(np.array, arrays)
    ends = np.column_stack([times[:, -1], means[:, -1]])
    leading = find_in_range(ends[:, 1])
    low = max(means[leading].min(), ends[leading, 1].min() - _CURVE_SCORE_RANGE)
    low = min(low, section.target)
    in_range = ends[:, 1] >= low
    first = min(times[means >= low].min(), ends[:, 0].min())
    set_log_scale(axes, first / max(times.max() / first, 2) ** 0.2, times.max() * 1.2)
    strip_y = set_score_scale(axes, low, max(means.max(), section.target), ends[~in_range])
    _draw_constant(axes, section, "valid_score", low)
    for index, (row, x, mean, sd) in enumerate(zip(rows, times, means, spreads, strict=True)):
        style, gid = palette.get_style(row), palette.get_gid([row])
        common: dict[str, Any] = {"gid": gid, "alpha": DELAYED_ALPHA if row.is_delayed else 1}
        if in_range[index]:
            axes.fill_between(x, mean - sd, mean + sd, fc=style.colour, alpha=0.1, lw=0, gid=gid)
            axes.plot(x, mean, **style.line, **common, markevery=[], linewidth=1)
        y = mean[-1] if in_range[index] else strip_y
        axes.plot(x[-1], y, **style.point, **common, markersize=4, zorder=MARKER_ZORDER)
    if any(row.is_delayed for row in rows):
        add_delayed_legend_entry(axes)


def _draw_breakdown(axes: Axes, section: Section, palette: Palette) -> None:
    rows = sorted(section.rows, key=lambda row: (row.is_delayed, row.get_mean("total_s")))
    colours = [colour for _, colour in _PHASES.values()]
    for index, row in enumerate(rows):
        seconds = np.array([row.get_mean(measurement) for measurement, _ in _PHASES.values()])
        percentages = 100 * seconds / (seconds.sum() or 1)
        spans = list(zip(percentages.cumsum() - percentages, percentages, strict=True))
        common: dict[str, Any] = {
            "gid": palette.get_gid([row]),
            "alpha": DELAYED_ALPHA if row.is_delayed else 1,
        }
        axes.broken_barh(spans, (index - 0.37, 0.74), facecolors=colours, **common)
        axes.plot(-5, index, **palette.get_style(row).point, markersize=4, **common)
        axes.text(102, index, f"{format_seconds(seconds.sum())} s", va="center", size=6.5, **common)
    for phase, (_, colour) in _PHASES.items():
        axes.fill([], [], color=colour, label=phase)
    if rows[-1].is_delayed:
        add_delayed_legend_entry(axes)
    labels = [escape_text(_shorten_label(row.overview_label)) for row in rows]
    axes.set_yticks(range(len(rows)), labels, size=7)
    axes.set(xlim=(-10, 125), ylim=(len(rows) - 0.4, -0.6), xticks=[0, 50, 100])
    axes.set_xlabel("Share of a run (%)", x=60 / 135)
    axes.tick_params(axis="y", length=0, pad=1)
    axes.grid(False)
    axes.spines["left"].set_visible(False)
    axes.spines["bottom"].set_bounds(0, 100)


def _shorten_label(label: str) -> str:
    """Removes the names of the settings first, and then the middle."""
    label = label if len(label) <= 28 else re.sub(r"(?<=[( ])\w+=", "", label)
    return label if len(label) <= 28 else f"{label[:11]}…{label[-16:]}"


def _make_trade_off_kind(name: str, quantity: str, location: str | None) -> PanelKind:
    def get_measurement(section: Section) -> str:
        return section.get_memory_measurement(location) if location else "time_to_convergence_s"

    caption = (
        f"Test score against {quantity}. Bars are ± one standard deviation over seeds. The grey "
        "line is the Pareto front of the means."
    )
    return PanelKind(name, caption, partial(_draw_trade_off, location), get_measurement)


PANEL_KINDS = [
    _make_trade_off_kind("accuracy-time", "time to convergence", None),
    _make_trade_off_kind("accuracy-host-memory", "peak host memory", "host"),
    _make_trade_off_kind("accuracy-device-memory", "peak device memory", "device"),
    PanelKind(
        "validation-curves",
        "The best validation score so far: the mean of the seeds, in a band of ± one standard "
        "deviation. The grey dashes mark the target.",
        _draw_curves,
        lambda section: "valid_score",
        has_lines=True,
    ),
    PanelKind(
        "time-breakdown",
        "The share of each phase, and the mean time of a whole run.",
        _draw_breakdown,
        lambda section: "total_s",
        has_row_axis=True,
    ),
]
