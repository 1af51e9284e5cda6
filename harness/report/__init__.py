"""Tables, figures and a page, made from records and nothing else."""

from harness.csv_text import to_csv
from harness.report.api import curves, export, format_table, table, write_report
from harness.report.cells import Cell, Column, Table
from harness.report.latex import to_latex
from harness.report.markdown import to_markdown

__all__ = [
    "Cell",
    "Column",
    "Table",
    "curves",
    "export",
    "format_table",
    "table",
    "to_csv",
    "to_latex",
    "to_markdown",
    "write_report",
]
