"""A Table from a DataFrame, or from a text, Parquet or Excel file."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from harness.data.importing.delimited import read_delimited
from harness.data.importing.files import (
    check_document_size,
    get_suffix,
    is_gzipped,
    measure_zip,
    read_document,
    report_read_errors,
)
from harness.data.importing.table import Column, Table
from harness.data.limits import check_memory
from harness.errors import UsageError, create_unknown_name_error

WORKBOOK_SUFFIXES = ("xlsx", "xlsm", "xlsb", "xls", "ods")


def resolve_path(source: Any) -> Path | None:
    """The file that `source` names, without a `#Sheet` suffix. None for data in memory."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if not path.exists() and "#" in path.name:
        workbook = path.with_name(path.name.rpartition("#")[0] or path.name)
        path = workbook if get_suffix(workbook) in WORKBOOK_SUFFIXES else path
    if not path.is_file():
        raise UsageError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    return path


def read_table(source: Any, role: str) -> Table:
    """`role` is nodes, edges, features or labels. It names a DataFrame, and selects a sheet."""
    if (path := resolve_path(source)) is None:
        return convert_frame(source, f"the {role} DataFrame")
    with report_read_errors(path):
        if {".parquet", ".pq"} & {suffix.lower() for suffix in path.suffixes}:
            return _read_parquet(path)
        if get_suffix(path) in WORKBOOK_SUFFIXES:
            return _read_workbook(path, Path(source).name.removeprefix(path.name)[1:], role)
        return read_delimited(path)


def build_table(source: str, names: list[str], arrays: list[Any], has_header: bool | None) -> Table:
    if not arrays:
        raise UsageError(f"{source} has no columns")
    rows = np.arange(1, len(arrays[0]) + 1)
    columns = [
        Column(source, name.strip(), number, _as_plain_chunks(values), rows)
        for number, (name, values) in enumerate(zip(names, arrays, strict=True), 1)
    ]
    return Table(source, columns, has_header)


def convert_frame(frame: Any, source: str) -> Table:
    """The index becomes the first column, as in `to_csv`."""
    import pandas as pd

    if isinstance(frame, pd.Series):
        frame = frame.to_frame("label" if frame.name is None else frame.name)
    if not isinstance(frame, pd.DataFrame):
        raise UsageError(f"expected a file name or a DataFrame, got {type(frame).__name__}")
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    names = ["" if level.name is None else str(level.name) for level in levels]
    if names[0] in frame.columns:  # After set_index(drop=False).
        levels, names = levels[1:], names[1:]
    series = [*levels, *(frame.iloc[:, index] for index in range(frame.shape[1]))]
    return build_table(
        source, names + list(map(str, frame.columns)), [*map(_to_arrow, series)], True
    )


def _to_arrow(series: Any) -> Any:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Cells of several types.
        return pa.array(series.map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _as_plain_chunks(values: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    values = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(read_document(path) if is_gzipped(path) else path) as file:
        shape = file.metadata.num_rows, file.metadata.num_columns
        what = f"{path}, with {shape[0]:,} rows and {shape[1]:,} columns,"
        check_memory(what, 16 * shape[0] * shape[1])
        table = file.read()
    return build_table(str(path), table.column_names, table.columns, True)


def _read_workbook(path: Path, sheet: str, role: str) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    if get_suffix(path) != "xls":
        check_document_size(path, measure_zip(path))
    with (
        report_read_errors(path, CalamineError),
        CalamineWorkbook.from_path(path) as workbook,
    ):
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in workbook.sheet_names
        }
        if sheet and sheet not in sheets:
            raise UsageError(f"{path}: {create_unknown_name_error('sheet', sheet, sheets)}")
        names = [sheet] if sheet else [name for name in sheets if role[:-1] in name.lower()]
        names = names or [name for name in sheets if sheets[name].width > 1] or list(sheets)[:1]
        if len(names) > 1:
            raise UsageError(
                f"{path} has the sheets {', '.join(names)}; choose one as '{path}#{names[0]}'"
            )
        selected = sheets[names[0]]
        rows = [list(map(_format_cell, row)) for row in selected.to_python()]
    if not (indices := [index for index, row in enumerate(rows) if any(row)]):
        raise UsageError(f"{path} has no rows")
    arrays = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
    numbers = np.array(indices) + selected.start[0] + 1  # type: ignore[index]
    columns = [
        Column(str(path), "", number, pa.chunked_array([values.take(indices)]), numbers)
        for number, values in enumerate(arrays, 1)
    ]
    return Table(str(path), columns, None)


def _format_cell(value: object) -> str:
    return (
        str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()
    )
