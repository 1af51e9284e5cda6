"""Tables, exports and reports from directories, DataFrames or records."""

import os
from pathlib import Path

import pandas as pd

from harness.csv_text import to_csv
from harness.errors import UsageError, create_unknown_name_error
from harness.records.frame import build_curves_frame, build_runs_frame
from harness.report.advice import build_advice
from harness.report.frame import build_advice_frame, build_paired_runs_frame, build_summary_frame
from harness.report.latex import to_latex
from harness.report.layout import build_tables
from harness.report.markdown import to_markdown
from harness.report.sources import Source, list_directories, list_items, load_records
from harness.report.summary import Names, Section, select_rows, summarise_records
from harness.report.verdicts import Audit, find_audit, read_audit

_MARKUPS = {"markdown": to_markdown, "latex": to_latex}


def table(
    source: Source,
    *,
    datasets: Names = None,
    methods: Names = None,
    target: float | None = None,
    baseline: str | None = None,
    columns: Names = None,
) -> pd.DataFrame:
    """The numbers of the tables, with one row per table row.

    Args:
        source: A directory, a DataFrame that this API returned, a Record, or a list of these.
        datasets: The data sets to show. Like `methods`, it changes no number.
        methods: The methods to show.
        target: The validation score, in percent, for the time to target.
        baseline: The method, or a row's label, from which paired differences are taken.
        columns: The columns to show after those that name the row.
    """
    sections = select_rows(_load_sections(source, target, baseline), datasets, methods)
    return build_summary_frame(sections, _parse_columns(columns))


def format_table(
    source: Source,
    format: str = "markdown",
    *,
    datasets: Names = None,
    methods: Names = None,
    target: float | None = None,
    baseline: str | None = None,
    columns: Names = None,
) -> str:
    """The tables as "markdown", "latex" or "csv" text that ends in a newline. See `table`."""
    if format not in (*_MARKUPS, "csv"):
        raise create_unknown_name_error("format", format, [*_MARKUPS, "csv"])
    sections = select_rows(_load_sections(source, target, baseline), datasets, methods)
    if format == "csv":
        return to_csv(build_summary_frame(sections, _parse_columns(columns)))
    return _MARKUPS[format](build_tables(sections, _parse_columns(columns)))


def write_report(
    source: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    datasets: Names = None,
    methods: Names = None,
    target: float | None = None,
    baseline: str | None = None,
    columns: Names = None,
    audit: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Writes report.html and its files, and returns the recommendations, one per row.

    `out` defaults to the first directory of `source`. `audit` is the directory given to
    `audit --out`, or its CSV file, and defaults to the audits beside the records. See `table` for
    the other parameters.
    """
    # These import Matplotlib, which tables do not need.
    from harness.report.outputs import ReportWriter
    from harness.report.page import PageWriter
    from harness.report.palette import Palette

    items = list_items(source)
    directories = list_directories(items) or ([Path(out)] if out else [])
    if not directories:
        raise UsageError("the source has no directory to write the report to, so give one as `out`")
    audit_paths = [Path(audit)] if audit else filter(None, map(find_audit, directories))
    verdicts = Audit(entry for path in audit_paths for entry in read_audit(path))
    all_sections = _load_sections(items, target, baseline)
    sections = select_rows(all_sections, datasets, methods)
    advice = build_advice(sections, verdicts)
    palette, writer = Palette(all_sections), ReportWriter(Path(out or directories[0]))
    PageWriter(sections, advice, verdicts, palette, _parse_columns(columns), writer).write_page()
    return build_advice_frame(advice)


def export(source: Source, *, baseline: str | None = None) -> pd.DataFrame:
    """One row per current run. With `baseline`, also its differences from that method's run."""
    records = load_records(source)
    if baseline is None:
        return build_runs_frame(records)
    return build_paired_runs_frame(records, summarise_records(records, baseline=baseline))


def curves(source: Source) -> pd.DataFrame:
    """The learning curves, with one row per validation of each finished run."""
    return build_curves_frame(load_records(source))


def _load_sections(source: Source, target: float | None, baseline: str | None) -> list[Section]:
    if target is not None and not 0 <= target <= 100:
        raise UsageError(f"the target is a score in percent, from 0 to 100, not {target:g}")
    return summarise_records(load_records(source), target, baseline)


def _parse_columns(columns: Names) -> list[str]:
    text = columns if isinstance(columns, str) else ",".join(columns or ())
    return list(dict.fromkeys(text.replace(",", " ").split()))
