"""Label cells: which mean no label, which hold several, and whether they are classes at all."""

import html
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from harness.data.importing.options import ImportOptions
from harness.data.importing.table import NUMBER, Column, encode_cells
from harness.data.importing.values import parse_numbers, parse_vectors
from harness.data.labels import (
    MISSING_WORDS,
    check_classes,
    describe_spellings,
    merge_spellings,
    normalize_value,
)
from harness.data.limits import MAX_CLASSES, check_class_count, check_dense_size
from harness.errors import UsageError

LABEL_HINT = "choose another column with --label, or give --no-labels"
# Where other cells are empty, these words are more likely classes, such as North America.
NULL_WORDS = ("na", "n/a", "none", "null")
INTEGER = re.compile(r"-?\d{1,18}")


class Labels(NamedTuple):
    """Classes with -1 for none, or a matrix of 0, 1 and NaN. `names` are the classes' names."""

    values: np.ndarray
    names: list[str]


def parse_label_column(
    column: Column,
    row_nodes: np.ndarray,
    node_count: int,
    is_categorical: bool,
    options: ImportOptions,
    notes: list[str],
) -> Labels:
    """`row_nodes` gives each row's node. A node has the labels of all its rows."""
    where = f"{column.source}, column {column.title}"
    if (matrix := _parse_binary_vectors(column)) is not None:
        return _scatter_rows(
            matrix, [str(i) for i in range(matrix.shape[1])], row_nodes, node_count
        )
    codes, cells = encode_cells(column.text)
    counts = np.bincount(codes)
    # Refused before the work on each value. Cells with a mark may be sets of labels, or decimals.
    if len(cells) > 2 * MAX_CLASSES and not re.search(r"[|;,.:\[]", "".join(cells[:1000])):
        check_class_count(where, len(cells))
    if not is_categorical:
        _check_fractions(column, codes, cells[:1000])
    cells = _blank_missing_labels(column, cells, counts, options, notes)
    label_sets = _split_cells(column, cells, options.label_separator)
    frequencies: Counter[str] = Counter()
    for labels, count in zip(label_sets, counts.tolist(), strict=True):
        frequencies.update(dict.fromkeys(labels, count))
    check_class_count(where, len(frequencies))
    spellings = merge_spellings(frequencies)
    notes += describe_spellings(spellings)
    names = sorted(set(spellings.values()), key=_get_sort_key)
    index = {name: number for number, name in enumerate(names)}
    class_sets = [sorted({index[spellings[label]] for label in labels}) for labels in label_sets]
    if not options.multilabel and max(map(len, class_sets)) <= 1:
        row_classes = np.array([classes[0] if classes else -1 for classes in class_sets])[codes]
        values = np.full(node_count, -1)
        np.maximum.at(values, row_nodes, row_classes)
        if ((values[row_nodes] == row_classes) | (row_classes < 0)).all():
            if not is_categorical:
                integers = np.array(names, int) if all(map(INTEGER.fullmatch, names)) else None
                remedy = f"{LABEL_HINT}; if they are classes, name it in --categorical-column"
                check_classes(where, np.bincount(values[values >= 0]), integers, remedy)
            return Labels(values, names)
    check_dense_size(max(node_count, len(codes)), 2 * len(names))
    matrix = np.zeros((len(cells), len(names)), dtype=np.float32)
    for code, classes in enumerate(class_sets):
        matrix[code, classes] = 1
    matrix[[not cell for cell in cells]] = np.nan
    return _scatter_rows(matrix[codes], names, row_nodes, node_count)


def parse_label_matrix(
    columns: list[Column], row_nodes: np.ndarray, node_count: int, options: ImportOptions
) -> Labels:
    """A column for each label, holding 0, 1, or nothing where it is unknown."""
    matrix = np.empty((len(row_nodes), len(columns)), dtype=np.float32)
    for index, column in enumerate(columns):
        numbers = parse_numbers(column, ".", force=bool(options.missing_label))
        matrix[:, index] = 2 if numbers is None else numbers
        matrix[np.isin(column.text, options.missing_label or []), index] = np.nan
        if (is_invalid := (matrix[:, index] * (matrix[:, index] - 1)) ** 2 > 0).any():
            remedy = "if it means unknown, give it as --missing-label"
            raise column.build_error(is_invalid.argmax(), "0, 1 or an empty cell", remedy)
    names = [column.feature_name for column in columns]
    if len(prefixes := {re.match(r"([^_ ]*[_ ](?=.))?", name)[0] for name in names}) == 1:  # type: ignore[index]
        names = [name.removeprefix(min(prefixes)) for name in names]
    return _scatter_rows(matrix, names, row_nodes, node_count)


def _scatter_rows(
    matrix: np.ndarray, names: list[str], row_nodes: np.ndarray, node_count: int
) -> Labels:
    values = np.full((node_count, len(names)), np.nan, dtype=np.float32)
    np.fmax.at(values, row_nodes, matrix)
    return Labels(values, names)


def _parse_binary_vectors(column: Column) -> np.ndarray | None:
    """Cells such as [0, 1, 0], which are rows of a label matrix and not lists of labels."""
    cells = [cell for cell in column.head.text.to_pylist() if cell]
    if not cells or not all(re.fullmatch(r"[\[(]([01][.0]*[\s,]*){2,}[\])]", c) for c in cells):
        return None
    return parse_vectors(column)


def _blank_missing_labels(
    column: Column, cells: list[str], counts: np.ndarray, options: ImportOptions, notes: list[str]
) -> list[str]:
    keys = [normalize_value(cell) for cell in cells]
    if options.missing_label is not None:
        missing = set(map(normalize_value, options.missing_label))
        return ["" if key in missing else cell for cell, key in zip(cells, keys, strict=True)]
    if set(keys) - {""} in ({"-1", "1"}, {"-1", "+1"}):
        return cells
    for cell, key, count in zip(cells, keys, counts, strict=True):
        if key in NULL_WORDS and "" in keys:
            notes.append(f"The label {cell!r} is a class; if not, give --missing-label {cell}")
        elif key in NULL_WORDS or key in MISSING_WORDS:
            raise UsageError(
                f"{column.source}, column {column.title}: the label {cell!r} ({count:,} of "
                f"{len(column):,} rows) may be a class, or mean unlabelled; give "
                f"--missing-label='{cell}' if it means unlabelled, or --missing-label '' if not"
            )
    return cells


def _check_fractions(column: Column, codes: np.ndarray, cells: list[str]) -> None:
    numbers = {code: cell for code, cell in enumerate(cells) if NUMBER.fullmatch(cell)}
    if len(numbers) < 0.75 * len(list(filter(None, cells))):
        return
    is_list = any("," in cell and set(cell.split(",")) <= set(cells) for cell in cells)
    for code, cell in numbers.items():
        if re.search(r"\.\d*[1-9]" if is_list else r"[.,]\d*[1-9]", cell):
            remedy = f"regression is not supported, so {LABEL_HINT}"
            raise column.build_error(np.argmax(codes == code), "a class", remedy)


def _split_cells(column: Column, cells: list[str], separator: str | None) -> list[list[str]]:
    """The labels in each distinct cell."""
    padding = " "
    if separator is not None:
        pattern = re.escape(separator)
    elif column.key == "_labels":  # Neo4j writes :A:B, or A;B.
        pattern = "[:;]"
    elif all(re.fullmatch(r"(\[.*\]|\{.*\}|\((['\"\d].*)?\))?", cell) for cell in cells):
        pattern, padding = r"[|;,]|(?<=') (?=')", " [](){}'\""
    else:
        pattern = "|".join(re.escape(mark) for mark in "|;," if _is_separator(column, cells, mark))
    label_sets = [
        [
            name
            for part in (re.split(pattern, c) if pattern else [c])
            if (name := part.strip(padding))
        ]
        for c in cells
    ]
    if column.key == "_labels" and len(filled := list(filter(None, label_sets))) > 1:
        shared = set(filled[0]).intersection(*filled)  # Such as :Person on every node.
        return [[name for name in names if name not in shared] for names in label_sets]
    return label_sets


def _is_separator(column: Column, cells: list[str], mark: str) -> bool:
    """A mark separates labels if its parts recur alone or in other positions, unlike a name's."""
    if not (joined := [cell for cell in cells if mark in html.unescape(cell)]) or mark == "|":
        return bool(joined)
    positions: dict[str, set[int | None]] = defaultdict(set)
    for cell in cells:
        parts = [normalize_value(part) for part in re.split(f"[|{mark}]", cell)]
        for position, part in enumerate(parts):
            positions[part].add(position if len(parts) > 1 else None)
    joined_parts = [part for part, seen in positions.items() if seen != {None}]
    recurring = [part for part in joined_parts if len(positions[part]) > 1]
    has_recurring_tail = any(positions[part] - {0, None} for part in recurring)
    is_like_name = mark == "," and all(", " in cell for cell in joined)
    if 2 * len(recurring) >= len(joined_parts) + is_like_name and (
        has_recurring_tail or mark == ";"
    ):
        return True
    if is_like_name and not has_recurring_tail:
        return False
    raise UsageError(
        f"{column.source}, column {column.title}: {joined[0]!r} may be one label or several; "
        f"give --label-separator '{mark}' for several, or --label-separator '' for one"
    )


def _get_sort_key(name: str) -> tuple[float, str]:
    return (int(name) if INTEGER.fullmatch(name) else np.inf, name)
