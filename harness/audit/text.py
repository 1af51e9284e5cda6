"""The audit's rows as Markdown, aligned so that it also reads well in a terminal."""

import math
from typing import Any

from pandas import DataFrame, notna
from rich import box
from rich.console import Console
from rich.table import Column, Table

from harness.audit.measuring import INITIAL_PREFIX, RELATIVE_MARGIN
from harness.audit.moments import CONFIDENCE
from harness.audit.ranking import list_groups
from harness.audit.verdict import TOLERANCES

MISSING = "–"


def format_audit(frame: DataFrame) -> str:
    """The verdicts, each data set's measurements, and what was found, from `run_audit`'s rows."""
    labelled = _label_models(frame)
    sections = [_format_verdicts(labelled)]
    for _, rows in labelled.groupby("dataset", sort=False):
        sections += [_format_variances(rows), _format_measurements(rows)]
    if found := list_findings(frame):
        sections.append("## Findings\n\n" + "".join(f"- {line}\n" for line in found))
    return "\n".join(filter(None, sections))


def list_findings(frame: DataFrame) -> list[str]:
    """One line for each broken rule, bias and note, with the failures first."""
    failures, others = [], []
    for row in _label_models(frame).itertuples():
        failures += [f"{row.label} BREAKS THE CONTRACT: {p}" for p in row.problems.splitlines()]
        if row.refuted:
            claim = row.block_claim or row.claim
            failures.append(f"{row.label} is REFUTED as {claim}: {row.evidence}")
        elif row.evidence:
            others.append(f"{row.label} is biased, as it claims: {row.evidence}")
        others += [f"{row.label}: {note}" for note in row.notes.splitlines()]
    return list(dict.fromkeys(failures + others))


def format_dataset_title(rows: DataFrame) -> str:
    return rows["dataset"].iloc[0] + " (synthetic)" * bool(rows["synthetic"].iloc[0])


def _label_models(frame: DataFrame) -> DataFrame:
    """Adds to each label the layer that was imposed, and the depth where depths differ."""
    suffixes = [
        f" (layer={row.layer})" * bool(row.layer)
        + f" (layers={row.layers})" * (frame["layers"].nunique() > 1)
        for row in frame.itertuples()
    ]
    return frame.assign(label=frame["label"] + suffixes)


def _format_verdicts(frame: DataFrame) -> str:
    # Of a method's rows, one a data set, the worst is shown.
    order = frame.assign(biased=frame["verdict"] == "biased", failed=~frame["passed"])
    worst = order.sort_values(["failed", "biased", "exact"], ascending=[False, False, True])
    worst = worst.drop_duplicates("label").sort_index()
    lines = [
        [
            row.label,
            row.claim,
            row.verdict + " (exact)" * row.exact,
            _format_result(row),
            f"{row.draws:,}",
            *map(_format_percent, (row.detectable_bias, row.detectable_entry_bias)),
            _format_percent(row.detectable_output_bias),
        ]
        for row in worst.itertuples()
    ]
    numeric = ["Draws", "Block ±%", "Entry ±%", "Forward ±%"]
    block, entry, output = (f"{TOLERANCES[kind]:.0%}" for kind in ("block", "entry", "output"))
    return (
        "## Verdicts\n\n"
        f"{_format_table(['Method', 'Claim', 'Verdict', 'Result'], numeric, lines)}\n"
        f"- False-alarm rate: at most {frame['false_alarm_rate'].max():g} across all comparisons,"
        " assuming that no draw can deviate by more than twice the most that was seen.\n"
        "- ±: the smallest bias that the run could have seen on its synthetic graphs, in a block's "
        f"sum, in any one entry and in the forward pass. Consistent needs {block}, {entry} and "
        f"{output}. Exact: nothing was sampled, and every draw equalled the operator.\n"
    )


def _format_result(row: Any) -> str:
    if row.status in ("timeout", "n/a"):
        return str(row.status)
    if not row.passed:
        return "REFUTED" if row.refuted else "BROKEN"
    return "untested" if row.verdict == "inconclusive" else "ok"


def _format_variances(rows: DataFrame) -> str:
    lines = [
        [
            _format_budget_label(row),
            row.reference_model or MISSING,
            f"{row.shared_batch_size:,}" if notna(row.shared_batch_size) else "own",
            _format_number(row.nodes_per_step, ",.0f"),
            *(
                _format_interval(row, f"{prefix}{source}_variance")
                for prefix in (INITIAL_PREFIX, "")
                for source in ("sampling", "target")
            ),
        ]
        for row in rows[rows["sampling_variance"].notna()].itertuples()
    ]
    if not lines:
        return ""
    numeric = ["Batch", "Nodes", "Sampling, initial", "Targets, initial"]
    numeric += ["Sampling, trained", "Targets, trained"]
    rankings = [
        _format_ranking(group, prefix)
        for prefix in (INITIAL_PREFIX, "")
        for group in list_groups(rows, prefix)
    ]
    return (
        f"## Gradient variance on {format_dataset_title(rows)}\n\n"
        f"{_format_table(['Method', 'Model'], numeric, lines)}\n{''.join(rankings)}"
        "- Variances are relative to the full-batch gradient's squared norm, with "
        f"{CONFIDENCE:.0%} confidence intervals. * marks one that the draw limit left wider than "
        f"{RELATIVE_MARGIN:.0%}.\n"
        "- Rows with the same model share their weights, and rows with the same batch size their "
        "targets. Those marked 'own' do not, and are not ranked.\n"
    )


def _format_ranking(group: DataFrame, prefix: str) -> str:
    lowest = next(group.nsmallest(1, f"{prefix}sampling_variance").itertuples())
    winners = group.loc[group[f"{prefix}variance_winner"], "label"]
    outcome = f"no winner; {lowest.label} is lowest, but its lead is not established"
    if len(winners):
        outcome = f"{winners.iloc[0]} has significantly the lowest sampling variance"
    weights = "initial" if prefix else "trained"
    return (
        f"- {len(group)} samplers of {lowest.reference_model}{_format_budget(lowest)}, "
        f"{weights} weights: {outcome}.\n"
    )


def _format_interval(row: Any, column: str) -> str:
    value = getattr(row, column)
    margin = getattr(row, f"{column}_high") - value
    if value == 0:
        return "0"
    return f"{value:.3g} ± {margin:.2g}" + "*" * (margin > RELATIVE_MARGIN * value)


def _format_budget(row: Any) -> str:
    budgets = {"nodes": row.node_budget, "edges": row.edge_budget}
    return "".join(f" at {count:,} {unit}" for unit, count in budgets.items() if notna(count))


def _format_budget_label(row: Any) -> str:
    setting = f" ({row.calibrated_setting})" * bool(row.calibrated_setting)
    return str(row.label + _format_budget(row) + setting)


def _format_measurements(rows: DataFrame) -> str:
    tested = bool((rows["dataset_verdict"] != "").any())
    lines = [
        [
            _format_budget_label(row),
            *[row.dataset_verdict or MISSING, _format_percent(row.dataset_detectable_bias)]
            * tested,
            *map(_format_percent, (row.logit_bias, row.logit_variance**0.5)),
            *map(
                _format_percent,
                (row.gradient_bias, row.gradient_variance**0.5, row.empty_row_share),
            ),
            *(_format_number(count, ",.0f") for count in (row.nodes_per_step, row.edges_per_step)),
        ]
        for row in rows.itertuples()
    ]
    numeric = ["Logit bias", "Logit s.d.", "Gradient bias", "Gradient s.d.", "Empty rows"]
    numeric = [*["Block ±%"] * tested, *numeric, "Nodes", "Edges"]
    return (
        f"## Error and cost of one step on {format_dataset_title(rows)}\n\n"
        f"{_format_table(['Method', *['Verdict here'] * tested], numeric, lines)}\n"
        "- Bias and standard deviation are in percent of the full-batch logits and gradient, and "
        "empty rows in percent. A bias under a tenth of the s.d. may be noise. "
        "The weights are the trained ones.\n"
    ) + "- On a large graph the verdict is about each block's pooled sum alone.\n" * tested


def _format_table(texts: list[str], numeric: list[str], lines: list[list[str]]) -> str:
    columns = [*map(Column, texts), *(Column(heading, justify="right") for heading in numeric)]
    table = Table(*columns, box=box.MARKDOWN)
    for line in lines:
        table.add_row(*line)
    console = Console(width=10_000, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().strip() + "\n"


def _format_percent(fraction: float) -> str:
    return _format_number(100 * fraction, ".1f")


def _format_number(value: Any, style: str) -> str:
    return format(value, style) if math.isfinite(value) else MISSING
