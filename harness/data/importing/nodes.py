"""Tables with a row a node: their header, their id column and their label column."""

import fnmatch
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.columns import normalize_name
from harness.data.importing.features import ID_NAME, MAX_NARROW_CATEGORIES, MIN_EVIDENCE_ROWS
from harness.data.importing.labels import LABEL_HINT
from harness.data.importing.node_index import measure_coverage, parse_ids
from harness.data.importing.options import ImportOptions
from harness.data.importing.sources import read_table
from harness.data.importing.splits import MASK_KEYS
from harness.data.importing.table import (
    NUMBER,
    Column,
    Row,
    Table,
    find_column,
    list_columns,
    match_cells,
)
from harness.errors import UsageError

ID_KEYS = ("_id", "id", "node", "node_id", "nodeid")
LABEL_KEYS = ("label", "labels", "class", "classes", "target")
ONE = "(?i)^[1t]"
INDICATOR_KEY = re.compile(r"(labels?|class|target|y)(_.+|\d+)")


def read_node_table(source: Any, role: str, options: ImportOptions, notes: list[str]) -> Table:
    given = {normalize_name(name) for name in options.node_column_names if not name.isdecimal()}
    keys = {*ID_KEYS, *LABEL_KEYS, *MASK_KEYS, "split", *given}
    table = source if isinstance(source, Table) else read_table(source, role)
    table = table.find_header(keys, _guess_header, notes)
    if len(table.select(["_id", "_start"])) == 2:  # Neo4j's nodes and edges in one file.
        table = table.take(np.flatnonzero(~table.select(["_start"])[0].is_filled))
    if not len(table):
        raise UsageError(f"{table.source} has no rows")
    return table


def _guess_header(rows: list[Row]) -> int | None:
    """The first row, if it has words above numbers, or if pandas wrote it for unnamed columns."""
    first = rows[0].cells
    counter = [str(index) for index in range(len(first))]
    if first[1:] == counter[:-1] and not first[0] and len(first) > 1:
        return 0
    if first == counter and (len(first) > 3 or any(row.cells[0] == "0" for row in rows[1:])):
        return 0
    above_numbers = [
        top
        for top, *below in zip(*(row.cells for row in rows), strict=True)
        if any(below) and all(NUMBER.fullmatch(cell) for cell in below if cell)
    ]
    words = [top for top in above_numbers if not NUMBER.fullmatch(top)]
    # One word among numbers is a bad cell.
    is_header = any(words) and (not NUMBER.fullmatch(first[0]) or len(words) == len(above_numbers))
    return 0 if is_header or words == [""] == first[:1] else None


def choose_id_column(table: Table, given: str | None, references: list[Column]) -> Column:
    """The column that holds the ids in `references`, which are columns of another file."""
    if given is not None:
        return find_column(given, table)

    def compute_score(column: Column) -> float:
        ids = parse_ids(column)
        return float(np.mean(sorted(measure_coverage(c, ids) for c in references)[-2:] or [0]))

    named = table.select(["_id"]) or table.select(ID_KEYS)
    scores = {column: compute_score(column) for column in named}
    if len(named) == 1 and scores[named[0]] >= 0.5:
        return named[0]
    if not table.has_header and compute_score(first := table.columns[0]) >= 0.9:
        # A counter before another column of ids may be a row index.
        rivals = [c for c in table.columns[1:2] if first.is_counter and _may_hold_ids(c)]
        if len(first) >= 8 and any(not c.is_counter and compute_score(c) >= 0.9 for c in rivals):
            raise UsageError(f"{table.source}: the id is column 1 or 2; choose with --id")
        return first
    others = [column for column in table.columns if column not in named and _may_hold_ids(column)]
    scores |= {column: compute_score(column) for column in others}
    best = max(scores.values(), default=0)
    candidates = [column for column in scores if scores[column] >= 0.9 * best]
    if len(named) == 1 and best < 0.9:  # The table lists only some of the nodes.
        return named[0]
    if len(named) == 1 and scores[named[0]] > 0:
        candidates += named
    elif named:
        candidates = [column for column in candidates if column in named] or candidates
    elif best == 0 and references:
        candidates = [column for column in table.columns if not table.is_index(column)][:1]
    elif len(candidates) > 1:
        candidates = [column for column in candidates if not table.is_index(column)]
        preferred = [c for c in candidates if ID_NAME.fullmatch(c.name) and c.key != "index"]
        candidates = preferred or candidates[: None if table.has_header and references else 1]
    if len(candidates) != 1:
        among = f" among {list_columns(candidates)}" if candidates else ""
        raise UsageError(f"{table.source}: the id column is uncertain; choose with --id{among}")
    return candidates[0]


def _may_hold_ids(column: Column) -> bool:
    if pa.types.is_nested(column.values.type):
        return False
    head = column.head
    if not head.is_filled.all() or match_cells(head.text, r"^-?\d*[.,]\d*[1-9]\d*$").any():
        return False
    # A table with a row a label repeats its ids.
    return column.number == 1 or len(pc.unique(head.text)) == len(head)


def choose_label_columns(
    table: Table, free: Collection[Column], given: str | None, is_label_file: bool
) -> list[Column]:
    """One column of labels, or a column of 0 and 1 for each label, among the `free` ones."""
    if given is not None:
        return _find_given_columns(table, given)
    named = [column for column in free if column.key in LABEL_KEYS]
    if not named and not table.select(["x"]):  # Beside x, y is a coordinate.
        named = [column for column in free if column.key == "y"]
    named = named or [column for column in free if column.key == "_labels"]
    if len(named) > 1:
        raise UsageError(f"{table.source}: choose with --label among {list_columns(named)}")
    if named:
        return named
    if not (free := list(free)):
        raise UsageError(f"{table.source} has no column left for the label; {LABEL_HINT}")
    indicators = [c for c in free if is_label_file or INDICATOR_KEY.fullmatch(c.key)]
    if len(indicators) > 1 and all(map(is_binary, indicators)):
        return indicators
    # The last column is the label by convention, unless another could be meant as well.
    last = free[-1]
    if len(free) == 1 or not table.has_header:
        return [*_find_one_hot_partners(last, free[:-1]), last]
    candidates = [column for column in free if _may_hold_classes(column)]
    values = pc.unique(last.head.text)
    is_measure = len(values) > 10 and match_cells(values, r"^-?[\d.,]*$").all()
    if candidates in ([], [last]) and not is_measure:
        return [last]
    among = f" among {list_columns(candidates)}" if candidates else ""
    raise UsageError(
        f"{table.source} has no column named label; choose with --label{among}, or give --no-labels"
    )


def _find_given_columns(table: Table, given: str) -> list[Column]:
    if any(column.name == given for column in table.columns):
        return [find_column(given, table)]
    matches = [c for c in table.columns if "*" in given and fnmatch.fnmatch(c.name, given)]
    return matches or [find_column(name.strip(), table) for name in given.split(",")]


def find_label_siblings(labels: list[Column], free: Collection[Column]) -> list[Column]:
    """Columns that would give the label away: its other names, and the rest of its one-hot set."""
    siblings = [column for column in free if column.key in LABEL_KEYS]
    label = labels[0]
    prefix = label.key + "_"
    if indicator := INDICATOR_KEY.fullmatch(label.key):
        prefix = indicator[1] if is_binary(label) else prefix
    siblings += [column for column in free if column.key.startswith(prefix) and is_binary(column)]
    neighbours = [column for column in free if column.source == label.source]
    partners = _find_one_hot_partners(label, neighbours) if len(labels) == 1 else []
    return list(dict.fromkeys(siblings + partners))


def _find_one_hot_partners(label: Column, others: list[Column]) -> list[Column]:
    """The adjacent columns that, with `label`, hold exactly one 1 in each row."""
    if not is_binary(label) or len(label) < MIN_EVIDENCE_ROWS:
        return []
    by_number, partners = {column.number: column for column in others}, []
    is_covered = match_cells(label.head.text, ONE)
    for step in (-1, 1):
        number = label.number + step
        while not is_covered.all() and (column := by_number.get(number)) and is_binary(column):
            if ((is_one := match_cells(column.head.text, ONE)) & is_covered).any():
                break
            partners.append(column)
            is_covered, number = is_covered | is_one, number + step
    return sorted(partners, key=lambda column: column.number) if is_covered.all() else []


def is_binary(column: Column) -> bool:
    if pa.types.is_nested(column.values.type):
        return False
    pattern = r"(?i)^(|[01]([.,]0+)?|-1|true|false|na|nan)$"
    return bool(match_cells(column.head.text, pattern).all())


def _may_hold_classes(column: Column) -> bool:
    if pa.types.is_nested(column.values.type):
        return False
    head = column.head
    values = pc.unique(cells := head.text.filter(head.is_filled))
    if match_cells(values, r"^-?\d*[.,]\d*[1-9]").any():
        return False
    is_integer = match_cells(values, r"^-?\d").all()
    limit = 20 if is_integer else MAX_NARROW_CATEGORIES
    return 2 <= len(values) <= min(limit, max(2, len(cells) // 2))
