"""Each row's claim about its estimator, and the verdict of a stored audit."""

import csv
import math
import re
from collections.abc import Iterable
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

from harness.errors import UsageError
from harness.records.labels import format_value
from harness.report.cells import Table
from harness.report.columns import MISSING
from harness.report.rows import Row
from harness.report.summary import group_by, sort_rows

# A line of audit.csv. There is one for each choice of settings and each data set.
type Entry = dict[str, str]

PASSED, FAILED = "passed", "failed"
_BUDGET_COLUMNS = {"nodes_per_step": "node_budget", "edges_per_step": "edge_budget"}
_INTERVAL_ENDS = ("", "_low", "_high")
_REQUIRED_COLUMNS = (
    *("method", "label", "claim", "verdict", "exact"),
    *("refuted", "passed", "evidence", "problems"),
)


class Verdict(NamedTuple):
    status: str
    outcome: str = MISSING
    finding: str = ""


class Variance(NamedTuple):
    """A gradient's sampling variance and its confidence interval, at the weights of `model`."""

    model: str
    value: float
    low: float
    high: float


class Audit:
    """The entries of stored audits. A row sees only those made with its own code."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries = group_by(entries, lambda entry: entry["method"])

    def get_verdict(self, row: Row) -> Verdict:
        if row.method not in self._entries:
            return Verdict("not audited")
        if not (current := self._get_current_entries(row)):
            return Verdict("stale", finding="The audit was not made with the code of these runs.")
        if not (matching := self._get_matching_entries(row)):
            settings = _format_settings(row)
            nearest = min(
                current, key=lambda e: (not _has_failed(e), len(_parse_settings(e) ^ settings))
            )
            finding = f"{nearest['label']} was found {_format_outcome(nearest)}."
            return Verdict("not audited as run", finding=finding)
        worst = min(matching, key=_get_severity)
        if not (_is_complete(worst) or _has_failed(worst)):
            return Verdict("incomplete", worst["status"], shorten(worst.get("notes", ""), 300))
        # The evidence ends with the edge list of a test graph.
        evidence = re.sub(r" \(\d+ nodes; edges .*", "", worst["evidence"])
        finding = shorten(worst["problems"] or evidence, 300)
        return Verdict(FAILED if _has_failed(worst) else PASSED, _format_outcome(worst), finding)

    def get_variance(self, row: Row) -> Variance | None:
        """The variance that was measured on the row's data set at its budget, on a shared scale."""
        identity, budget = row.representative.identity, dict(row.budget)
        for entry in self._get_matching_entries(row) if identity.task == "node" else ():
            numbers = [_parse_number(entry, f"sampling_variance{end}") for end in _INTERVAL_ENDS]
            audited_budget = {
                option: value
                for option, column in _BUDGET_COLUMNS.items()
                if (value := _parse_number(entry, column)) > 0
            }
            if (
                entry.get("dataset_digest", "").startswith(identity.data_digest)
                and audited_budget == budget
                and entry.get("reference_model", "") not in ("", "own")
                and all(map(math.isfinite, numbers))
            ):
                return Variance(entry["reference_model"], *numbers)
        return None

    def list_failures(self, rows: list[Row]) -> list[str]:
        """A sentence for each of the rows' methods that failed under any settings."""
        failed = (e for row in rows for e in self._get_current_entries(row) if _has_failed(e))
        return list(dict.fromkeys(f"{entry['label']} failed the audit." for entry in failed))

    def build_table(self, rows: list[Row]) -> Table:
        lines = dict.fromkeys(
            (row.overview_label, row.representative.claim, *self.get_verdict(row))
            for row in sort_rows(rows)
            if row.representative.status != "n/a"
        )
        note = "These claims are the plugins' own. To test them, run gnn-harness audit --out DIR."
        if self._entries:
            note = (
                "A method passes if the audit finds nothing against its claim or the plugin "
                "contract, so a method that claims to be biased can pass. A verdict is shown only "
                "for the code, settings, layer and depth that were audited."
            )
        if any(not e.get("source_digest") for group in self._entries.values() for e in group):
            note += " An audit from before release 0.3.0 does not record its code, layer or depth."
        headings = ["Method", "Claim", "Audit", "Verdict", "Finding"][: 5 if self._entries else 3]
        return Table.from_rows("Claims and audit verdicts", headings, list(lines), [note])

    def _get_matching_entries(self, row: Row) -> list[Entry]:
        """The current entries with the row's settings, claim, layer and depth."""
        run = row.representative
        layer = run.identity.protocol.get("layer") or ""
        return [
            entry
            for entry in self._get_current_entries(row)
            if (_parse_settings(entry), entry["claim"]) == (_format_settings(row), run.claim)
            and entry.get("layer", layer) == layer
            and entry.get("layers", "") in ("", str(run.protocol.get("layers")))
        ]

    def _get_current_entries(self, row: Row) -> list[Entry]:
        run = row.representative
        # Audits of release 0.2.2 and earlier have no digest, and apply only to records as old.
        digests = {run.identity.source_digest, *[""] * (run.results_version is None)}
        entries = self._entries.get(row.method, [])
        return [entry for entry in entries if entry.get("source_digest", "") in digests]


def find_audit(directory: Path) -> Path | None:
    paths = (directory / "audit.csv", directory / "audit" / "audit.csv")
    return next((path for path in paths if path.is_file()), None)


def read_audit(path: Path) -> list[Entry]:
    """Reads a CSV file, or the one in the directory given to `audit --out`."""
    path = path / "audit.csv" if path.is_dir() else path
    hint = "make one with: gnn-harness audit --out DIR"
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, restval="")
            names = reader.fieldnames or ()
            if missing := [name for name in _REQUIRED_COLUMNS if name not in names]:
                raise UsageError(f"{path} is not an audit: it has no column {missing[0]}; {hint}")
            # `to_csv` puts a quote before text that a spreadsheet would evaluate.
            return [{name: line[name].removeprefix("'") for name in names} for line in reader]
    except OSError as error:
        raise UsageError(f"cannot read the audit {path}: {error.strerror}; {hint}") from None
    except (UnicodeDecodeError, csv.Error):
        raise UsageError(f"{path} is not CSV in UTF-8; {hint}") from None


def _parse_number(entry: Entry, column: str) -> float:
    """NaN for an absent, empty or damaged cell."""
    try:
        return float(entry.get(column, ""))
    except ValueError:
        return math.nan


def _format_settings(row: Row) -> set[str]:
    settings = row.representative.identity.settings
    return {f"{name}={format_value(value)}" for name, value in settings.items()}


def _parse_settings(entry: Entry) -> set[str]:
    return set(entry["label"].removeprefix(entry["method"]).removeprefix(":").split(",")) - {""}


def _format_outcome(entry: Entry) -> str:
    if _has_failed(entry):
        return "REFUTED" if entry["refuted"].lower() == "true" else "BROKEN"
    if not _is_complete(entry):
        return f"incomplete ({entry['status']})"
    return entry["verdict"] + " (exact)" * _is_exact(entry)


def _get_severity(entry: Entry) -> tuple[bool, ...]:
    """A sort key under which the worst finding comes first."""
    is_biased = entry["verdict"] == "biased"
    return not _has_failed(entry), not _is_complete(entry), not is_biased, _is_exact(entry)


def _is_complete(entry: Entry) -> bool:
    """False after a timeout, or for an invalid pair of method and layer."""
    return entry.get("status", "") in ("", "ok")


def _has_failed(entry: Entry) -> bool:
    is_refuted = entry["refuted"].lower() == "true"
    return is_refuted or (_is_complete(entry) and entry["passed"].lower() != "true")


def _is_exact(entry: Entry) -> bool:
    return entry["exact"].lower() == "true"
