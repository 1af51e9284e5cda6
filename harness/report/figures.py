"""Assembles panels into figures, and converts figures to SVG for the page."""

import io
import math
import re
from collections.abc import Iterator
from functools import cache
from itertools import batched
from textwrap import fill

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from harness.report.columns import UNCONVERGED_MARK
from harness.report.palette import Palette
from harness.report.panels import PANEL_KINDS, PanelKind, limit_rows
from harness.report.rows import Row
from harness.report.style import LineStyle, escape_text, freeze_layout, use_paper_style
from harness.report.summary import Section
from harness.report.sweeps import Sweep, draw_sweep
from harness.report.titles import get_short_titles

_MAX_PANEL_COUNT = 6
# In inches, by the number of panels in a row: one column of a paper, or its full width.
_WIDTHS = {1: 3.5, 2: 7.0, 3: 7.5}


def build_combined_figures(
    sections: list[Section], palette: Palette
) -> Iterator[tuple[str, Figure]]:
    """Each kind of figure with one panel per section, and its file's stem."""
    titled = list(zip(map(limit_rows, sections), get_short_titles(sections), strict=True))
    for kind in PANEL_KINDS:
        panels = [
            (shown, title) for each, title in titled if (shown := kind.filter_rows(each)).rows
        ]
        for number, group in enumerate(batched(panels, _MAX_PANEL_COUNT), 1):
            yield kind.name + f"-{number}" * (number > 1), build_figure(kind, [*group], palette)


@use_paper_style()
def build_figure(
    kind: PanelKind, panels: list[tuple[Section, str]], palette: Palette, legend: bool = True
) -> Figure:
    """One panel for each (section, title). With `legend=False`, the legend omits the rows."""
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    width = _WIDTHS[column_count] + 0.6 * column_count * (kind.has_row_axis and column_count > 2)
    titles = [_wrap_title(title, width / column_count) for _, title in panels]
    height = max(kind.get_height(section) for section, _ in panels)
    height += 0.15 * max(title.count("\n") for title in titles)
    figure = Figure(figsize=(width, row_count * height))
    for index, ((section, _), title) in enumerate(zip(panels, titles, strict=True), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        kind.draw(axes, section, palette)
        axes.set_title(title)
    if kind.has_row_axis:
        _add_legend(figure, [])
    elif legend:
        rows = [row for section, _ in panels for row in section.rows]
        _add_legend(figure, _build_row_handles(rows, palette, kind.has_lines))
    return figure


@use_paper_style()
def build_sweep_figure(sweep: Sweep, section: Section, title: str, palette: Palette) -> Figure:
    column_count, width = (2, 5.2) if sweep.panel_count <= 4 else (3, _WIDTHS[3])
    row_count = math.ceil(sweep.panel_count / column_count)
    figure = Figure(figsize=(width, 1.95 * row_count))
    panels = [figure.add_subplot(row_count, column_count, i + 1) for i in range(sweep.panel_count)]
    draw_sweep(panels, sweep, section, palette)
    figure.suptitle(_wrap_title(title, width), x=0.01, ha="left", size=9)
    _add_legend(figure, [])
    return figure


@cache
def render_swatch(style: LineStyle) -> str:
    figure = Figure(figsize=(0.36, 0.14))
    figure.add_artist(Line2D([0, 0.5, 1], [0.5] * 3, markevery=[1], lw=1.2, **style.line))
    return render_svg(figure)


@use_paper_style()
def render_svg(figure: Figure) -> str:
    """The figure as an inline element, with its text as text."""
    freeze_layout(figure)
    buffer = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=no_metadata, transparent=True)
    # Matplotlib's style sheet would apply to the whole page, so report.css replaces it.
    text = re.sub(r"(?s)<defs>\s*<style.*?</defs>", "", buffer.getvalue(), count=1)
    return re.sub(r"\s*(<[^>]*>)\s*", lambda tag: _minify_tag(tag[1]), text[text.index("<svg") :])


def _wrap_title(title: str, inches: float) -> str:
    return "\n".join(map(escape_text, fill(title, int(13 * inches) - 6).splitlines()))


def _build_row_handles(rows: list[Row], palette: Palette, has_lines: bool) -> list[Artist]:
    styles = {row.overview_label: palette.get_style(row) for row in rows}
    unconverged = {row.overview_label for row in rows if row.unconverged_count}
    handles: list[Artist] = []
    for label in sorted(styles, key=palette.indices.__getitem__):
        text = escape_text(label) + UNCONVERGED_MARK * (label in unconverged)
        style = styles[label].line if has_lines else styles[label].point
        handles.append(Line2D([], [], label=text, **style))
    if unconverged:
        handles.append(Line2D([], [], ls="none", label=f"{UNCONVERGED_MARK} stopped by a limit"))
    return handles


def _add_legend(figure: Figure, row_handles: list[Artist]) -> None:
    """Extends the figure downwards by a legend of `row_handles` and the labelled artists."""
    labelled = (each for axes in figure.axes for each in axes.get_legend_handles_labels()[0])
    handles = [*row_handles, *{each.get_label(): each for each in labelled}.values()]
    max_length = max(len(str(each.get_label())) for each in handles)
    width, height = figure.get_size_inches()
    entry_width = 0.38 + 0.056 * max_length
    line_count = math.ceil(len(handles) / max(1, int(width / entry_width)))
    column_count = math.ceil(len(handles) / line_count)
    figure.set_size_inches(max(width, entry_width), height + 0.1 + 0.14 * line_count)
    spacing = {"columnspacing": 1, "handletextpad": 0.4, "labelspacing": 0.4}
    figure.legend(
        handles=handles, loc="outside lower center", ncols=column_count, fontsize=7, **spacing
    )


def _minify_tag(tag: str) -> str:
    """Shrinks a tag to about a third. A user's text is never inside one."""
    tag = re.sub(r'<g id="row-([\d_]+)"', r'<g data-row="\1"', tag)
    tag = re.sub(r'<g id="[^"]*"| xmlns[:\w]*="[^"]*"', lambda m: "<g" * m[0].startswith("<"), tag)
    tag = re.sub(r"font-family: [^;\"]*;?| transform=\"rotate\(-0 [^\"]*\"", "", tag)
    tag = re.sub(r"\d+\.\d{3,}", lambda number: f"{round(float(number[0]), 1):g}", tag)
    return re.sub(r"\s+", " ", tag)
