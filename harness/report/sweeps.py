"""Score and cost against a setting that was run at several values."""

import math
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from harness.records.labels import BUDGET_OPTIONS, format_value, get_labels
from harness.report.paired import estimate_mean
from harness.report.palette import Palette
from harness.report.panels import (
    DELAYED_ALPHA,
    GUIDE_LINE,
    MAX_FIGURE_ROWS,
    add_delayed_legend_entry,
    format_memory_label,
)
from harness.report.rows import Row, split_numbers
from harness.report.style import LineStyle, assign_styles, escape_text
from harness.report.summary import Section, group_by
from harness.report.verdicts import Audit, Variance

_MAX_TICK_COUNT = 7
# Score, time, memory and work.
_RUN_PANEL_COUNT = 4


@dataclass(frozen=True)
class Series:
    """Rows that differ only in the swept setting, as (value, row) pairs."""

    label: str
    style: LineStyle
    points: list[tuple[Any, Row]]


@dataclass(frozen=True)
class Sweep:
    setting: str
    series: list[Series]
    # The number of series before the limit of MAX_FIGURE_ROWS.
    series_count: int
    # The audit's measurements of the rows, if the setting is a budget.
    variances: dict[Row, Variance]

    @property
    def variance_models(self) -> list[str]:
        """Each has a panel of its own, since variances at different weights are not comparable."""
        return sorted({variance.model for variance in self.variances.values()})

    @property
    def panel_count(self) -> int:
        return _RUN_PANEL_COUNT + len(self.variance_models)

    @property
    def caption(self) -> str:
        caption = (
            f"Score and cost against {self.setting}: means over seeds, in bands of their 95% "
            "confidence intervals."
        )
        if self.variances:
            caption += (
                " The variance is the audit's: that of a step's gradient from neighbour sampling, "
                "at shared trained weights, over the full gradient's squared norm."
            )
        shown = f" It shows the best {len(self.series)} of {self.series_count} lines."
        return caption + shown * (len(self.series) < self.series_count)


def find_sweeps(section: Section, audit: Audit | None = None) -> list[Sweep]:
    """A sweep for each requested setting, except the layer, that has a series of several values."""
    rows = [row for row in section.rows if row.is_scored]
    identities = (row.representative.identity for row in rows)
    names = {name for each in identities for name in (*each.settings, *each.protocol)} - {"layer"}
    sweeps = (_build_sweep(name, rows, audit or Audit()) for name in sorted(names))
    return [sweep for sweep in sweeps if sweep.series]


def draw_sweep(panels: list[Axes], sweep: Sweep, section: Section, palette: Palette) -> None:
    """Draws score, time, memory, work and any variances on `sweep.panel_count` axes."""
    location = "host" if section.identity.hardware.device == "cpu" else "device"
    work = "edges" if sweep.setting == "nodes_per_step" else "nodes"
    measurements = {
        "test_score": f"Test {section.identity.metric} (%)",
        "time_to_convergence_s": "Time to convergence (s)",
        section.get_memory_measurement(location): format_memory_label(section, location),
        f"{work}_per_step": f"{work.capitalize()} a step",
    }
    for axes, (measurement, label) in zip(panels, measurements.items(), strict=False):
        positions = _set_x_axis(axes, sweep)
        for series in sweep.series:
            _draw_series(axes, series, measurement, positions, palette)
        axes.set_ylabel(fill(escape_text(label), 24))
        if measurement != "test_score":
            axes.set_ylim(bottom=0)
    for axes, model in zip(panels[_RUN_PANEL_COUNT:], sweep.variance_models, strict=True):
        _draw_variances(axes, sweep, model, palette)
    # With several exact baselines, as for several layers, a line would not say whose it is.
    swept = {row.label for series in sweep.series for _, row in series.points}
    exact = {row.exact for series in sweep.series for _, row in series.points}
    if len(exact) == 1 and (reference := exact.pop()) and reference.label not in swept:
        score = reference.get_mean("test_score")
        panels[0].axhline(score, **GUIDE_LINE, linestyle=(0, (6, 3)), label="exact training")


def _build_sweep(setting: str, rows: list[Row], audit: Audit) -> Sweep:
    # Tuning chooses other settings for each row, so tuned rows form a series only over a budget.
    rows = [row for row in rows if setting in BUDGET_OPTIONS or not row.tuning]
    labels = get_labels([row.representative for row in rows], ignore=[setting])
    series_labels = {
        row: f"{row.method} (tuned, {row.layer})" if row.tuning else label
        for row, label in zip(rows, labels, strict=True)
    }
    groups = {}
    for label, group in group_by(rows, series_labels.__getitem__).items():
        points = [(value, row) for row in group for value in _get_setting(row, setting)]
        if len({format_value(value) for value, _ in points}) > 1:
            groups[label] = points
    by_score = sorted(groups, key=lambda g: -max(r.get_mean("valid_score") for _, r in groups[g]))
    selected = set(by_score[:MAX_FIGURE_ROWS])
    styles = assign_styles((groups[g][0][1].method, g) for g in groups if g in selected)
    series = [Series(label, style, groups[label]) for label, style in styles.items()]
    shown = (row for each in series for _, row in each.points if setting in BUDGET_OPTIONS)
    variances = {row: variance for row in shown if (variance := audit.get_variance(row))}
    return Sweep(setting, series, len(groups), variances)


def _get_setting(row: Row, name: str) -> list[Any]:
    """The setting's value in a list, which is empty if the row has no such setting or budget."""
    run = row.representative
    for values in (run.identity.settings, run.identity.protocol, run.settings, run.protocol):
        if name in values and not (name in BUDGET_OPTIONS and values[name] is None):
            return [values[name]]
    return []


def _set_x_axis(axes: Axes, sweep: Sweep) -> dict[str, float]:
    """Returns each formatted value's position. Values other than numbers are evenly spaced."""
    values = {format_value(value): value for each in sweep.series for value, _ in each.points}
    labels = sorted(values, key=lambda label: split_numbers(f"={label}"))
    axes.set_xlabel(escape_text(sweep.setting))
    positions = {label: float(index) for index, label in enumerate(labels)}
    if all(type(value) in (int, float) and math.isfinite(value) for value in values.values()):
        positions = values
        low, high = min(values.values()), max(values.values())
        if low > 0 and high >= 4 * low:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
    ticks = labels[:: math.ceil(len(labels) / _MAX_TICK_COUNT)]
    axes.set_xticks([positions[tick] for tick in ticks], map(escape_text, ticks))
    if len(" ".join(ticks)) > 28:
        axes.tick_params(axis="x", labelrotation=35)
    return positions


def _draw_variances(axes: Axes, sweep: Sweep, model: str, palette: Palette) -> None:
    positions = _set_x_axis(axes, sweep)
    variances = {row: each for row, each in sweep.variances.items() if each.model == model}
    for series in sweep.series:
        points = [
            (positions[format_value(value)], *variances[row][1:])
            for value, row in series.points
            if row in variances
        ]
        if points:
            x, value, low, high = np.array(sorted(points)).T
            style, gid = series.style, palette.get_gid([row for _, row in series.points])
            axes.fill_between(x, low, high, fc=style.colour, alpha=0.15, lw=0, gid=gid)
            axes.plot(x, value, **style.line, ms=4, gid=gid, label=escape_text(series.label))
    # A sampler that keeps whole neighbourhoods has no variance, which a log scale cannot show.
    if all(each.low > 0 for each in variances.values()):
        axes.set_yscale("log")
    axes.set_ylabel(fill(escape_text(f"Sampling variance ({model})"), 24))


def _draw_series(
    axes: Axes, series: Series, measurement: str, positions: dict[str, float], palette: Palette
) -> None:
    points = sorted(series.points, key=lambda point: positions[format_value(point[0])])
    rows = [row for _, row in points]
    x = np.array([positions[format_value(value)] for value, _ in points])
    estimates = [estimate_mean(row.get_values(measurement).values()) for row in rows]
    mean, margin = np.array([(each.mean, each.margin) for each in estimates]).T
    delayed = np.array([row.is_delayed and measurement.endswith("_s") for row in rows])
    style, gid = series.style, palette.get_gid(rows)
    if delayed.any():
        axes.plot(x[delayed], mean[delayed], **style.point, ms=4, alpha=DELAYED_ALPHA, gid=gid)
        add_delayed_legend_entry(axes)
    x, mean, margin = x[~delayed], mean[~delayed], margin[~delayed]
    axes.fill_between(x, mean - margin, mean + margin, fc=style.colour, alpha=0.15, lw=0, gid=gid)
    axes.plot(x, mean, **style.line, ms=4, gid=gid, label=escape_text(series.label))
