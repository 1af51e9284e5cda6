"""Feature scaling. It is fitted on the training graph's nodes, and never alters what is stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse

from harness.data.cleaning import count_nonzero, iterate_row_chunks
from harness.training.protocol import Scaling

MIN_VOCABULARY = 100
_SPARSE_CHUNK_ROWS = 2**16


def is_bag_of_words(x: Any) -> bool:
    """Whether the features are wide, mostly zero and never negative, like counts or TF-IDF."""
    chunks = [x.data] if scipy.sparse.issparse(x) else iterate_row_chunks(x)
    return bool(
        x.shape[1] >= MIN_VOCABULARY
        and all(chunk.min(initial=0) >= 0 for chunk in chunks)
        and count_nonzero(x) < 0.5 * x.shape[0] * x.shape[1]
    )


@dataclass(frozen=True, eq=False)
class Scaler:
    """Call it on rows of features. `mean` and `scale` hold what was fitted, by column."""

    scaling: Scaling
    mean: np.ndarray | None = None
    scale: np.ndarray | None = None

    def __call__(self, rows: Any) -> Any:
        if self.mean is not None:
            rows = rows - self.mean
            rows *= self.scale
        elif self.scale is not None:
            rows = _multiply(rows, self.scale)
        if self.scaling == "row-sum":
            return _multiply(rows, _invert(abs(rows).sum(axis=1))[:, None])
        return _normalize_rows(rows) if self.scaling in ("row-length", "unit") else rows


def fit_scaler(x: Any, scaling: Scaling) -> Scaler:
    if scaling == "standard":
        return _fit_standard_scaler(x)
    if scaling == "unit":
        if scipy.sparse.issparse(x):
            largest = abs(x).max(axis=0).toarray().ravel()
        else:
            largest = reduce(np.maximum, (abs(rows).max(axis=0) for rows in iterate_row_chunks(x)))
        return Scaler(scaling, scale=_invert(largest))
    return Scaler(scaling)


def _normalize_rows(x: Any) -> Any:
    return _multiply(x, _invert(np.sqrt((x * x).sum(axis=1)))[:, None])


def _fit_standard_scaler(x: Any) -> Scaler:
    def compute_mean(function: Callable[[Any], Any]) -> np.ndarray:
        starts = range(0, x.shape[0], _SPARSE_CHUNK_ROWS)
        sparse_chunks = (x[start : start + _SPARSE_CHUNK_ROWS] for start in starts)
        chunks = sparse_chunks if scipy.sparse.issparse(x) else iterate_row_chunks(x)
        sums = (function(chunk.astype(np.float64)).sum(axis=0) for chunk in chunks)
        return reduce(np.add, sums) / x.shape[0]

    if scipy.sparse.issparse(x):  # centring would make it dense
        scale = _invert(np.sqrt(compute_mean(lambda chunk: chunk * chunk)))
        return Scaler("standard", scale=scale)
    mean = compute_mean(lambda chunk: chunk).astype(np.float32)

    def square_deviations(chunk: np.ndarray) -> np.ndarray:
        return np.square(np.subtract(chunk, mean.astype(np.float64), out=chunk), out=chunk)

    scale = _invert(np.sqrt(compute_mean(square_deviations)))
    return Scaler("standard", mean, scale)


def _invert(size: np.ndarray) -> np.ndarray:
    """1 / size, and 1 for an all-zero row or a constant column."""
    return (1 / np.where(size > 1e-30, size, 1)).astype(np.float32)


def _multiply(x: Any, factor: np.ndarray) -> Any:
    return x.multiply(factor).tocsr() if scipy.sparse.issparse(x) else x * factor
