"""The source columns of a feature matrix, and how numbers are stored in it.

The stored matrix does not depend on the split. Whatever is fitted on training nodes is in
`harness.training.transforms`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np

from harness.data.cleaning import (
    Features,
    as_dense,
    as_float32,
    as_matrix,
    compact_features,
    concatenate_features,
    iterate_row_chunks,
)
from harness.data.disk import map_rows
from harness.errors import UsageError

type Kind = Literal[
    "numbers", "dates", "embedding", "categories", "text", "feature ids", "structure"
]

MAX_EXACT_INTEGER = 2**24  # In float32.
MAX_MAGNITUDE = 1e15  # The squares of larger numbers, or of their inverses, leave float32.


def normalize_name(name: str) -> str:
    """A column's name without the case, spacing and marks that people vary."""
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("#%").strip().lower())


@dataclass(frozen=True)
class FeatureColumn:
    """A column of the source, stored as `width` features followed by its missing indicators.

    Attributes:
        name: Its header, or its number in a table without one.
        values: Its categories, words or feature ids. Empty where they count from 0.
        offsets, units: For numbers that float32 cannot hold, the stored value of each feature is
            (value - offset) / unit. Empty otherwise.
        missing: For each indicator, the features that are missing, and stored as 0, where it is 1.
        encoder: The sentence-transformers model of an embedding.
    """

    name: str
    kind: Kind
    width: int
    values: tuple[str, ...] = ()
    offsets: tuple[float, ...] = ()
    units: tuple[float, ...] = ()
    missing: tuple[tuple[int, ...], ...] = ()
    encoder: str | None = None

    @property
    def key(self) -> str:
        return normalize_name(self.name)

    @property
    def stored_width(self) -> int:
        return self.width + len(self.missing)

    @property
    def is_numeric(self) -> bool:
        return self.kind not in ("categories", "text", "feature ids")


class EncodedColumn(NamedTuple):
    column: FeatureColumn
    matrix: Features


def create_matrix_column(width: int) -> FeatureColumn:
    """Features that have positions and no names."""
    return FeatureColumn("x", "numbers", int(width))


def parse_columns(entries: Iterable[Mapping[str, Any]]) -> tuple[FeatureColumn, ...]:
    """From JSON, in which tuples have become lists."""

    def freeze(value: Any) -> Any:
        return tuple(map(freeze, value)) if isinstance(value, list) else value

    return tuple(FeatureColumn(**{k: freeze(v) for k, v in entry.items()}) for entry in entries)


def get_starts(columns: Sequence[FeatureColumn]) -> list[int]:
    """The index of each column's first feature in the stored matrix."""
    return list(accumulate((column.stored_width for column in columns), initial=0))[:-1]


def encode_matrix(
    x: Any, columns: Sequence[str | FeatureColumn], notes: list[str]
) -> tuple[Features, tuple[FeatureColumn, ...]]:
    """The stored form of `x`, whose `columns` are names, or descriptions if it is encoded."""
    x = as_matrix(x, "x")
    named = [
        column if isinstance(column, FeatureColumn) else FeatureColumn(str(column), "numbers", 1)
        for column in columns
    ]
    if named and (width := sum(column.stored_width for column in named)) != x.shape[1]:
        raise UsageError(f"there are {width} column names for {x.shape[1]} features")
    if any(isinstance(column, FeatureColumn) for column in columns):
        return compact_features(x), tuple(named)
    encoded = [encode_numbers("x", x)]
    if encoded[0].column == create_matrix_column(x.shape[1]):
        return compact_features(x), tuple(named)
    if encoded[0].column.missing:
        notes.append("Missing numbers in x are imputed from training nodes, with an indicator")
    if named:
        encoded = [encode_numbers(column.name, x[:, [i]]) for i, column in enumerate(named)]
    matrix = concatenate_features([each.matrix for each in encoded])
    return compact_features(matrix), tuple(each.column for each in encoded)


def encode_numbers(name: str, values: Features, kind: Kind = "numbers") -> EncodedColumn:
    """Finite features that float32 can hold, from a matrix with NaN for missing numbers."""
    column = FeatureColumn(name, kind, int(values.shape[1]))
    if isinstance(values, np.ndarray):
        lowest = highest = as_float32(values[:1])[0]
        has_missing = np.False_
        for chunk in iterate_row_chunks(values):
            lowest = np.fmin(lowest, np.fmin.reduce(chunk))
            highest = np.fmax(highest, np.fmax.reduce(chunk))
            has_missing |= chunk.dtype.kind == "f" and np.isnan(chunk.min())
    else:
        lowest, highest = (bound.toarray() for bound in (values.nanmin(0), values.nanmax(0)))
        has_missing = np.isnan(values.data).any()
    if (is_infinite := np.isinf(lowest) | np.isinf(highest)).any():
        index = is_infinite.argmax()
        row = np.isinf(as_dense(values[:, [index]])).argmax()
        raise UsageError(
            f"{name} holds {values[row, index]} in row {row}, column {index} (counted from 0); "
            "features must be finite, or NaN where they are missing"
        )
    offsets, units = _choose_units(*(np.nan_to_num(b.astype(float)) for b in (lowest, highest)))
    if offsets.any() or (units != 1).any():
        column = replace(column, offsets=tuple(offsets.tolist()), units=tuple(units.tolist()))
    elif not has_missing:
        return EncodedColumn(column, values)
    values = as_dense(values)
    if has_missing:
        column = replace(column, missing=_group_missing_features(values))
    # Without offsets no value changes, so float16 can hold the result.
    dtype = np.float16 if values.dtype == np.float16 and not column.offsets else np.float32
    fill = np.zeros(column.width)
    return EncodedColumn(
        column, map_rows(lambda rows: store_numbers(rows, column, fill).astype(dtype), values)
    )


def _group_missing_features(values: np.ndarray) -> tuple[tuple[int, ...], ...]:
    """Features that are missing together, like those of a vector, share an indicator."""
    # A feature's hash is the sum of a random number for each row where it is missing.
    rng, hashes = np.random.default_rng(0), np.zeros(values.shape[1], np.uint64)
    for chunk in iterate_row_chunks(values):
        hashes += rng.integers(1, 2**64, size=len(chunk), dtype=np.uint64) @ np.isnan(chunk)
    groups: dict[int, list[int]] = {}
    for index in np.flatnonzero(hashes).tolist():
        groups.setdefault(int(hashes[index]), []).append(index)
    return tuple(map(tuple, groups.values()))


def store_numbers(values: np.ndarray, column: FeatureColumn, fill: np.ndarray) -> np.ndarray:
    """`values` in the layout of `column`. A NaN that no indicator marks becomes its `fill`."""
    if column.offsets:
        values = (values - np.array(column.offsets)) / np.array(column.units)
    is_missing = np.isnan(values)
    matrix = np.empty((len(values), column.stored_width), dtype=np.float32)
    with np.errstate(over="ignore"):  # `predict` reports outputs that are not finite.
        matrix[:, : column.width] = np.where(is_missing, fill, values)
    for indicator, indices in enumerate(column.missing, column.width):
        matrix[:, indicator] = is_marked = is_missing[:, indices].all(axis=1)
        matrix[np.ix_(is_marked, indices)] = 0
    return matrix


def restore_numbers(matrix: Features, column: FeatureColumn) -> np.ndarray:
    """The inverse of `store_numbers`."""
    matrix = as_dense(matrix)
    values = matrix[:, : column.width].astype(np.float32)
    if column.offsets:
        values = values * np.array(column.units) + np.array(column.offsets)
    for indicator, indices in enumerate(column.missing, column.width):
        values[np.ix_(matrix[:, indicator] == 1, indices)] = np.nan
    return values


def _choose_units(lowest: np.ndarray, highest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    magnitude, half_range = np.maximum(-lowest, highest), highest / 2 - lowest / 2
    is_narrow = (half_range > 0) & (half_range < magnitude / 2**12)
    is_large = (magnitude > MAX_EXACT_INTEGER) & (half_range < magnitude / 2)
    offsets = np.where(is_narrow | is_large, lowest, 0)
    magnitude = np.maximum(offsets - lowest, highest - offsets)
    is_extreme = (magnitude > MAX_MAGNITUDE) | ((magnitude > 0) & (magnitude < 1 / MAX_MAGNITUDE))
    return offsets, np.where(is_extreme, magnitude, 1)
