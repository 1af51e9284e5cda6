"""A view as a figure: one panel for each data set and quantity."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from harness.records.labels import format_value
from harness.report.style import LineStyle, assign_styles, escape_text, use_paper_style
from harness.studies.configurations import Configuration, label_view_rows
from harness.studies.quantities import QUANTITIES
from harness.studies.study import View

WIDTH = 6.8
# An axis is logarithmic where its values span this factor.
MIN_LOG_SPAN = 8
# Scores span at least this many points, so that a tenth of one does not look like a gap.
MIN_SCORE_SPAN = 3
# How far each variant of a method moves from its colour, to black if negative and else to white.
SHADES = (0, -0.5, 0.45, -0.75, 0.25, -0.3)

Rows = list[tuple[str, Configuration]]


@use_paper_style()
def draw_view(view: View, configurations: list[Configuration]) -> Figure | None:
    """None if nothing that it shows has run."""
    rows = [row for row in label_view_rows(configurations, view) if row[1].get_values("test_score")]
    if not rows:
        return None
    styles = assign_styles((config.fields["method"], label) for label, config in rows)
    styles = _shade_variants(styles) if view.x else styles
    panel_rows: dict[str, Rows] = defaultdict(list)
    shared_title = "synthetic graphs" * all(config.synthetic for _, config in rows)
    for label, config in rows:
        panel_rows[shared_title if view.x == "homophily" else config.dataset_label].append(
            (label, config)
        )
    shape = (len(view.y), len(panel_rows)) if len(panel_rows) > 1 else (1, len(view.y))
    width = WIDTH if shape[1] > 1 else 0.65 * WIDTH
    height = 2.1 if view.x else 0.8 + 0.2 * len(styles)
    figure = Figure(figsize=(width, 0.3 + 0.45 * bool(view.x) + height * shape[0]))
    panels = figure.subplots(*shape, squeeze=False, sharey=not view.x)
    for axes, (y, (title, group)) in zip(
        panels.flat, product(view.y, panel_rows.items()), strict=True
    ):
        axes.set_title(escape_text(title))
        if view.x == "homophily" and not shared_title:
            _plot_graphs(axes, group, y, styles)
        elif view.x:
            (_plot_curves if view.is_curve else _plot_lines)(axes, group, view.x, y, styles)
            axes.set_ylabel(QUANTITIES[y].heading)
        else:
            _plot_dots(axes, group, y, styles)
    if view.x:
        handles = [panels[0, 0].plot([], [], **style.line)[0] for style in styles.values()]
        columns = min(len(styles), max(int(14 * width) // (max(map(len, styles)) + 8), 1))
        labels = list(map(escape_text, styles))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, handlelength=3)
    figure.suptitle(escape_text(view.title))
    return figure


def _shade_variants(styles: dict[str, LineStyle]) -> dict[str, LineStyle]:
    """Where lines cross, dashes alone do not tell a method's variants apart."""
    shades = {style.colour: cycle(SHADES) for style in styles.values()}

    def apply_shade(style: LineStyle) -> LineStyle:
        shade = next(shades[style.colour])
        mixed = (1 - abs(shade)) * np.array(to_rgb(style.colour)) + max(shade, 0)
        return replace(style, colour=to_hex(tuple(mixed.clip(0, 1))))

    return {label: apply_shade(style) for label, style in styles.items()}


def _plot_dots(axes: Axes, rows: Rows, y: str, styles: dict[str, LineStyle]) -> None:
    labels = list(styles)
    for label, config in rows:
        mean, sd = _compute_mean_and_sd(config, y)
        axes.errorbar(mean, labels.index(label), xerr=sd, **styles[label].point)
    axes.set_yticks(range(len(labels)), list(map(escape_text, labels)))
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=QUANTITIES[y].heading)
    if QUANTITIES[y].is_cost:
        _choose_scale(axes, "x", [_compute_mean_and_sd(config, y)[0] for _, config in rows], 2)
    elif QUANTITIES[y].is_percent:
        axes.set_xlim(*_widen_limits(*axes.get_xlim()))


def _plot_graphs(axes: Axes, rows: Rows, y: str, styles: dict[str, LineStyle]) -> None:
    """Unrelated graphs in order of homophily. A line between them would mean nothing."""
    graphs = sorted({(config.fields["homophily"], config.dataset_label) for _, config in rows})
    for label, config in rows:
        shift = 0.5 * ((list(styles).index(label) + 0.5) / len(styles) - 0.5)
        position = graphs.index((config.fields["homophily"], config.dataset_label)) + shift
        axes.errorbar(position, *_compute_mean_and_sd(config, y), **styles[label].point)
    names = [
        f"{homophily}\n{escape_text(title)}".replace(" (", "\n(") for homophily, title in graphs
    ]
    axes.set_xticks(range(len(graphs)), names)
    axes.set(xlabel="homophily", ylabel=QUANTITIES[y].heading)


def _plot_lines(axes: Axes, rows: Rows, x: str, y: str, styles: dict[str, LineStyle]) -> None:
    points = defaultdict(list)
    for label, config in rows:
        position = (
            _compute_mean_and_sd(config, x)[0]
            if x in QUANTITIES
            else float(format_value(config.fields[x]))
        )
        points[label].append((position, *_compute_mean_and_sd(config, y)))
    for label, group in points.items():
        axes.errorbar(*np.array(sorted(group)).T, elinewidth=0.7, **styles[label].line)
    xs, ys, _ = np.concatenate(list(points.values())).T
    axes.set_xlabel(QUANTITIES[x].heading if x in QUANTITIES else escape_text(x))
    _choose_scale(axes, "x", xs, MIN_LOG_SPAN)
    if x not in QUANTITIES:
        axes.set_xticks(np.unique(xs))
        axes.set_xticks([], minor=True)
    if QUANTITIES[y].is_cost:
        _choose_scale(axes, "y", ys, MIN_LOG_SPAN)
        if axes.get_yscale() == "linear":
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    elif QUANTITIES[y].is_percent:
        axes.set_ylim(*_widen_limits(*axes.get_ylim()))


def _widen_limits(low: float, high: float) -> tuple[float, float]:
    padding = max(MIN_SCORE_SPAN - (high - low), 0) / 2
    return low - padding, high + padding


def _plot_curves(axes: Axes, rows: Rows, x: str, y: str, styles: dict[str, LineStyle]) -> None:
    """The mean over seeds with a band of one standard deviation, as far as all seeds ran."""
    maxima = []
    for index, (label, config) in enumerate(rows):
        curves = [record.result.curve for record in config.records if record.result]
        length = min(len(curve.epoch) for curve in curves)
        xs, ys = (np.array([getattr(c, name)[:length] for c in curves]) for name in (x, y))
        position, mean, sd = xs.mean(0), ys.mean(0), ys.std(0, ddof=min(len(ys) - 1, 1))
        marker_interval = max(length // 6, 1)
        marks = (index * marker_interval // len(rows), marker_interval)
        axes.plot(
            position, mean, markevery=marks, markersize=4.5, linewidth=0.9, **styles[label].line
        )
        axes.fill_between(
            position, mean - sd, mean + sd, color=styles[label].colour, alpha=0.1, lw=0
        )
        maxima.append(mean.max())
    axes.set_xlabel("Epoch" if x == "epoch" else "Training time (s)")
    if y == "valid_score":  # the first epochs would squeeze the part that differs
        axes.set_ylim(max(min(maxima) - 8, axes.get_ylim()[0]), max(maxima) + 2)
    else:
        _choose_scale(axes, "y", np.concatenate([line.get_ydata() for line in axes.lines]), 1)


def _choose_scale(
    axes: Axes, name: str, values: "np.ndarray | list[float]", min_span: float
) -> None:
    if min(values) > 0 and max(values) >= min_span * min(values):
        axes.set(**{f"{name}scale": "log"})
        axis, labels = getattr(axes, f"{name}axis"), StrMethodFormatter("{x:g}")
        wide = max(values) > 100 * min(values)
        axis.set_major_locator(LogLocator(subs=[1] if wide else [1, 2, 5]))
        axis.set_major_formatter(labels)
        axis.set_minor_formatter(NullFormatter())


def _compute_mean_and_sd(config: Configuration, quantity: str) -> tuple[float, float]:
    values = np.array(list(config.get_values(quantity).values()) or [np.nan])
    return values.mean(), values.std(ddof=min(len(values) - 1, 1))
