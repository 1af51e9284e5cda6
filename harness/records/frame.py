"""Conversion between records and DataFrames."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from harness.errors import UsageError
from harness.records.labels import get_labels
from harness.records.record import Record, Result

if TYPE_CHECKING:
    import pandas as pd

# Users script against this order, so new columns go at the end. The dtypes are fixed, so that
# they do not depend on whether any run finished.
_RUN_COLUMNS = {
    **dict.fromkeys(("dataset", "method"), "str"),
    "seed": "int64",
    "status": "str",
    **dict.fromkeys(("valid_score", "test_score"), "float64"),
    **dict.fromkeys(("epochs", "steps"), "Int64"),
    **dict.fromkeys(("prepare_s", "train_s", "eval_s"), "float64"),
    **dict.fromkeys(("peak_host_mib", "peak_device_mib"), "float64"),
    **dict.fromkeys(("label", "settings", "split", "device"), "str"),
    "best_epoch": "Int64",
    **dict.fromkeys(("sample_s", "compute_s", "total_s"), "float64"),
    **dict.fromkeys(("nodes_per_step", "edges_per_step", "empty_row_share"), "float64"),
    "memory_meter": "object",
    **dict.fromkeys(("synthetic", "inductive"), "bool"),
    **dict.fromkeys(("metric", "layer", "claim", "protocol", "hardware", "message"), "str"),
    "test_s": "float64",
    "threads": "int64",
    "shared": "bool",
    "tuning": "str",
    **dict.fromkeys(("train_host_mib", "train_device_mib"), "float64"),
    **dict.fromkeys(("time_to_convergence_s", "epoch_s"), "float64"),
    **dict.fromkeys(("converged", "cpu_contention"), "boolean"),
    **dict.fromkeys(("constant_valid_score", "constant_test_score"), "float64"),
    "world_size": "int64",
    "communication_mib_per_step": "float64",
    **dict.fromkeys(("results_version", "measurement_version"), "Int64"),
    "torch_version": "object",
    "task": "str",
    **dict.fromkeys(("read_mib_per_step", "gradient_mib", "resident_feature_fraction"), "float64"),
}
_CURVE_COLUMNS = {
    **dict.fromkeys(("epoch", "steps"), "int64"),
    **dict.fromkeys(("seconds", "loss", "valid_score"), "float64"),
}
_CURVE_IDENTIFIERS = [
    *("dataset", "method", "label", "layer", "seed"),
    *("split", "inductive", "metric", "synthetic", "key"),
]


class RecordKey(str):
    """A cell of the column `key`: a run's key, which also references the records behind its row.

    Unlike `DataFrame.attrs`, a cell survives `concat` and `merge`, and is written to files as text.
    """

    records: Sequence[Record]


def make_key_column(groups: Iterable[Sequence[Record]]) -> "pd.Series":
    """One RecordKey for each group of records."""
    import pandas as pd

    keys = []
    for records in groups:
        keys.append(RecordKey(records[0].identity.key))
        keys[-1].records = records
    return pd.Series(keys, dtype=object)


def extract_records(frame: "pd.DataFrame") -> list[Record]:
    """The records behind the rows of a DataFrame that the API returned."""
    if "key" not in frame or not all(isinstance(key, RecordKey) for key in frame["key"]):
        raise UsageError(
            "expected a DataFrame from run, tune, export, table or curves, with its column 'key' "
            "unchanged; for a DataFrame read from a file, pass the directory of the runs instead"
        )
    return list({id(record): record for key in frame["key"] for record in key.records}.values())


def get_measurement(result: Result, name: str) -> Any:
    """An attribute of `result`, or `epoch_s`, the mean training time of an epoch."""
    if name != "epoch_s":
        return getattr(result, name, None)
    # A run may stop inside an epoch. steps / epoch is highest, and exact, at the end of an epoch.
    points = [*zip(result.curve.steps, result.curve.epoch, strict=True)]
    points.append((result.steps, result.epochs))
    steps_per_epoch = max((steps / epoch for steps, epoch in points if epoch), default=0)
    return result.train_s * steps_per_epoch / result.steps if result.steps else None


def build_runs_frame(records: Sequence[Record]) -> "pd.DataFrame":
    """One row per run, in the given order. An unfinished run has no measurements."""
    import pandas as pd

    rows = list(map(_build_row, records, get_labels(records)))
    frame = pd.DataFrame(rows, columns=list(_RUN_COLUMNS)).astype(_RUN_COLUMNS)
    return frame.assign(key=make_key_column([record] for record in records))


def build_curves_frame(records: Sequence[Record]) -> "pd.DataFrame":
    """One row per validation of each finished run."""
    import pandas as pd

    curves = {index: run.result.curve for index, run in enumerate(records) if run.result}
    points = pd.DataFrame(
        {
            name: [value for curve in curves.values() for value in getattr(curve, name)]
            for name in _CURVE_COLUMNS
        }
    ).astype(_CURVE_COLUMNS)
    indices = [index for index, curve in curves.items() for _ in curve.epoch]
    runs = build_runs_frame(records)[_CURVE_IDENTIFIERS].iloc[indices]
    return runs.reset_index(drop=True).join(points)


def _build_row(record: Record, label: str) -> dict[str, object]:
    identity, result = record.identity, record.result
    row = {name: get_measurement(result, name) for name in _RUN_COLUMNS} if result else {}
    world_size = record.protocol.get("world_size") or 1
    if result and world_size == 1:
        row["communication_mib_per_step"] = 0.0
    return row | {
        "dataset": identity.dataset,
        "method": identity.method,
        "seed": identity.seed,
        "status": record.status,
        "label": label,
        "settings": json.dumps(record.settings, sort_keys=True),
        "split": identity.split,
        "device": identity.hardware.device,
        "synthetic": record.synthetic,
        "inductive": identity.inductive,
        "metric": identity.metric,
        "layer": record.layer,
        "claim": record.claim,
        "protocol": json.dumps(record.protocol, sort_keys=True),
        "hardware": str(identity.hardware),
        "message": record.message,
        "threads": identity.hardware.threads,
        "shared": identity.hardware.shared,
        "tuning": record.tuning,
        "task": identity.task,
        "world_size": world_size,
        "results_version": record.results_version,
        "measurement_version": record.measurement_version,
        "torch_version": record.versions.get("torch"),
    }
