"""An audit's output directory: the finished specs to resume from, and the merged tables."""

import csv
import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from pandas import DataFrame

from harness.audit.job import AuditSpec, Rows
from harness.audit.measuring import INITIAL_PREFIX
from harness.audit.ranking import rank_variances
from harness.audit.text import format_audit
from harness.csv_text import to_csv
from harness.errors import UsageError
from harness.records.atomic import write_output
from harness.records.versions import get_library_versions

_MEASURED_TYPES: dict[str, Any] = {
    **dict.fromkeys(("logit_bias", "logit_variance", "gradient_bias", "gradient_variance"), float),
    **{
        f"{source}_variance{suffix}": float
        for source in ("sampling", "target")
        for suffix in ("", "_low", "_high")
    },
    **{"variance_winner": bool, "lower_variance_than": str},
    **{"variance_draws": "Int64", "variance_samples": str},
}
COLUMN_TYPES: dict[str, Any] = {
    **dict.fromkeys(("method", "label", "claim", "verdict"), str),
    **dict.fromkeys(("exact", "refuted", "conforms", "passed"), bool),
    **dict.fromkeys(("evidence", "problems", "notes"), str),
    **{"draws": int, "false_alarm_rate": float, "keeps_history": bool},
    **dict.fromkeys(("detectable_bias", "detectable_entry_bias", "detectable_output_bias"), float),
    **{"dataset": str, "synthetic": bool, "dataset_verdict": str, "dataset_detectable_bias": float},
    **dict.fromkeys(("empty_row_share", "nodes_per_step", "edges_per_step"), float),
    **{"status": str, "block_claim": str, "layer": str, "layers": "Int64", "seed": "Int64"},
    **dict.fromkeys(("source_digest", "dataset_digest", "versions"), str),
    **dict.fromkeys(("node_budget", "edge_budget", "shared_batch_size"), "Int64"),
    **dict.fromkeys(("calibrated_setting", "reference_model"), str),
    **_MEASURED_TYPES,
    **{INITIAL_PREFIX + name: dtype for name, dtype in _MEASURED_TYPES.items()},
}


def create_frame(rows: Rows) -> DataFrame:
    """Return the rows as a table, with their variances ranked against each other."""
    empty_texts = {name: "" for name, dtype in COLUMN_TYPES.items() if dtype is str}
    frame = DataFrame([empty_texts | row for row in rows], columns=list(COLUMN_TYPES))
    return rank_variances(frame.astype(COLUMN_TYPES))


class AuditStore:
    def __init__(self, directory: Path) -> None:
        self._directory, self._journal = directory, directory / "audits"
        try:
            self._journal.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {directory}: {error.strerror}") from None
        self._read_table()  # A damaged table is reported before the audit, not after it.

    def find_rows(self, spec: AuditSpec) -> Rows | None:
        with suppress(OSError, ValueError, RecursionError):
            return msgspec.json.decode(self._get_path(spec).read_bytes(), type=Rows)
        return None

    def save_rows(self, spec: AuditSpec, rows: Rows) -> None:
        """A spec that timed out or failed is not saved, so that the next audit repeats it."""
        if all(row["status"] == "ok" and row["conforms"] for row in rows):
            write_output(self._get_path(spec), msgspec.json.encode(rows, enc_hook=float))

    def write_outputs(self, frame: DataFrame) -> None:
        """Adds the rows to the directory's tables and figure."""
        from harness.audit.figure import plot_error_against_cost

        new_rows: Any = frame.to_dict("records")
        with FileLock(self._journal / "outputs.lock"):
            kept = [r for r in self._read_table() if not any(_is_replaced(r, n) for n in new_rows)]
            merged = create_frame(kept + new_rows)
            write_output(self._directory / "audit.csv", to_csv(merged).encode())
            write_output(self._directory / "audit.md", format_audit(merged).encode())
            figure = plot_error_against_cost(merged)
            for suffix in ("png", "pdf"):
                figure.savefig(buffer := BytesIO(), format=suffix, dpi=150)
                write_output(self._directory / f"error-against-cost.{suffix}", buffer.getvalue())

    def _read_table(self) -> Rows:
        path = self._directory / "audit.csv"
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                return [
                    {name: _parse_cell(row.get(name) or "", name) for name in COLUMN_TYPES}
                    for row in csv.DictReader(file)
                ]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, csv.Error) as error:
            raise UsageError(f"cannot read {path} to add to it: {error}") from None

    def _get_path(self, spec: AuditSpec) -> Path:
        config = spec.config
        parts = [
            *(spec.code.source_digest, get_library_versions(), config.label),
            *(asdict(config.protocol), config.seed, config.device.type),
            *(spec.alpha, spec.false_alarm_rate, spec.draws, spec.variance_draws, spec.budgets),
            *((dataset.name, dataset.digest, dataset.tested) for dataset in spec.datasets),
        ]
        key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
        return self._journal / f"{config.method.name[:64]}-{key}.json"


def _parse_cell(text: str, column: str) -> Any:
    if COLUMN_TYPES[column] is str:
        return text.removeprefix("'")  # The quote keeps a spreadsheet from evaluating the text.
    if COLUMN_TYPES[column] is bool:
        return text.lower() == "true"
    return float(text) if text or column == "draws" else None


def _is_replaced(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether `new` repeats the audit of `old`, or shows that the method's code has changed."""
    if (old["method"], old["layer"]) != (new["method"], new["layer"]):
        return False
    names = "label", "layers", "dataset", "node_budget", "edge_budget"
    is_repeat = all(old[name] == new[name] for name in names)
    return is_repeat or old["source_digest"] != new["source_digest"]
