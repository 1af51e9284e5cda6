"""One transform for each column's type, fitted once on the training graph and saved with the model.

- Numbers, dates and embeddings are imputed with the training nodes' mean, and standardised.
- Word counts that were given as numbers get the `unit` scaling.
- Text gets TF-IDF, over the words that the training graph repeats.
- Categories and missing indicators stay 0 or 1, over those that the training graph has.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from harness.data.cleaning import (
    SPARSE_DENSITY,
    Features,
    as_dense,
    as_float32,
    concatenate_features,
    iterate_row_chunks,
)
from harness.data.columns import FeatureColumn, get_starts
from harness.data.disk import map_rows
from harness.training.protocol import Scaling
from harness.training.scaling import MIN_VOCABULARY, Scaler, fit_scaler, is_bag_of_words

MIN_CONTINUOUS_DENSITY = 0.9
MAX_STOP_WORD_FRACTION = 0.1


class FeatureGroup(NamedTuple):
    """The stored features at `indices`, or all of them if it is None, and their scaler."""

    indices: np.ndarray | None
    scaler: Scaler


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """Maps stored features to a model's inputs. Each output row depends on its input row alone.

    Attributes:
        means: The mean of each stored feature over the training nodes that have it.
        missing: Rows of (indicator, feature), both indices into the stored features.
    """

    groups: tuple[FeatureGroup, ...]
    means: np.ndarray | None = None
    missing: np.ndarray | None = None

    def __call__(self, x: Features) -> Features:
        if isinstance(x, np.ndarray):  # Chunks bound the intermediate results.
            return map_rows(self.transform_rows, x)
        return self.transform_rows(x)

    def transform_rows(self, x: Features) -> Features:
        x = self.impute(as_float32(x))
        blocks = []
        for indices, scaler in self.groups:
            block = _select_features(x, indices)
            blocks.append(scaler(block if scaler.mean is None else as_dense(block)))
        return concatenate_features(blocks)

    def impute(self, x: Features) -> Features:
        if self.means is None or self.missing is None or not len(self.missing):
            return x
        indicators, features = self.missing.T
        entries = (self.means[features], (indicators, features))
        fills = sp.csr_array(entries, shape=(x.shape[1],) * 2)  # A missing value is stored as 0.
        if isinstance(x, np.ndarray):
            return map_rows(lambda rows: rows + as_float32(rows) @ fills, x)
        return x + x @ fills

    def get_fill_values(self, width: int) -> np.ndarray:
        """What replaces a missing number in a column that was complete in training."""
        means = self.groups[0].scaler.mean if self.means is None else self.means
        return np.zeros(width, dtype=np.float32) if means is None else means


class FittedTransform(NamedTuple):
    transform: FeatureTransform
    scaling: Scaling
    bag_of_words: bool


def fit_uniform_transform(x: Features, scaling: Scaling | None) -> FittedTransform:
    """One scaler for the whole matrix, as is customary for published data sets."""
    bag_of_words = is_bag_of_words(x)
    scaling = scaling or ("unit" if bag_of_words else "standard")
    transform = FeatureTransform((FeatureGroup(None, fit_scaler(x, scaling)),))
    return FittedTransform(transform, scaling, bag_of_words)


def fit_column_transforms(
    x: Features, columns: Sequence[FeatureColumn], is_train: np.ndarray, scaling: Scaling | None
) -> FittedTransform:
    """`x` has the training graph's rows. `scaling` applies to the numeric features."""
    pairs = [
        (start + indicator, start + index)
        for column, start in zip(columns, get_starts(columns), strict=True)
        for indicator, indices in enumerate(column.missing, column.width)
        for index in indices
    ]
    missing = np.array(pairs, dtype=np.int64).reshape(-1, 2)
    means = _compute_means(x, missing, is_train)
    x = FeatureTransform((), means, missing).impute(x)
    counts = _count_by_column(x, lambda rows: rows != 0)
    kinds = [(kind, ids) for kind, ids in _group_features(x, columns, counts) if len(ids)]
    kinds = kinds or [("binary", np.arange(1))]  # A model needs an input, even one of zeros.
    bag_of_words = all(kind in ("words", "text") for kind, _ in kinds)
    scaling = scaling or ("unit" if bag_of_words else "standard")
    groups = []
    for kind, indices in kinds:
        if kind == "binary":
            scaler = Scaler("none")
        elif kind == "text":  # scikit-learn's smoothed inverse document frequency
            idf = np.log((1 + x.shape[0]) / (1 + counts[indices])) + 1
            scaler = Scaler("unit", scale=idf.astype(np.float32))
        else:
            block = _select_features(x, indices)
            if kind != "words":
                block = as_dense(block) if kind == "dense" else sp.csr_array(as_float32(block))
            is_mixed_words = kind == "words" and not bag_of_words and scaling == "standard"
            scaler = fit_scaler(block, "unit" if is_mixed_words else scaling)
        groups.append(FeatureGroup(indices, scaler))
    return FittedTransform(FeatureTransform(tuple(groups), means, missing), scaling, bag_of_words)


def _group_features(
    x: Features, columns: Sequence[FeatureColumn], counts: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """The kind and the indices of each group. `counts` are the non-zeros of each feature."""
    row_count = x.shape[0]
    is_dense, is_binary, is_scalar = np.zeros((3, x.shape[1]), dtype=bool)
    blocks = []
    for column, start in zip(columns, get_starts(columns), strict=True):
        stop = start + column.width
        indices = np.arange(start, stop)
        is_binary[stop : start + column.stored_width] = True
        if column.kind == "text":
            yield "text", indices[counts[indices] >= 2]
        elif column.kind == "categories":
            is_binary[indices] = True
        elif column.width == 1:
            is_scalar[indices] = True
        else:
            blocks.append(indices)
    if is_scalar.sum() < MIN_VOCABULARY:
        is_dense |= is_scalar
    else:  # A table may have a column for each word.
        blocks.append(np.flatnonzero(is_scalar))
    for indices in blocks:
        is_words = is_bag_of_words(_select_features(x, indices))
        if not is_words and counts[indices].mean() > SPARSE_DENSITY * row_count:
            is_dense[indices] = True
            continue
        # A sparse matrix may also hold continuous features, which must be centred.
        frequent = indices[counts[indices] >= MIN_CONTINUOUS_DENSITY * row_count]
        if not is_words or counts[frequent].sum() > MAX_STOP_WORD_FRACTION * counts[indices].sum():
            one_counts = _count_by_column(_select_features(x, frequent), lambda rows: rows == 1)
            is_dense[frequent] = one_counts < counts[frequent]
        yield "words" if is_words else "sparse", indices[~is_dense[indices]]
    yield "dense", np.flatnonzero(is_dense)
    yield "binary", np.flatnonzero(is_binary & (counts > 0))


def _count_by_column(x: Features, predicate: Callable[[Features], Features]) -> np.ndarray:
    chunks = iterate_row_chunks(x) if isinstance(x, np.ndarray) else [x]
    return np.asarray(sum(predicate(chunk).sum(axis=0) for chunk in chunks))


def _compute_means(x: Features, missing: np.ndarray, is_train: np.ndarray) -> np.ndarray:
    if isinstance(x, np.ndarray):
        sums = x.sum(axis=0, dtype=np.float64, where=is_train[:, None])
    else:
        sums = is_train.astype(np.float64) @ x
    counts = np.full(x.shape[1], float(is_train.sum()))
    counts[missing[:, 1]] -= sums[missing[:, 0]]
    return (sums / np.maximum(counts, 1)).astype(np.float32)


def _select_features(x: Features, indices: np.ndarray | None) -> Features:
    if indices is None or len(indices) == x.shape[1]:
        return x
    if isinstance(x, np.ndarray):
        return map_rows(lambda rows: rows.take(indices, axis=1), x)
    return x[:, indices]
