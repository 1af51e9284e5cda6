"""Which cells of an edge file are the endpoints, judged by whether they are node ids."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from harness.data.columns import normalize_name
from harness.data.importing.graph_files import EdgeFile
from harness.data.importing.node_index import NodeIndex, find_ids, measure_coverage, parse_integers
from harness.data.importing.options import ImportOptions
from harness.data.importing.sources import build_table
from harness.data.importing.table import (
    NUMBER,
    Column,
    RaggedRowError,
    Row,
    Table,
    find_column,
    list_columns,
)
from harness.data.importing.values import parse_numbers
from harness.data.limits import check_graph_size
from harness.errors import UsageError

SOURCE_KEYS = ("_start", "source", "src", "from", "source_id", "src_id", "from_id", "fromnodeid")
TARGET_KEYS = (
    "_end",
    "target",
    "dst",
    "to",
    "target_id",
    "dst_id",
    "to_id",
    "tonodeid",
    "destination",
)
KEY_PAIRS = (("u", "v"), ("node1", "node2"), ("node_1", "node_2"), ("id1", "id2"), ("id_1", "id_2"))
ATTRIBUTE_KEY = re.compile(
    r"(edge_?)?(id|index|weight|type|label)|w|value|count|rating|sign|amount|time(stamp)?|ts|year"
)
ZERO_OR_ONE = {"0", "1", "0.0", "1.0", "False", "True", "FALSE", "TRUE", "false", "true"}
ADJACENCY_LIST_HINT = "if a row lists a node and its neighbours, give --edge-format adjacency-list"


def sample_endpoints(file: EdgeFile) -> list[Column]:
    """Columns that may hold node ids, as evidence for the node table's id column."""
    if not isinstance(table := file.content, Table):
        return []
    first_cells = table.get_rows(1)[0].cells if table.has_header is None else None
    keys = [c.key for c in table.columns] if not first_cells else map(normalize_name, first_cells)
    endpoint_keys = (*SOURCE_KEYS, *TARGET_KEYS)
    named = [c for c, key in zip(table.columns, keys, strict=True) if key in endpoint_keys]
    return named or [c for c in table.columns[:10] if not pa.types.is_nested(c.values.type)]


def read_edges(
    file: EdgeFile, nodes: NodeIndex, options: ImportOptions, notes: list[str]
) -> tuple[np.ndarray, Column | None]:
    """The edges as (2, edges) node indices, and their time column if the table has it."""
    times = None
    if isinstance(file.content, Table):
        reader = _TableReader(file, nodes, options, notes)
        endpoints, times = reader.select_endpoints(file.content), reader.time_column
    else:
        endpoints = _name_matrix_entries(file.source, file.content, nodes, notes)
    check_graph_size(len(nodes), len(endpoints[0]))
    edge_index = nodes.resolve(endpoints)
    if not options.unlisted_nodes:
        return edge_index, times
    kept = np.flatnonzero((edge_index >= 0).all(axis=0))
    return edge_index[:, kept], None if times is None else times.take(kept)


class _TableReader:
    def __init__(
        self, file: EdgeFile, nodes: NodeIndex, options: ImportOptions, notes: list[str]
    ) -> None:
        self.source, self.format = file.source, file.format
        self.nodes, self.options, self.notes = nodes, options, notes
        self.time_column: Column | None = None

    def select_endpoints(self, table: Table) -> list[Column]:
        if (layout := self.format or self._detect_layout(table)) == "adjacency-matrix":
            return self._read_adjacency_matrix(table)
        if layout == "edge-index":
            self.notes.append(f"{self.source} has a row of sources and a row of targets")
            return self._transpose(table)
        table = self._find_header(table)
        if len(table.select(["_id", "_start"])) == 2:  # Neo4j's nodes and edges in one file.
            table = table.take(np.flatnonzero(table.select(["_start"])[0].is_filled))
        self.time_column = self._find_time_column(table)
        endpoints = self._choose_columns(table)
        self.notes.append(
            f"{self.source} has {'a' if table.has_header else 'no'} header; "
            f"edges join {list_columns(endpoints)}"
        )
        others = [c for c in table.columns if c not in endpoints and not table.is_index(c)]
        others = [c for c in others if c is not self.time_column]
        if others := [c for c in others if c.name or c.is_filled.any()]:
            self.notes.append(
                f"Dropped, as edges carry no weight or attribute: {list_columns(others)}"
            )
        return endpoints

    def _find_time_column(self, table: Table) -> Column | None:
        """A number counts the node table's columns, unless there are no labels to split."""
        if not (name := self.options.time_column):
            return None
        has_name = not name.isdecimal() and table.select([normalize_name(name)])
        return find_column(name, table) if has_name or self.options.no_labels else None

    def _match_ids(self, cells: list[str]) -> np.ndarray:
        (column,) = build_table(self.source, [""], [pa.array(cells, pa.string())], False).columns
        return find_ids([column], self.nodes.ids)[0] >= 0

    def _detect_layout(self, table: Table) -> str | None:
        row_count, width = len(table), len(table.columns)
        if width < 3 or row_count > width + 1 or table.ragged or self.options.source:
            return None
        rows = [row.cells for row in table.get_rows(row_count)]
        names = [column.name for column in table.columns] if table.has_header else rows[0]
        if row_count == 2 and rows[0][0] in SOURCE_KEYS and rows[1][0] in TARGET_KEYS:
            return "edge-index"
        if {*map(normalize_name, names)} & {*SOURCE_KEYS, *TARGET_KEYS}:
            return None
        inner = {cell for row in rows[1:] for cell in row[1:]} - ZERO_OR_ONE
        if abs(row_count - width) <= 1 and all(NUMBER.fullmatch(cell or "0") for cell in inner):
            has_all_nodes = width - self.nodes.listed_count in (0, 1)
            is_binary = not inner and {*names, *(row[0] for row in rows)} <= ZERO_OR_ONE
            if width > 8 or (has_all_nodes and (width > 3 or is_binary or not names[0])):
                return "adjacency-matrix"
        has_counter = rows[0][1:] in (
            [str(index + first) for index in range(width - 1)] for first in (0, 1)
        )
        if row_count == 2 or (row_count == 3 and has_counter and width > 4):
            is_listed = self._match_ids(rows[-2] + rows[-1]).all()
            if is_listed and width > 4:
                return "edge-index"
            if is_listed and not table.has_header and rows[0][2:] != rows[1][2:]:
                raise UsageError(
                    f"{self.source} has two rows, which may be two edges, or the sources and the "
                    "targets; give --edge-format edge-list or edge-index"
                )
        return None

    def _transpose(self, table: Table) -> list[Column]:
        if len(table) not in (2, 3):
            raise UsageError(f"{self.source}: an edge-index has two rows, not {len(table):,}")
        rows = table.get_rows(3)
        start = int(table.is_index(table.columns[0]) or rows[0].cells[0] in ("", *SOURCE_KEYS))
        arrays = [pa.array(row.cells[start:]) for row in rows[-2:]]
        return build_table(f"{self.source} (transposed)", ["", ""], arrays, False).columns

    def _read_adjacency_matrix(self, table: Table) -> list[Column]:
        """Its rows and columns are either numbered, or named by a header."""
        if table.has_header is None:
            has_header = len(table) > len(table.columns) or not table.columns[0].is_filled[0]
            corner = table.get_rows(1)[0].cells[0]
            has_header = has_header or not (NUMBER.fullmatch(corner) or corner in ZERO_OR_ONE)
            table = table.find_header((), lambda _: 0 if has_header else None, self.notes)
        columns = table.columns[-len(table) :]
        if len(table.columns) - len(table) not in (0, 1):
            raise UsageError(f"{self.source}: expected a square adjacency matrix")
        weights = [parse_numbers(column, self.options.decimal) for column in columns]
        if any(values is None for values in weights):
            raise UsageError(f"{self.source}: expected numbers in the adjacency matrix")
        matrix = sp.coo_array(np.nan_to_num(np.column_stack(weights)))  # type: ignore[arg-type]
        names = [column.name for column in columns]
        if not table.has_header or names == [f"V{index + 1}" for index in range(len(names))]:
            return _name_matrix_entries(self.source, matrix, self.nodes, self.notes)  # As in R.
        if not self._match_ids(names).all() and names == list(map(str, range(len(names)))):
            return _name_matrix_entries(self.source, matrix, self.nodes, self.notes)
        self.notes.append(f"{self.source} is an adjacency matrix; its weights are dropped")
        targets = pa.array(names)
        sources = table.columns[0].text if len(table.columns) > len(table) else targets
        if set(sources.to_pylist()) != set(names):  # A row index.
            sources = targets
        arrays = [sources.take(matrix.row), targets.take(matrix.col)]
        return build_table(self.source, ["", ""], arrays, False).columns

    def _find_header(self, table: Table) -> Table:
        given = [n for n in (self.options.source, self.options.target) if n and not n.isdecimal()]
        known = [*SOURCE_KEYS, *TARGET_KEYS]
        # In a graph of words, "from" and "to" are nodes.
        keys = {key for key, is_id in zip(known, self._match_ids(known), strict=True) if not is_id}
        keys = set() if self.format == "edge-list" else keys | set(map(normalize_name, given))
        try:
            return table.find_header(
                keys,
                lambda rows: self._guess_header(table, rows),
                self.notes,
                lambda cell: NUMBER.fullmatch(cell) or self._match_ids([cell])[0],
            )
        except RaggedRowError as error:
            raise UsageError(f"{error}; {ADJACENCY_LIST_HINT}") from error

    def _guess_header(self, table: Table, rows: list[Row]) -> int | None:
        if self.format is not None:
            return 0 if self.format == "table" else None
        cells = rows[0].cells
        if not cells[0] and any(cells[1:]) and len(cells) > 2 and rows[-1].cells[0]:
            return 0  # pandas leaves the index unnamed.
        if table.delimiter == "," and cells == [str(index) for index in range(len(cells))]:
            return 0 if len(cells) > 3 or self._is_default_header(table) else None
        if cells[1:2] == [str(len(table) - 1)] and not self._match_ids(cells[:2]).all():
            return 0  # The numbers of nodes and of edges.
        is_foreign = [not self._match_ids(row.cells).any() for row in rows[:3]]
        index = int(is_foreign == [True, True, False] and all(rows[1].cells[:2]))  # Below a title.
        cells = rows[index].cells
        if not is_foreign[index] or any(map(NUMBER.fullmatch, cells[:2])):
            return None
        below = [row.cells for row in rows[index + 1 :]]
        has_digits = [any(map(str.isdigit, "".join(row))) for row in (cells, *below)]
        if self.nodes.ids.type != pa.string() or (not has_digits[0] and all(has_digits[1:])):
            return index
        if any(pc.sum(pc.is_in(c.text, pa.array(cells[:2]))).as_py() > 1 for c in table.columns):
            return None
        if self._match_ids([cell for row in below for cell in row[:2]]).all():
            return index
        raise UsageError(
            f"{self.source}, row {rows[index].number}: {cells} may be a header, or an edge between "
            "unlisted nodes; give --edge-format table (with a header) or edge-list (without)"
        )

    def _is_default_header(self, table: Table) -> bool:
        """Whether a first row `0,1` is what pandas calls unnamed columns, and not an edge."""
        if self.nodes.ids.type == pa.string():
            return not self._match_ids(["0", "1"]).all()
        columns = (column.get_head(100_000) for column in table.columns[:2])
        src, dst = np.sort([parse_integers(c).fill_null(-1).to_numpy() for c in columns], axis=0)[
            :, 1:
        ]
        # The edge 0,1 is likely if it starts a sorted list, or if consecutive ids are often joined.
        if len(src) < 8 or (src[0] in (0, 1) and dst[0] == 2):
            return False
        if ((src == 0) & (dst == 1)).any():
            return True  # Either reading gives the same graph.
        if not np.isin([0, 1], [src, dst]).all():
            return not self._match_ids(["0", "1"]).all()
        consecutive = len(np.unique(src[dst == src + 1])) / len(np.unique([src, dst]))
        if 0 < consecutive < 0.1 and (np.diff(src) >= 0).all():
            raise UsageError(
                f"{self.source}, row 1: 0,1 may be pandas' default header, or an edge; "
                "give --edge-format table (with a header) or edge-list (without)"
            )
        return bool(consecutive < 0.1)

    def _choose_columns(self, table: Table) -> list[Column]:
        chosen = [
            [find_column(name, table)] if name else [c for k in keys for c in table.select([k])][:1]
            for name, keys in (
                (self.options.source, SOURCE_KEYS),
                (self.options.target, TARGET_KEYS),
            )
        ]
        endpoints = [*chosen[0], *chosen[1]]
        pairs = (table.select(keys) for keys in KEY_PAIRS)
        endpoints = endpoints or next((pair for pair in pairs if len(pair) == 2), [])
        free = [c for c in table.columns if c not in endpoints and c is not self.time_column]
        needed_count = 2 - len(endpoints)
        if len(free) > needed_count > 0:
            free = [c for c in free if not table.is_index(c)]
        if len(free) > needed_count > 0:
            free = self._filter_candidates(table, free, needed_count)
        if len(set(endpoints := [*endpoints, *free[:needed_count]])) < 2:
            raise UsageError(f"{self.source} needs two columns, for the two endpoints of an edge")
        values = {value for c in endpoints for value in pc.unique(c.head.text).to_pylist()}
        if len(table.columns) > 5 and len(table) > 5 and values <= ZERO_OR_ONE:
            raise UsageError(
                f"{self.source} looks like an adjacency matrix, but has {len(table):,} rows and "
                f"{len(table.columns):,} columns"
            )
        return endpoints

    def _filter_candidates(self, table: Table, free: list[Column], count: int) -> list[Column]:
        free = [c for c in free if not pa.types.is_nested(c.values.type)]
        unnamed = [column for column in free if not ATTRIBUTE_KEY.fullmatch(column.key)]
        free = unnamed if len(unnamed) >= count else free
        if len(free) == count or self.format == "edge-list":
            return free
        coverage = {column: measure_coverage(column, self.nodes.ids) for column in free[:50]}
        distinct = {column: len(pc.unique(column.head.text)) for column in coverage}
        reference = sorted(coverage.values())[-count]
        candidates = [column for column in coverage if coverage[column] >= 0.9 * reference]
        if not table.has_header and not free[0].is_counter and coverage[free[1]] > 0:
            candidates = [*free[:2], *(column for column in candidates if column not in free[:2])]
        # Small integer weights are node ids too, but they take few values.
        diversity = max(distinct[column] for column in candidates[:count])
        diverse = [column for column in candidates if 2 * distinct[column] > diversity]
        if table.has_header and len(diverse) == count:
            return diverse
        rivals = [column for column in candidates[count:] if column in diverse]
        is_first_unique = distinct[free[0]] == len(free[0].head)
        if rivals and reference > 0 and (table.has_header or is_first_unique):
            raise UsageError(
                f"{self.source}: {list_columns(candidates)} all hold node ids; choose two with "
                f"--source and --target, or, {ADJACENCY_LIST_HINT}"
            )
        return candidates


def _name_matrix_entries(
    source: str, matrix: sp.coo_array, nodes: NodeIndex, notes: list[str]
) -> list[Column]:
    """The ids of each entry's row and column: their numbers, or the node table's rows."""
    size, ids = matrix.shape[0], nodes.to_numpy()
    check_graph_size(size, matrix.nnz)
    endpoints = np.array(matrix.nonzero(), dtype=np.int64)
    is_integer = ids.dtype.kind == "i"
    first = next((n for n in (1, 0) if is_integer and n <= ids.min() <= ids.max() < size + n), None)
    if first is not None and (first == 0 or ids.max() == size):
        arrays, order = [pa.array(row + first) for row in endpoints], f"numbered from {first}"
    elif len(ids) == size:
        arrays, order = (
            [nodes.ids.take(row) for row in endpoints],
            f"in the order of {nodes.source}",
        )
    else:
        raise UsageError(
            f"{source} is an adjacency matrix of {size:,} nodes, and {nodes.source} lists "
            f"{len(ids):,}; list every node"
        )
    notes.append(f"{source} is an adjacency matrix, with nodes {order}; its weights are dropped")
    table = build_table(source, ["", ""], arrays, False)
    return [replace(column, rows=endpoints[0] + 1) for column in table.columns]
