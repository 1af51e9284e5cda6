"""The records of runs: their schema, their versions and their store."""

from harness.records.frame import build_runs_frame
from harness.records.record import Curve, Hardware, Identity, Record, Result, Status, get_timestamp
from harness.records.store import Store
from harness.records.versions import MEASUREMENT_VERSION, RESULTS_VERSION

__all__ = [
    "MEASUREMENT_VERSION",
    "RESULTS_VERSION",
    "Curve",
    "Hardware",
    "Identity",
    "Record",
    "Result",
    "Status",
    "Store",
    "build_runs_frame",
    "get_timestamp",
]
