"""A table's numbers and a report's recommendations as DataFrames."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.errors import create_unknown_name_error
from harness.records import Record
from harness.records.frame import build_runs_frame, make_key_column
from harness.report.paired import compute_mean
from harness.report.rows import Row, format_budget
from harness.report.summary import Section

if TYPE_CHECKING:
    import pandas as pd

    from harness.report.advice import Advice

# A selection of columns always begins with these.
_IDENTIFIERS = ("dataset", "method", "label")


def build_summary_frame(sections: list[Section], columns: Sequence[str] = ()) -> "pd.DataFrame":
    import pandas as pd

    pairs = [(section, row) for section in sections for row in section.rows]
    frame = pd.DataFrame([_summarise_row(*pair) for pair in pairs])
    nullable = dict.fromkeys(("results_version", "measurement_version"), "Int64")
    frame = frame.astype(nullable | {"beats_constant": "boolean", "converged": "boolean"})
    frame["key"] = make_key_column(row.records for _, row in pairs)
    for name in columns:
        if name not in frame:
            raise create_unknown_name_error("column", name, frame.columns)
    return frame[list(dict.fromkeys([*_IDENTIFIERS, *columns]))] if columns else frame


def build_paired_runs_frame(records: list[Record], sections: list[Section]) -> "pd.DataFrame":
    """One row per run, with its scores' differences from the baseline's run of the same seed."""
    baselines = {id(run): r.baseline for each in sections for r in each.rows for run in r.records}
    frame = build_runs_frame(records)
    rows = [baselines[id(run)] for run in records]
    frame["baseline"] = [row.label if row else "" for row in rows]
    for name in ("valid", "test"):
        results = (
            row and row.results.get(seed) for row, seed in zip(rows, frame.seed, strict=True)
        )
        scores = [getattr(result, f"{name}_score", math.nan) for result in results]
        frame[f"{name}_difference"] = frame[f"{name}_score"] - scores
    return frame


def build_advice_frame(advice: list["Advice"]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(
        {
            "dataset": each.pooled.identity.dataset,
            "title": each.title,
            "goal": choice.goal,
            "hardware": choice.hardware,
            "method": choice.row.method if choice.row else "",
            "label": choice.row.label if choice.row else "",
            "reason": choice.reason,
            "cautions": " ".join(each.cautions),
        }
        for each in advice
        for choice in each.choices
    )


def _summarise_row(section: Section, row: Row) -> dict[str, object]:
    """Users script against the order of these keys, so new ones go at the end."""
    run = row.representative
    gap, difference = row.compare_with(row.exact), row.compare_with(row.baseline)
    is_convergence_known = any(result.converged is not None for result in row.results.values())
    return {
        "dataset": run.identity.dataset,
        "method": row.method,
        "label": row.label,
        "layer": row.layer,
        "status": ", ".join(sorted({record.status for record in row.records})),
        "seeds": len(row.results),
        "failed_seeds": row.failures.total(),
        "test_score": row.get_mean("test_score"),
        "test_sd": row.get_sd("test_score"),
        "valid_score": row.get_mean("valid_score"),
        "target": section.target,
        "time_to_target_s": compute_mean(row.get_times_to(section.target).values()),
        "never_reached": row.count_misses(section.target),
        "total_s": row.get_mean("total_s"),
        "peak_host_mib": row.get_max("peak_host_mib"),
        "peak_device_mib": row.get_max("peak_device_mib"),
        "empty_row_share": row.get_mean("empty_row_share"),
        "synthetic": run.synthetic,
        "split": run.identity.split,
        "inductive": run.identity.inductive,
        "metric": run.identity.metric,
        "hardware": str(run.identity.hardware),
        "mixed_protocol": bool(section.mixed_options),
        "settings": json.dumps(run.settings, sort_keys=True),
        "protocol": json.dumps(run.protocol, sort_keys=True),
        "tuning": row.tuning,
        "sampling_gap": gap.mean,
        "sampling_gap_margin": gap.margin,
        "baseline": row.baseline.label if row.baseline else "",
        "test_difference": difference.mean,
        "test_difference_margin": difference.margin,
        "constant_valid_score": row.get_mean("constant_valid_score"),
        "constant_test_score": row.get_mean("constant_test_score"),
        "beats_constant": row.beats_constant,
        "converged": not row.unconverged_count if is_convergence_known else None,
        "delayed_seeds": row.contention_count,
        **{
            name: row.get_mean(name)
            for name in ("time_to_convergence_s", "epoch_s", "prepare_s", "epochs")
        },
        "train_host_mib": row.get_max("train_host_mib"),
        "train_device_mib": row.get_max("train_device_mib"),
        "budget": format_budget(row.budget),
        "nodes_per_step": row.get_mean("nodes_per_step"),
        "edges_per_step": row.get_mean("edges_per_step"),
        "placement": ", ".join(row.get_protocol_values("placement")),
        "precision": ", ".join(row.get_protocol_values("precision")),
        "message": run.message,
        "results_version": run.results_version,
        "measurement_version": run.measurement_version,
        "torch_version": run.versions.get("torch"),
        "task": run.identity.task,
        "world_size": row.world_size,
        "communication_mib_per_step": row.get_mean("communication_mib_per_step"),
        "read_mib_per_step": row.get_mean("read_mib_per_step"),
    }
