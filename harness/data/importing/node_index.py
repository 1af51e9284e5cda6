"""Node ids, and the lookup of the ids that edges, features and labels refer to."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.importing.table import Column, match_cells
from harness.data.labels import WHOLE_NUMBER

PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,17})$"
DECIMAL = r"^-?\d+[.,]\d+([eE][-+]?\d+)?$"  # As NumPy's savetxt and pandas write integers.
TOTALS = r"(?i)^(grand )?(totals?|sum):?$"


def parse_ids(column: Column) -> pa.ChunkedArray:
    """int64 if every cell is a plain integer, and text otherwise, so that 007 is not 7."""
    if pa.types.is_signed_integer(column.values.type) and not column.values.null_count:
        return column.values.cast(pa.int64())
    is_plain = match_cells(column.text, PLAIN_INTEGER)
    if is_plain.all() or (is_plain | match_cells(column.text, DECIMAL)).all():
        integers = parse_integers(column)
        return column.text if integers.null_count else integers
    return column.text


def find_ids(columns: list[Column], ids: pa.Array) -> np.ndarray:
    """A row for each column, with the index of each cell among `ids`, or -1."""
    is_text = ids.type == pa.string()
    values = [column.text if is_text else parse_integers(column) for column in columns]
    cells = pa.chunked_array([chunk for each in values for chunk in each.chunks], ids.type)
    indices = pc.index_in(cells, ids)
    if indices.null_count and is_text:
        indices = pc.coalesce(indices, pc.index_in(_normalize(cells), _normalize(ids)))
    return indices.fill_null(-1).to_numpy().reshape(len(columns), -1)


def measure_coverage(column: Column, ids: pa.Array | pa.ChunkedArray) -> float:
    """The fraction of the column's first distinct values that are among `ids`."""
    head = column.head
    cells = pc.unique(head.text if ids.type == pa.string() else parse_integers(head))
    distinct_count = len(pc.unique(head.text))
    return len(pc.unique(ids.filter(pc.is_in(ids, cells.drop_null())))) / max(distinct_count, 1)


class NodeIndex:
    """The listed nodes in their order, followed by those that only other files mention."""

    def __init__(self, column: Column, unlisted_nodes: str | None, notes: list[str]) -> None:
        self.source, self.unlisted_nodes, self.notes = column.source, unlisted_nodes, notes
        if not column.is_filled.all():
            raise column.build_error(column.is_filled.argmin(), "a node id")
        cells = parse_ids(column)
        self.ids = pc.unique(cells)
        self.listed_count = len(self.ids)
        # For each row of the node table, its node.
        is_unique = len(self.ids) == len(cells)
        self.row_nodes = np.arange(len(cells)) if is_unique else find_ids([column], self.ids)[0]

    def __len__(self) -> int:
        return len(self.ids)

    def resolve(self, columns: list[Column]) -> np.ndarray:
        """Like `find_ids`, but adds unlisted nodes, unless they are to be dropped."""
        indices = find_ids(columns, self.ids)
        if indices.min(initial=0) >= 0:
            return indices
        for column in columns:
            if not column.is_filled.all():
                raise column.build_error(column.is_filled.argmin(), "a node id")
        unlisted = [
            c.take(np.flatnonzero(row < 0)) for c, row in zip(columns, indices, strict=True)
        ]
        unlisted = [column for column in unlisted if len(column)]
        if self.unlisted_nodes == "drop":
            count = np.count_nonzero((indices < 0).any(axis=0))
            self.notes.append(
                f"Rows of {columns[0].source} dropped for an unlisted node: {count:,}"
            )
            return indices
        values = [parse_integers(column) for column in unlisted]
        is_integer = self.ids.type != pa.string() and not any(v.null_count for v in values)
        values = values if is_integer else [column.text for column in unlisted]
        new_ids = pc.unique(pa.chunked_array([c for v in values for c in v.chunks])).sort()
        if self.unlisted_nodes is None:
            self._check_unlisted(columns, unlisted, new_ids, indices)
        self.ids = pa.concat_arrays([self.ids.cast(new_ids.type), new_ids])
        self.notes.append(
            f"Nodes added from {columns[0].source}, which {self.source} does not list: "
            f"{len(new_ids):,}, such as {new_ids[0].as_py()!r}"
        )
        return find_ids(columns, self.ids)

    def to_numpy(self) -> np.ndarray:
        ids = self.ids.to_numpy(zero_copy_only=False)
        return ids.astype(str) if self.ids.type == pa.string() else ids

    def _check_unlisted(
        self, columns: list[Column], unlisted: list[Column], new_ids: pa.Array, found: np.ndarray
    ) -> None:
        """Unlisted nodes are ordinary, unless they look like a mismatch between the files."""
        expected = f"a node id in {self.source}"
        remedy = "if it is another node, give --unlisted-nodes add (or drop)"
        is_used = np.bincount(found[found >= 0], minlength=len(self)) > 0
        if is_used.sum() < min(len(new_ids), len(self) / 2):
            problem = "most ids differ between the two, so check --id, --source and --target"
            raise unlisted[0].build_error(0, expected, f"{problem}; {remedy}")
        if (is_foreign := (found < 0).all(axis=1)).any():
            column = columns[is_foreign.argmax()]
            raise column.build_error(
                0,
                expected,
                f"no cell of this column is one, so check --source and --target; {remedy}",
            )
        if new_ids.type == pa.int64():
            ids = self.ids.to_numpy()
            first, last = ids.argmin(), ids.argmax()
            shifts = [([ids[first] - 1], is_used[last]), ([ids[last] + 1], is_used[first])]
            if len(new_ids) == 1 and np.ptp(ids) < len(ids) and (new_ids.tolist(), False) in shifts:
                problem = "one file seems to count from 0 and the other from 1"
                raise unlisted[0].build_error(0, expected, f"{problem}; {remedy}")
            return
        for column in unlisted:
            if self.ids.type != pa.string():
                is_suspect = np.asarray(pc.is_null(parse_integers(column)))
            else:
                is_suspect = np.asarray(
                    pc.is_in(_normalize_ids(column.text), _normalize_ids(self.ids))
                )
                is_suspect = is_suspect | match_cells(column.text, rf"{TOTALS}|^(nan|null|n/?a)$")
            if is_suspect.any():
                raise column.build_error(is_suspect.argmax(), expected, remedy)


def parse_integers(column: Column) -> pa.ChunkedArray:
    """int64, with null for a cell that is no whole number."""
    is_native = column.values.type == pa.string() or pa.types.is_integer(column.values.type)
    try:
        return (column.values if is_native else column.text).cast(pa.int64())
    except pa.ArrowInvalid:
        text = pc.replace_substring_regex(column.text, WHOLE_NUMBER, r"\1")
    integers = pc.if_else(match_cells(text, r"^-?\d{1,18}$"), text, None).cast(pa.int64())
    decimals = pc.if_else(match_cells(text, r"^-?\d+\.?\d*[eE][-+]?\d+$"), text, None)
    floats = decimals.cast(pa.float64())
    is_intact_store = pc.and_(pc.equal(floats, pc.floor(floats)), pc.less(pc.abs(floats), 2.0**53))
    return pc.coalesce(integers, pc.if_else(is_intact_store, floats, None).cast(pa.int64()))


def _normalize(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_normalize(pc.replace_substring_regex(text, WHOLE_NUMBER, r"\1"), "NFD")


def _normalize_ids(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Equal for ids that differ as a typing or spreadsheet error would."""
    lower = pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))
    return pc.replace_substring_regex(lower, r"^0+|\s|\.$", "")
