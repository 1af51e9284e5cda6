"""The cells of non-numeric columns, which an import keeps so that a model can encode them."""

import numpy as np
import pyarrow as pa

from harness.data.importing.sources import build_table
from harness.data.importing.table import Column


def serialize_cells(columns: list[Column]) -> np.ndarray | None:
    if not columns:
        return None
    table = pa.table([column.text for column in columns], [c.feature_name for c in columns])
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), dtype=np.uint8)


def deserialize_cells(source: str, content: np.ndarray) -> list[Column]:
    table = pa.ipc.open_file(pa.py_buffer(content)).read_all()
    return build_table(source, table.column_names, table.columns, True).columns


def format_numbers(name: str, numbers: np.ndarray) -> Column:
    """The cells of a numeric column, which are not kept because its features restore them."""
    return build_table(name, [name], [pa.array(numbers.ravel(), from_pandas=True)], True).columns[0]
