"""A table whose cells remember their row in the file, and the search for its header."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.columns import normalize_name
from harness.errors import UsageError, create_unknown_name_error

HEAD_ROWS = 1000
MAX_TITLE_ROWS = 20
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
# Neo4j's bulk format, such as `personId:ID(Person)`, and the names in its APOC exports.
NEO4J_FIELD = re.compile(r".*:(ID|START_ID|END_ID|LABEL|TYPE)(\(.*\))?(\{.*\})?")
NEO4J_KEYS = {
    "ID": "_id",
    "START_ID": "_start",
    "END_ID": "_end",
    "LABEL": "_labels",
    "TYPE": "_type",
}
PANDAS_INDEX = re.compile(r"|unnamed:_0(\.\d+)?|_index_level_0_")


class Row(NamedTuple):
    number: int
    cells: list[str]


class RaggedRowError(UsageError):
    def __init__(self, source: str, row: Row, width: int) -> None:
        super().__init__(
            f"{source}, row {row.number}: expected {width} cells like the other rows, "
            f"got {len(row.cells)}: {' '.join(row.cells)[:60]!r}"
        )


@dataclass(frozen=True, eq=False)
class Column:
    """A column of the file `source`.

    Attributes:
        name: Its header, which may be empty.
        number: Its position in the table, from 1.
        rows: For each value, its row in the file, from 1.
        decimal: The decimal mark that the file's other cells suggest, if any.
    """

    source: str
    name: str
    number: int
    values: pa.ChunkedArray
    rows: np.ndarray
    decimal: str | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def title(self) -> str:
        return repr(self.name) if self.name else str(self.number)

    @property
    def feature_name(self) -> str:
        return self.name or str(self.number)

    @cached_property
    def key(self) -> str:
        field = NEO4J_FIELD.fullmatch(self.name)
        return NEO4J_KEYS[field[1]] if field else normalize_name(self.name)

    @cached_property
    def text(self) -> pa.ChunkedArray:
        """The values as text, with "" for an empty cell and a list written as [a, b]."""
        values = self.values
        if pa.types.is_nested(values.type.value_type if is_list(values.type) else values.type):
            raise self.build_error(0, "a flat value (flatten or --ignore the column)")
        if is_list(values.type):
            items = pc.binary_join(values.cast(pa.list_(pa.string())), ", ")
            values = pc.binary_join_element_wise("[", items, "]", "")
        elif pa.types.is_floating(values.type):  # As pandas stores integers with gaps.
            values = pc.if_else(pc.is_nan(values), None, values)
        text = values if values.type == pa.string() else values.cast(pa.string())
        return pc.utf8_trim_whitespace(text.fill_null("") if text.null_count else text)

    @cached_property
    def is_filled(self) -> np.ndarray:
        return np.asarray(pc.binary_length(self.text)) > 0

    @property
    def is_counter(self) -> bool:
        cells = self.head.text.to_pylist()
        return cells in ([str(index + first) for index in range(len(cells))] for first in (0, 1))

    @cached_property
    def head(self) -> Self:
        """The first cells, which are evidence enough for most decisions."""
        return self.get_head(HEAD_ROWS)

    def get_head(self, count: int) -> Self:
        return replace(self, values=self.values[:count], rows=self.rows[:count])

    def take(self, indices: np.ndarray) -> Self:
        """The cells at `indices`, and an empty cell for -1."""
        if len(indices) == len(self) and (indices == np.arange(len(self))).all():
            return self
        values = self.values.take(pa.array(indices, mask=indices < 0))
        return replace(self, values=values, rows=self.rows[indices])

    def build_error(self, index: int | np.integer, expected: str, remedy: str = "") -> UsageError:
        value = self.values[int(index)].as_py()
        shown = "an empty cell" if value in ("", None) else repr(value)[:60]
        return UsageError(
            f"{self.source}, row {self.rows[index]}, column {self.title}: "
            f"expected {expected}, got {shown}{remedy and '; '}{remedy}"
        )


@dataclass(frozen=True)
class Table:
    """Columns of equal length.

    Attributes:
        has_header: None until `find_header` has decided, with the header among the rows.
        ragged: Rows that have another number of cells. Above the data they are titles.
        comment: The comment above the first row, where NumPy and SNAP write the header.
    """

    source: str
    columns: list[Column]
    has_header: bool | None
    ragged: Sequence[Row] = ()
    comment: Row | None = None
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.columns[0])

    def get_rows(self, count: int) -> list[Row]:
        texts = (column.head.text if count <= HEAD_ROWS else column.text for column in self.columns)
        cells = [text[:count].to_pylist() for text in texts]
        numbers = self.columns[0].rows[:count].tolist()
        return [Row(number, row) for number, *row in zip(numbers, *cells, strict=True)]

    def select(self, keys: Collection[str]) -> list[Column]:
        return [column for column in self.columns if column.key in keys]

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, columns=[column.take(indices) for column in self.columns])

    def is_index(self, column: Column) -> bool:
        """Whether pandas or R wrote the column for the row index."""
        return bool(self.has_header and PANDAS_INDEX.fullmatch(column.key)) and (
            column.number == 1 or column.name != ""
        )

    def find_header(
        self,
        keys: Collection[str],
        guess: Callable[[list[Row]], int | None],
        notes: list[str],
        is_node_id: Callable[[str], object] = NUMBER.fullmatch,
    ) -> Self:
        """The table below its titles and its header, which is the top row with one of `keys`.

        Without such a row, `guess` gives the header's index among the first rows, or None.
        """
        if self.has_header is not None:
            return self
        width, rows = len(self.columns), self.get_rows(2 * MAX_TITLE_ROWS)
        # A spreadsheet pads a title with empty cells, so width alone does not make a data row.
        full = [row for row in rows if any(row.cells[1:]) or is_node_id(row.cells[0])] or rows
        top = sorted([*rows, *self.ragged])
        header = _find_named_row([*filter(None, [self.comment]), *top], rows, keys, width)
        if header is None and (index := guess(full)) is not None:
            header = full[index]
        if header is None:
            start = next(row for row in top if row is full[0] or is_node_id(row.cells[0])).number
        else:
            start = header.number + 1
        if damaged := [row for row in self.ragged if row.number >= start]:
            raise RaggedRowError(self.source, damaged[0], width)
        titles = [row for row in top if row.number < start and row is not header]
        for title in titles:
            notes.append(f"Skipped a title in {self.source}: {' '.join(title.cells)[:60]!r}")
        names = [""] * width if header is None else header.cells
        if len(names) < width:  # Rows end with a delimiter, or R left the row names unnamed.
            names = ["", *names] if self.columns[-1].is_filled.any() else [*names, ""]
        first = np.searchsorted(self.columns[0].rows, start)
        columns = [
            replace(c, name=name.lstrip("#% "), values=c.values[first:], rows=c.rows[first:])
            for c, name in zip(self.columns, names, strict=False)
        ]
        return replace(self, columns=columns, has_header=header is not None, ragged=())


def _find_named_row(
    top: list[Row], rows: list[Row], keys: Collection[str], width: int
) -> Row | None:
    for row in top:
        numbers = [cell for cell in row.cells if NUMBER.fullmatch(cell)]
        is_data = len(row.cells) > 1 and (
            row.cells[0] in numbers or not all(map(str.isdecimal, numbers))
        )
        if is_data and row in rows:  # From here on, a word such as "class" is a value.
            return None
        filled_width = max((i for i, cell in enumerate(row.cells, 1) if cell), default=0)
        if not min(2, width) <= filled_width <= width <= len(row.cells) + 1:
            continue
        for index, cell in enumerate(row.cells[:width]):
            is_name = normalize_name(cell) in keys or NEO4J_FIELD.fullmatch(cell)
            if is_name and all(other is row or other.cells[index] != cell for other in rows):
                return row
    return None


def find_column(name: str, *tables: Table) -> Column:
    """The column with this name, or else the first table's with this number, counted from 1."""
    for table in tables:
        exact = [column for column in table.columns if column.name == name]
        if len(matches := exact or table.select([normalize_name(name)])) > 1:
            raise UsageError(
                f"{table.source} has {len(matches)} columns named {name!r}; give a number"
            )
        if matches:
            return matches[0]
    table = tables[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1]
    if not table.has_header:
        raise UsageError(
            f"{table.source} has no header, so no column {name!r}; "
            f"give a number from 1 to {len(table.columns)}"
        )
    names = [column.name for each in tables for column in each.columns if column.name]
    raise UsageError(f"{table.source}: {create_unknown_name_error('column', name, names)}")


def list_columns(columns: Sequence[Column]) -> str:
    titles = [column.title for column in columns]
    if len(titles) > 8:
        return f"{len(titles):,} columns, {', '.join(titles[:3])} ... {titles[-1]}"
    return f"column{'s' * (len(titles) > 1)} {', '.join(titles)}"


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def match_cells(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern))


def encode_cells(text: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """Each cell's index among the distinct values, and those values."""
    values = pc.unique(text)
    return pc.index_in(text, values).to_numpy(), values.to_pylist()
