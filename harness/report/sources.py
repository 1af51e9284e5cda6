"""Loads the records that a table or a report is made from."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from harness.errors import UsageError
from harness.records import Record, Store
from harness.records.frame import extract_records
from harness.records.supersession import filter_current_records

type SourceItem = str | os.PathLike[str] | pd.DataFrame | Record
type Source = SourceItem | Iterable[SourceItem]


def list_items(source: Source) -> list[SourceItem]:
    if isinstance(source, Iterable) and not isinstance(source, str | pd.DataFrame):
        return list(source)
    return [source]


def list_directories(items: list[SourceItem]) -> list[Path]:
    return [Path(item) for item in items if isinstance(item, str | os.PathLike)]


def load_records(source: Source) -> list[Record]:
    """The current records of all items, as if they were in one directory."""
    groups = list(map(_load_item, list_items(source)))
    # The same run may be in several items, which is no supersession.
    unique = {(run.identity.key, run.current_since): run for group in groups for run in group}
    if not unique:
        raise UsageError("there are no records to report")
    return filter_current_records(unique.values())


def _load_item(item: SourceItem) -> list[Record]:
    if isinstance(item, str | os.PathLike):
        return Store(item).load()
    if isinstance(item, pd.DataFrame):
        return extract_records(item)
    if isinstance(item, Record):
        return [item]
    raise UsageError(f"expected a directory, a DataFrame or a Record, got {type(item).__name__}")
