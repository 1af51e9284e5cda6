"""The columns that a table of runs can have, and how each formats a row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.report.cells import Cell
from harness.report.paired import Estimate, compute_mean
from harness.report.rows import Row, format_budget
from harness.report.summary import Section

MISSING = "–"
UNCONVERGED_MARK, CONTENTION_MARK, CONSTANT_MARK = "†", "‡", "§"
NOTABLE_EMPTY_SHARE = 0.05

type CellBuilder = Callable[[Row, Section], Cell]


@dataclass(frozen=True)
class ColumnSpec:
    heading: str
    description: str
    build_cell: CellBuilder
    # `min` or `max`, for a column whose best cell is bold.
    select_best: Callable[..., Cell] | None = None
    # Whether the column is shown when the user selects none.
    is_default: Callable[[Section], bool] = lambda section: True
    numeric: bool = True


def format_number(value: float, decimals: int) -> Cell:
    return Cell(MISSING if math.isnan(value) else f"{value:.{decimals}f}", value=value)


def format_seconds(value: float) -> Cell:
    return format_number(value, sum(value < limit for limit in (0.01, 0.1, 10, 100)))


def format_mebibytes(value: float) -> Cell:
    return format_number(value, 1 if value < 10 else 0)


def format_mean(mean: float, sd: float) -> Cell:
    cell = format_number(mean, 1)
    return cell if math.isnan(sd) else replace(cell, text=f"{cell.text} ± {sd:.1f}", spread=sd)


def format_difference(difference: Estimate, decimals: int = 1) -> Cell:
    if math.isnan(difference.mean):
        return Cell(MISSING)
    text = f"{difference.mean:+z.{decimals}f}".replace("-", "−")
    text += f" ± {difference.margin:.{decimals}f}" * difference.has_interval
    return Cell(text, value=difference.mean, spread=difference.margin)


def format_score(row: Row, score: str = "test_score") -> Cell:
    if not row.results:
        return Cell(", ".join(row.failures) or "n/a")
    is_constant = row.beats_constant is False
    mark = UNCONVERGED_MARK * bool(row.unconverged_count) + CONSTANT_MARK * is_constant
    return replace(format_mean(row.get_mean(score), row.get_sd(score)), mark=mark, tier=is_constant)


def format_seeds(row: Row) -> Cell:
    count = len(row.results)
    if not row.failures:
        return Cell(str(count or MISSING), value=count)
    failures = ", ".join(f"{number} {status}" for status, number in row.failures.items())
    return Cell(f"{count} of {len(row.records)}", failures, value=count)


def _format_comparison(row: Row, other: Row | None, own_text: str) -> Cell:
    if other and other.label == row.label:
        return Cell(own_text, value=0)
    return format_difference(row.compare_with(other))


def _format_time(row: Row, seconds: float) -> Cell:
    cell = format_seconds(seconds)
    if row.contention_count and not math.isnan(seconds):
        return replace(cell, mark=CONTENTION_MARK, tier=row.is_delayed)
    return cell


def _format_time_to_target(row: Row, section: Section) -> Cell:
    cell = _format_time(row, compute_mean(row.get_times_to(section.target).values()))
    miss_count, seed_count = row.count_misses(section.target), len(row.results)
    if not miss_count:
        return cell
    if miss_count == seed_count:
        return Cell("never")
    # The mean of only the successful seeds is too low, so it ranks after all complete rows.
    remark = f"{miss_count} of {seed_count} never"
    return replace(cell, remark=remark, tier=1 + miss_count / seed_count)


def _format_time_to_convergence(row: Row, section: Section) -> Cell:
    cell = _format_time(row, row.get_mean("time_to_convergence_s"))
    # A run that a limit stopped would have taken longer.
    if row.unconverged_count:
        return replace(cell, mark=UNCONVERGED_MARK + cell.mark, tier=1)
    return cell


def _make_time_builder(measurement: str) -> CellBuilder:
    return lambda row, _: _format_time(row, row.get_mean(measurement))


def _make_count_builder(measurement: str, scale: float = 1) -> CellBuilder:
    return lambda row, _: format_number(scale * row.get_mean(measurement), 0)


def _make_memory_builder(location: str) -> CellBuilder:
    return lambda row, section: format_mebibytes(
        row.get_max(section.get_memory_measurement(location))
    )


def _make_protocol_builder(name: str) -> CellBuilder:
    # Each seed resolves its own placement, so a row may have several values.
    return lambda row, _: Cell(", ".join(row.get_protocol_values(name)) or MISSING)


def _any_row(predicate: Callable[[Row], object]) -> Callable[[Section], bool]:
    return lambda section: any(map(predicate, section.rows))


def _has_notable_placement(row: Row) -> bool:
    is_on_cpu = row.representative.identity.hardware.device == "cpu"
    return any(
        name != "host" or not is_on_cpu
        for name in row.get_protocol_values("placement")
        if name != "auto"
    )


def _format_traffic(mebibytes: float) -> Cell:
    return format_number(mebibytes, sum(0 < mebibytes < limit for limit in (0.1, 1, 100)))


def _is_optional(section: Section) -> bool:
    return False


# By the name that `--columns` takes, which is also the column's name in `table()`.
COLUMNS = {
    "layer": ColumnSpec(
        "Layer",
        "The layer that the method trained.",
        lambda row, _: Cell(row.layer or MISSING),
        numeric=False,
    ),
    "budget": ColumnSpec(
        "Budget",
        "The work per step to which each sampler was calibrated. Rows compete within one budget.",
        lambda row, _: Cell(format_budget(row.budget) or MISSING),
        is_default=_any_row(lambda row: row.budget),
        numeric=False,
    ),
    "world_size": ColumnSpec(
        "Ranks",
        "The number of processes that shared each training.",
        lambda row, _: format_number(row.world_size, 0),
        is_default=_any_row(lambda row: row.world_size > 1),
    ),
    "placement": ColumnSpec(
        "Placement",
        "Whether the features were kept on the device, on the host or on disk.",
        _make_protocol_builder("placement"),
        is_default=_any_row(_has_notable_placement),
        numeric=False,
    ),
    "precision": ColumnSpec(
        "Precision",
        "The arithmetic of dense products.",
        _make_protocol_builder("precision"),
        is_default=_any_row(lambda row: {*row.get_protocol_values("precision")} - {"float32"}),
        numeric=False,
    ),
    "valid_score": ColumnSpec(
        "Validation score",
        "The validation score in percent: mean ± standard deviation over seeds.",
        lambda row, _: format_score(row, "valid_score"),
        max,
        _is_optional,
    ),
    "test_score": ColumnSpec(
        "Test score",
        "The test score in percent: mean ± standard deviation over seeds.",
        lambda row, _: format_score(row),
        max,
    ),
    "sampling_gap": ColumnSpec(
        "Sampling gap",
        "The test score minus that of the same model trained exactly, paired by seed, ± its 95% "
        "interval.",
        lambda row, _: _format_comparison(row, row.exact, "exact"),
        is_default=_any_row(lambda row: row.exact and row.exact.label != row.label),
    ),
    "test_difference": ColumnSpec(
        "Versus baseline",
        "The test score minus the baseline's, paired by seed, ± its 95% interval.",
        lambda row, _: _format_comparison(row, row.baseline, "baseline"),
        is_default=_any_row(lambda row: row.baseline),
    ),
    "seeds": ColumnSpec("Seeds", "The number of finished runs.", lambda row, _: format_seeds(row)),
    "time_to_target_s": ColumnSpec(
        "To target (s)",
        "Preparation and training until the validation score first reaches the target. “Never” "
        "counts the seeds that did not reach it.",
        _format_time_to_target,
        min,
    ),
    "time_to_convergence_s": ColumnSpec(
        "To converge (s)",
        "Preparation and training until a run is within 1 point of its own best validation score.",
        _format_time_to_convergence,
        min,
    ),
    "epoch_s": ColumnSpec(
        "Epoch (s)", "The training time of one epoch.", _make_time_builder("epoch_s"), min
    ),
    "prepare_s": ColumnSpec(
        "Prepare (s)",
        "The time before the first step, such as partitioning.",
        _make_time_builder("prepare_s"),
        min,
        _is_optional,
    ),
    "total_s": ColumnSpec(
        "Total (s)",
        "The whole run: preparation, training and evaluation.",
        _make_time_builder("total_s"),
        min,
    ),
    "epochs": ColumnSpec(
        "Epochs", "The epochs trained.", _make_count_builder("epochs"), is_default=_is_optional
    ),
    "train_host_mib": ColumnSpec(
        "Host (MiB)",
        "The peak host memory of preparation and training, above the loaded data set.",
        _make_memory_builder("host"),
        min,
    ),
    "train_device_mib": ColumnSpec(
        "Device (MiB)",
        "The peak device memory of preparation and training.",
        _make_memory_builder("device"),
        min,
        _any_row(lambda row: row.get_values("peak_device_mib")),
    ),
    "peak_host_mib": ColumnSpec(
        "Run host (MiB)",
        "The peak host memory of the whole run, evaluation included.",
        lambda row, _: format_mebibytes(row.get_max("peak_host_mib")),
        min,
        _is_optional,
    ),
    "peak_device_mib": ColumnSpec(
        "Run device (MiB)",
        "The peak device memory of the whole run, evaluation included.",
        lambda row, _: format_mebibytes(row.get_max("peak_device_mib")),
        min,
        _is_optional,
    ),
    "nodes_per_step": ColumnSpec(
        "Nodes a step",
        "The mean number of nodes in a training step. Unlike time, it holds on any machine.",
        _make_count_builder("nodes_per_step"),
    ),
    "edges_per_step": ColumnSpec(
        "Edges a step",
        "The mean number of edges in a training step, over all layers.",
        _make_count_builder("edges_per_step"),
    ),
    "communication_mib_per_step": ColumnSpec(
        "Sent a step (MiB)",
        "The feature and history rows that all ranks exchange in a step, without gradients.",
        lambda row, _: _format_traffic(row.get_mean("communication_mib_per_step")),
        is_default=_any_row(lambda row: row.world_size > 1),
    ),
    "read_mib_per_step": ColumnSpec(
        "Read a step (MiB)",
        "The feature and history rows that a step reads from disk, or from the page cache.",
        lambda row, _: _format_traffic(row.get_mean("read_mib_per_step")),
        is_default=_any_row(lambda row: row.get_values("read_mib_per_step")),
    ),
    "empty_row_share": ColumnSpec(
        "Empty rows (%)",
        "The fraction of a layer's output nodes for which the sampler drew no neighbour, so that "
        "they aggregate nothing.",
        _make_count_builder("empty_row_share", 100),
        is_default=_any_row(lambda row: row.get_mean("empty_row_share") > NOTABLE_EMPTY_SHARE),
    ),
}
