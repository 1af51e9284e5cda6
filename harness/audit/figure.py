"""The figure of error against cost."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from pandas import DataFrame

from harness.audit.text import format_dataset_title
from harness.report.style import LineStyle, assign_styles, escape_text

# Smaller errors, in percent, are drawn on a linear scale so that exact methods show.
_LINEAR_BELOW = 1.0


def plot_error_against_cost(frame: DataFrame) -> Figure:
    """One row of panels per data set. A method's other settings are hollow."""
    styles = assign_styles((name, name) for name in frame["method"])
    datasets = frame.groupby("dataset", sort=False)
    figure = Figure(figsize=(11.5, 0.4 + 4.4 * len(datasets)), layout="constrained")
    grid = figure.subplots(len(datasets), 2, squeeze=False, sharex="row")
    for panels, (_, rows) in zip(grid, datasets, strict=True):
        cost, is_variant = (
            rows["nodes_per_step"] + rows["edges_per_step"],
            rows["label"] != rows.groupby("method")["label"].transform("first"),
        )
        for axes, name in zip(panels, ("logit", "gradient"), strict=True):
            error = 100 * (rows[f"{name}_bias"] ** 2 + rows[f"{name}_variance"]) ** 0.5
            # A marker grows with the number that will be drawn on top of it, so that all show.
            covered = cost.groupby([cost.round(), error.round(1)], dropna=False).cumcount(False)
            points = zip(rows["method"], cost, error, is_variant, covered, strict=True)
            for method, x, y, hollow, later in points:
                axes.plot(x, y, **_get_marker_style(styles[method], hollow) | {"ms": 8 + 5 * later})
            axes.set_xscale("log")
            axes.set_yscale("symlog", linthresh=_LINEAR_BELOW, linscale=0.4)
            axes.set_ylim(-0.3 * _LINEAR_BELOW, 2 * max(_LINEAR_BELOW, error.max()))
            axes.yaxis.set_major_formatter("{x:,.0f}")
            axes.set_title(
                escape_text(f"{name.capitalize()} error on {format_dataset_title(rows)}"),
                loc="left",
            )
            axes.set_xlabel("Nodes and edges touched a step")
            axes.set_ylabel("Root mean square error (% of full batch)")
            axes.grid(color="#E5E5E5")
            axes.spines[["top", "right"]].set_visible(False)
    handles = [
        Line2D([], [], label=escape_text(name), **_get_marker_style(style))
        for name, style in styles.items()
    ]
    if (frame.groupby(["method", "dataset"])["label"].nunique() > 1).any():
        handles.append(
            Line2D(
                [],
                [],
                label="hollow: other settings",
                **_get_marker_style(LineStyle("grey", "o", 0), True),
            )
        )
    figure.legend(handles=handles, loc="outside right upper", frameon=False)
    return figure


def _get_marker_style(style: LineStyle, hollow: bool = False) -> dict:
    return style.point | {"fillstyle": "none" if hollow else "full", "ms": 8, "mew": 1.3}
