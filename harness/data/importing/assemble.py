"""From edge, node, feature and label sources to the arguments of `Dataset.from_arrays`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.cleaning import has_label
from harness.data.columns import normalize_name
from harness.data.importing import attachments, splits
from harness.data.importing.edges import ADJACENCY_LIST_HINT, read_edges, sample_endpoints
from harness.data.importing.features import ColumnType, concatenate_columns, encode_columns
from harness.data.importing.graph_files import EdgeFile, read_edge_file
from harness.data.importing.labels import LABEL_HINT, parse_label_column, parse_label_matrix
from harness.data.importing.node_index import TOTALS, NodeIndex
from harness.data.importing.nodes import (
    LABEL_KEYS,
    choose_id_column,
    choose_label_columns,
    find_label_siblings,
    read_node_table,
)
from harness.data.importing.options import ImportOptions
from harness.data.importing.source_cells import serialize_cells
from harness.data.importing.table import (
    NUMBER,
    Column,
    RaggedRowError,
    Table,
    find_column,
    list_columns,
    match_cells,
)
from harness.data.labels import blank_labels, clean_labels
from harness.errors import UsageError


@dataclass(frozen=True, eq=False)
class KeyedTable:
    """A table with an id column. `row_nodes` gives each row's node."""

    table: Table
    id_column: Column
    row_nodes: np.ndarray


class GraphAssembler:
    """Gives each column one role: id, label, split, ignored, or, for those left `free`, feature."""

    def __init__(self, options: ImportOptions, notes: list[str]) -> None:
        self.options, self.notes = options, notes
        self.tables: dict[str, KeyedTable] = {}
        self.free: dict[Column, KeyedTable] = {}
        self.types: dict[Column, ColumnType] = {}
        # The edge table's time column, with a cell for each edge.
        self.edge_times: Column | None = None

    def assemble(self, edges: Any, nodes: Any, features: Any, labels: Any) -> dict[str, Any]:
        """The arguments of `Dataset.from_arrays`."""
        if labels is not None and attachments.is_json_source(labels):
            labels = attachments.read_json_labels(labels)
        sources = {"nodes": nodes, "features": features, "labels": labels}
        edge_index = self._read_graph(edges, sources)
        json_features = None
        for role, source in sources.items():
            if role == "features" and source is not None and attachments.is_json_source(source):
                keys, values = attachments.read_json_mapping(source, "features")
                json_features = keys, values, self.nodes.resolve([keys])[0]
            elif role not in self.tables and _is_table_source(source):
                self._add_table(role, source)
        if self.edge_times is not None:
            key = normalize_name(self.options.time_column or "")
            is_shared = any(keyed.table.select([key]) for keyed in self.tables.values())
            if self.options.no_labels or not is_shared:
                self.options = replace(self.options, time_column=None)
        self._apply_column_options()
        arrays = self._take_split_columns()
        y, class_names = self._read_labels(labels)
        if self.options.time_column:
            arrays = splits.split_by_time(self.time_column, has_label(y), self.options, self.notes)
        columns = {self._align(column): self.types.get(column) for column in self.free}
        encoded, other_columns = encode_columns(columns, y, self.options, self.notes)
        if json_features:
            count = len(self.nodes)
            encoded.append(attachments.encode_json_features(*json_features, count, self.notes))
        elif features is not None and "features" not in self.tables:
            encoded.append(attachments.read_feature_matrix(features, self.nodes, self.notes))
        return arrays | {
            "x": concatenate_columns(encoded),
            "columns": [each.column for each in encoded],
            "y": y,
            "class_names": class_names,
            "edge_index": edge_index,
            "node_ids": self.nodes.to_numpy(),
            "source_cells": serialize_cells(other_columns),
        }

    def _read_graph(self, edges: Any, sources: dict[str, Any]) -> np.ndarray:
        """Reads the table that lists the nodes, and returns the edges between them."""
        try:
            file = read_edge_file(edges, self.options.edge_format, self.notes)
        except RaggedRowError as error:
            raise UsageError(f"{error}; {ADJACENCY_LIST_HINT}") from error
        role, source = _choose_node_source(file, edges, sources)
        table = read_node_table(source, role, self.options, self.notes)
        id_column = choose_id_column(table, self.options.id, sample_endpoints(file))
        self.nodes = NodeIndex(id_column, self.options.unlisted_nodes, self.notes)
        self._register(role, KeyedTable(table, id_column, self.nodes.row_nodes))
        edge_index, self.edge_times = read_edges(file, self.nodes, self.options, self.notes)
        del file
        pa.default_memory_pool().release_unused()  # Else Arrow keeps the edge cells' memory.
        self._check_end_rows(self.tables[role], edge_index)
        return edge_index

    def _add_table(self, role: str, source: Any) -> None:
        table = read_node_table(source, role, self.options, self.notes)
        listed = next(iter(self.tables.values())).id_column
        names = [name for name in (self.options.id, listed.name) if name]
        given = next((c.name for c in table.columns if c.name in names), None)
        id_column = choose_id_column(table, given, [listed])
        (row_nodes,) = self.nodes.resolve([id_column])
        kept = np.flatnonzero(row_nodes >= 0)
        table = table.take(kept)
        self._register(
            role, KeyedTable(table, table.columns[id_column.number - 1], row_nodes[kept])
        )

    def _register(self, role: str, keyed: KeyedTable) -> None:
        table = keyed.table
        self.tables[role] = keyed
        self.notes.append(
            f"{table.source} has {'a' if table.has_header else 'no'} header; "
            f"the id is column {keyed.id_column.title}"
        )
        for column in table.columns:
            # A delimiter at the end of each line gives a column with no name and no value.
            is_padding = not column.name and not column.head.is_filled.any()
            is_padding = is_padding and not column.is_filled.any()
            if column is not keyed.id_column and not table.is_index(column) and not is_padding:
                self.free[column] = keyed

    def _check_end_rows(self, keyed: KeyedTable, edge_index: np.ndarray) -> None:
        """The first row may be a header, and the last may hold totals, unless they have edges."""
        table, id_column = keyed.table, keyed.id_column
        is_total = match_cells(id_column.text[-1:], TOTALS)[0]
        if is_total and keyed.row_nodes[-1] not in edge_index:
            raise id_column.build_error(-1, "a node id", "remove the row of totals")
        if table.has_header or self.options.id or len(table.columns) < 2:
            return
        first_cells, last_column = table.get_rows(1)[0].cells, table.columns[-1].text
        is_unique = pc.sum(pc.equal(last_column, first_cells[-1])).as_py() == 1
        if is_unique and not any(map(NUMBER.fullmatch, first_cells)) and 0 not in edge_index:
            remedy = "it may be a header; give --id with the column's name if so, or its number"
            raise id_column.build_error(0, "a node id", remedy)

    def _find(self, name: str) -> Column:
        return find_column(name, *(keyed.table for keyed in self.tables.values()))

    def _apply_column_options(self) -> None:
        options = self.options
        given: dict[ColumnType, Any] = {
            "numeric": options.numeric_column,
            "categorical": options.categorical_column,
            "text": options.text_column,
        }
        for column_type, names in given.items():
            for column in map(self._find, names):
                if self.types.setdefault(column, column_type) != column_type:
                    raise UsageError(f"{column.source}: column {column.title} is given two types")
                self.free[column] = self._get_table(column)
        if ignored := [self._find(name) for name in options.ignore]:
            self.notes.append(f"Ignored as asked: {list_columns(ignored)}")
            self._remove(ignored)

    def _get_table(self, column: Column) -> KeyedTable:
        return next(keyed for keyed in self.tables.values() if column in keyed.table.columns)

    def _remove(self, columns: list[Column]) -> None:
        for column in columns:
            self.free.pop(column, None)

    def _align(self, column: Column, hint: str = "") -> Column:
        """The column with a cell for each node. The rows of a repeated id must agree."""
        keyed = self._get_table(column)
        rows = np.full(len(self.nodes), -1)
        rows[keyed.row_nodes[::-1]] = np.arange(len(column))[::-1]
        if np.count_nonzero(rows >= 0) < len(column):
            first = rows[keyed.row_nodes]
            if (differs := np.asarray(pc.not_equal(column.text, column.take(first).text))).any():
                index = differs.argmax()
                problem = f"it repeats row {column.rows[first[index]]}, with another {column.title}"
                raise keyed.id_column.build_error(index, "a new node id", problem + hint)
        return column.take(rows)

    def _take_split_columns(self) -> splits.Masks:
        options = self.options
        untyped = [column for column in self.free if column not in self.types]
        named = [c for c in untyped if splits.is_split_column(c) and c.key not in LABEL_KEYS]
        named = [column for column in named if column.name != options.label]
        masks = [column for column in untyped if column.key in splits.MASK_KEYS]
        self._remove([*named, *masks])
        if options.split_column:
            self._remove(named := [self._find(options.split_column)])
        if options.time_column:
            column = self._find(options.time_column)
            self.time_column = self._align(column)
            # Held-out times lie outside the training range, so they are a feature only on request.
            self._remove([] if column in self.types else [column])
            return {}
        if len(named) > 1:
            raise UsageError(f"choose with --split-column among {list_columns(named)}")
        if named:
            self.notes.append(f"Split: {list_columns(named)}")
            return splits.parse_split_column(self._align(named[0]))
        return splits.parse_mask_columns([self._align(column) for column in masks])

    def _read_labels(self, source: Any) -> tuple[np.ndarray, list[str]]:
        options, node_count = self.options, len(self.nodes)
        if options.no_labels or (source is not None and "labels" not in self.tables):
            self._ignore_labels([c for c in self.free if c.key in LABEL_KEYS])
            if options.no_labels:
                return np.full(node_count, -1), []
            matrix = attachments.read_label_matrix(source, self.nodes, self.notes)
            matrix = (
                blank_labels(matrix, options.missing_label) if options.missing_label else matrix
            )
            labels, names = clean_labels(matrix, node_count, None, options.multilabel, self.notes)
            return labels, list(names)
        keyed = self.tables.get("labels") or next(iter(self.tables.values()))
        free = [column for column, owner in self.free.items() if owner is keyed]
        is_label_file = "labels" in self.tables
        columns = choose_label_columns(keyed.table, free, options.label, is_label_file)
        if taken := [column for column in columns if column not in self.free]:
            raise UsageError(f"{keyed.table.source}: {list_columns(taken)} has another role")
        self.notes.append(f"Labels: {list_columns(columns)} of {keyed.table.source}")
        self._remove(columns)
        self._ignore_labels(find_label_siblings(columns, self.free))
        if is_label_file:
            self._ignore_labels([column for column in free if column in self.free])
        if len(columns) > 1:
            return parse_label_matrix(columns, keyed.row_nodes, node_count, options)
        return self._parse_label_column(keyed, columns[0])

    def _parse_label_column(
        self, keyed: KeyedTable, column: Column
    ) -> tuple[np.ndarray, list[str]]:
        options, is_categorical = self.options, self.types.get(column) == "categorical"
        # In a table of features, an id with two labels is more likely a mistake than intended.
        if keyed in self.free.values() and not options.multilabel:
            self._align(column, "; if a node has a row for each of its labels, give --multilabel")
        labels = parse_label_column(
            column, keyed.row_nodes, len(self.nodes), is_categorical, options, self.notes
        )
        is_named = options.label or column.key in (*LABEL_KEYS, "y", "_labels")
        if len(labels.names) < 2 and not is_named:
            raise UsageError(
                f"{column.source}, column {column.title} holds {len(labels.names)} classes, "
                f"and two are needed; {LABEL_HINT}"
            )
        return labels

    def _ignore_labels(self, columns: list[Column]) -> None:
        if columns := [column for column in columns if column not in self.types]:
            self.notes.append(f"Ignored as other labels: {list_columns(columns)}")
            self._remove(columns)


def _is_table_source(source: Any) -> bool:
    if source is None or isinstance(source, Table):
        return source is not None
    return not attachments.is_matrix_source(source) and not attachments.is_json_source(source)


def _choose_node_source(file: EdgeFile, edges: Any, sources: dict[str, Any]) -> tuple[str, Any]:
    nodes = sources["nodes"]
    if file.nodes is not None and (nodes is None or str(nodes) == str(edges)):
        return "nodes", file.nodes
    if nodes is not None:
        return "nodes", nodes
    for role, source in sources.items():
        if _is_table_source(source):
            return role, source
    raise UsageError("give --nodes, or a table as --features or --labels, beside --edges")
