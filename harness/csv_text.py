"""CSV that a spreadsheet can open safely."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def to_csv(frame: "pd.DataFrame") -> str:
    """The frame as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""
    text = frame.select_dtypes(exclude=["number", "bool"])
    escaped = {name: text[name].map(_escape_formula) for name in text}
    return str(frame.assign(**escaped).to_csv(index=False, lineterminator="\n"))


def _escape_formula(value: object) -> object:
    if not isinstance(value, str):
        return value
    # The CSV writer quotes only the line ending in use, and a carriage return would start a row.
    text = value.replace("\r", "\n")
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
