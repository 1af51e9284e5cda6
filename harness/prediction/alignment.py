"""A graph's features in the layout, and with the column types, that a model was trained on."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from harness.data import Dataset
from harness.data.cleaning import Features, concatenate_features
from harness.data.columns import (
    EncodedColumn,
    FeatureColumn,
    create_matrix_column,
    encode_numbers,
    get_starts,
    normalize_name,
    restore_numbers,
    store_numbers,
)
from harness.data.labels import normalize_value
from harness.errors import UsageError
from harness.training.transforms import FeatureTransform

if TYPE_CHECKING:
    from harness.data.importing.table import Column

logger = logging.getLogger("harness")


def align_features(
    dataset: Dataset, expected: Sequence[FeatureColumn], transform: FeatureTransform
) -> Features:
    """Columns are matched by name. An absent category or word is 0, and a new one is dropped."""
    present = dataset.feature_columns
    if present == tuple(expected):
        return dataset.features
    is_plain = all(column == FeatureColumn(column.name, "numbers", 1) for column in present)
    if is_plain and tuple(expected) == (create_matrix_column(len(present)),):
        logger.warning("The model's features have no names, so they are matched by position")
        return dataset.features
    cells = _load_source_cells(dataset)
    for columns in (present, expected):
        key, count = Counter(column.key for column in columns).most_common(1)[0]
        if count > 1:
            raise UsageError(f"two feature columns are named {key!r}, so they cannot be matched")
    x = sp.csc_array(dataset.features) if sp.issparse(dataset.features) else dataset.features
    stored = {
        column.key: EncodedColumn(column, x[:, start : start + column.stored_width])
        for column, start in zip(present, get_starts(present), strict=True)
        if column.kind != "structure"
    }
    fill = transform.get_fill_values(sum(column.stored_width for column in expected))
    blocks = []
    for column, start in zip(expected, get_starts(expected), strict=True):
        if column.key not in stored and column.key not in cells:
            hint = "if import took it for the label, import with --no-labels"
            if present == (create_matrix_column(x.shape[1]),):
                hint = "its features have no names, so import it as the training graph was"
            raise UsageError(
                f"the model needs the feature column {column.name!r}, which is absent; {hint}"
            )
        found = _convert_type(stored.pop(column.key, None), cells.get(column.key), column)
        if column.is_numeric:
            blocks.append(_align_numbers(found, column, fill[start : start + column.width]))
        else:
            blocks.append(_align_values(found, column))
    if extra := [each.column.name for each in stored.values()]:
        # Without a header, one more column may have moved all the others.
        if all(column.name.isdecimal() for column in expected):
            raise UsageError(f"the model's columns have no names, and column {extra[0]} is extra")
        logger.warning("Left out columns that the model does not use: %s", ", ".join(extra))
    return concatenate_features(blocks)


def _load_source_cells(dataset: Dataset) -> "dict[str, Column]":
    if dataset.source_cells is None:
        return {}
    from harness.data.importing.source_cells import deserialize_cells

    columns = deserialize_cells(dataset.name, dataset.source_cells)
    return {normalize_name(column.name): column for column in columns}


def _convert_type(
    stored: EncodedColumn | None, cells: "Column | None", expected: FeatureColumn
) -> EncodedColumn:
    """The column encoded as the model's type, whichever type its own import inferred."""
    # Categories and words come from the cells, since import may have left out rare ones.
    may_reuse = expected.is_numeric or cells is None
    if stored and may_reuse and _get_type(stored.column) == _get_type(expected):
        return stored
    from harness.data.importing.features import encode_as
    from harness.data.importing.options import ImportOptions
    from harness.data.importing.source_cells import format_numbers

    if cells is None and stored is not None:
        is_scalar = (stored.column.kind, stored.column.width) == ("numbers", 1)
        if not is_scalar or expected.kind not in ("categories", "text", "embedding"):
            raise _build_type_error(stored.column, expected)
        cells = format_numbers(stored.column.name, restore_numbers(stored.matrix, stored.column))
    assert cells is not None
    options = ImportOptions(text_encoder=expected.encoder)
    if expected.kind in ("text", "embedding", "categories"):
        column_type = "categorical" if expected.kind == "categories" else "text"
        encoded = encode_as(cells, column_type, options, keep_all=True)  # type: ignore[arg-type]
        return encoded or EncodedColumn(expected, sp.csr_array((len(cells), expected.width)))
    if encoded := encode_as(cells, "numeric", options):
        return encoded
    return encode_numbers(expected.name, np.full((len(cells), expected.width), np.nan))


def _get_type(column: FeatureColumn) -> tuple[str, str | None]:
    return column.kind, column.encoder


def _align_numbers(found: EncodedColumn, expected: FeatureColumn, fill: np.ndarray) -> Features:
    if found.column.width != expected.width:
        raise _build_type_error(found.column, expected)
    if not any(column.offsets or column.missing for column in (found.column, expected)):
        return found.matrix
    return store_numbers(restore_numbers(found.matrix, found.column), expected, fill)


def _align_values(found: EncodedColumn, expected: FeatureColumn) -> Features:
    def list_values(column: FeatureColumn) -> Sequence[str]:
        return column.values or [str(index) for index in range(column.width)]

    exact = {value: index for index, value in enumerate(list_values(expected))}
    loose = {normalize_value(v): i for v, i in exact.items() if expected.kind == "categories"}
    values = list_values(found.column)
    targets = np.array([exact.get(v, loose.get(normalize_value(v), -1)) for v in values], int)
    if expected.kind != "text" and (is_new := targets < 0).any():
        # Among few categories, no match at all means that the column holds something else.
        if is_new.all() and (expected.kind != "categories" or expected.width <= 100):
            raise UsageError(
                f"the model knows none of the {expected.kind} in column {expected.name!r}, "
                f"such as {values[0]!r}"
            )
        logger.warning(
            "Column %r: left out %s that the model has not seen: %s, such as %r",
            *(expected.name, expected.kind, f"{is_new.sum():,}", values[int(is_new.argmax())]),
        )
    (sources,) = np.nonzero(targets >= 0)
    entries = (np.ones(len(sources), dtype=np.float32), (sources, targets[sources]))
    selection = sp.csr_array(entries, shape=(len(values), expected.width))
    return sp.csr_array(found.matrix, dtype=np.float32) @ selection


def _build_type_error(found: FeatureColumn, expected: FeatureColumn) -> UsageError:
    return UsageError(
        f"the feature column {expected.name!r} holds {found.kind} of width {found.width}, "
        f"and the model needs {expected.kind} of width {expected.width}"
    )
