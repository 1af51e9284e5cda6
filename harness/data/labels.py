"""Validates labels from any source, names their classes, and chooses the default metric."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from harness.data.cleaning import as_dense, has_label
from harness.data.limits import check_class_count
from harness.errors import UsageError

WHOLE_NUMBER = r"^(-?\d+)[.,]0+$"  # How pandas writes integers in a column that has a gap.
MISSING_WORDS = (
    *("-1", "-99", "-100", "-999", "-9999", "nan", "<na>", "#n/a", "\\n", "?", "-"),
    *("unknown", "unlabeled", "unlabelled", "missing", "tbd"),
)
RARE_FRACTION = 0.1
MAX_BALANCED_FRACTION = 0.75


def normalize_value(value: str) -> str:
    """A label or category without its letter case, spacing, Unicode form and final period."""
    text = "".join(unicodedata.normalize("NFKC", value).casefold().split())
    return re.sub(WHOLE_NUMBER, r"\1", re.sub(r"(?<=\w)[.\0]$", "", text))


def merge_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Maps each value to the most frequent spelling of it."""
    by_key: dict[str, str] = {}
    keys = {value: normalize_value(value) for value in counts}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        by_key.setdefault(keys[value], re.sub(WHOLE_NUMBER, r"\1", value.strip()))
    return {value: by_key[key] for value, key in keys.items()}


def describe_spellings(spellings: Mapping[str, str]) -> list[str]:
    names = set(spellings.values())
    if len(names) == len(spellings):
        return []
    value = next(value for value in spellings if value not in names)
    return [f"Spellings of a label are one class, such as {value!r} and {spellings[value]!r}"]


def check_classes(what: str, counts: np.ndarray, values: np.ndarray | None, remedy: str) -> None:
    """Refuse names, and regression targets. `values` are the classes if they are integers."""
    class_count, row_count = len(counts), int(counts.sum())
    found = f"{what} has {class_count:,} different values in {row_count:,} labelled rows"
    if values is not None and class_count > 20:
        has_long_tail = np.ptp(values) >= class_count and np.mean(counts == 1) > 0.1
        if has_long_tail or 5 * class_count > row_count:
            raise UsageError(f"{found}, like a regression target, which is not supported; {remedy}")
    if class_count > max(5, row_count / 2):
        raise UsageError(f"{found}, too many for classes; {remedy}")


def blank_labels(y: np.ndarray, missing_values: Sequence[str]) -> np.ndarray:
    """`y` with "" or NaN for the labels that `missing_values` name."""
    values = np.unique(y)
    keys = set(map(normalize_value, missing_values))
    is_missing = np.isin(y, [value for value in values if normalize_value(str(value)) in keys])
    return np.where(is_missing, "" if y.dtype.kind in "US" else np.nan, y)


def clean_labels(
    y: Any, num_nodes: int, class_names: Sequence[str] | None, multilabel: bool, notes: list[str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """A label matrix or classes numbered from 0 without gaps, and the name of each class."""
    if y.ndim not in (1, 2) or y.shape[0] != num_nodes:
        raise UsageError(f"y has shape {y.shape}, but there are {num_nodes} feature rows")
    if y.ndim == 2:
        check_class_count("y", y.shape[1])
    if sp.issparse(y):
        y = as_dense(y.astype(np.float32))
    if y.ndim == 2 and y.shape[1] > 1:
        labels, names = _clean_matrix(y), [str(index) for index in range(y.shape[1])]
        is_labelled = has_label(labels)
        if not multilabel and is_labelled.any() and (labels[is_labelled].sum(axis=1) == 1).all():
            labels = np.where(is_labelled, labels.argmax(axis=1), -1)
            notes.append("The labels are one-hot, so each node has one class (see multilabel)")
    else:
        labels, names = _clean_classes(y.ravel(), class_names is not None, notes)
    if class_names is not None and len(class_names) != len(names):
        raise UsageError(f"there are {len(class_names)} class names for {len(names)} classes")
    return labels, tuple(map(str, names if class_names is None else class_names))


def _clean_classes(
    y: np.ndarray, is_confirmed: bool, notes: list[str]
) -> tuple[np.ndarray, list[str]]:
    if y.dtype.kind == "O":
        import pandas as pd

        is_text = any(isinstance(value, str) for value in y)
        y = np.where(pd.isna(y), "" if is_text else np.nan, y).astype(str if is_text else float)
    is_text = y.dtype.kind in "US"
    if is_text:
        y = np.char.strip(y.astype(str))
        is_known = y != ""
    elif y.dtype.kind in "if" and (y == 1).any() and (np.abs(y) == 1).all():
        is_known = np.ones(len(y), dtype=bool)  # -1 and 1 are the two classes.
    else:
        is_known = y >= 0  # False for NaN too.
    values, codes, counts = np.unique(y[is_known], return_inverse=True, return_counts=True)
    if y.dtype.kind == "f":
        if (fractions := y[np.isinf(y) | (y > np.floor(y))]).size:
            raise UsageError(
                f"y holds {fractions[0]}, which is not a class; regression is not supported"
            )
        values = values.astype(np.int64)
    check_class_count("y", len(values))
    if is_text:
        spellings = merge_spellings(dict(zip(values.tolist(), counts, strict=True)))
        notes += describe_spellings(spellings)
        values, merged_codes = np.unique(list(spellings.values()), return_inverse=True)
        codes = merged_codes[codes]
        notes += [
            f"The label {value!r} is a class; only an empty string or None means unlabelled"
            for value in values.tolist()
            if normalize_value(value) in MISSING_WORDS
        ]
    if not is_confirmed:
        remedy = "if they are classes, give class_names (to import: --categorical-column y)"
        check_classes("y", np.bincount(codes), None if is_text else values, remedy)
    labels = np.full(len(y), -1, dtype=np.int64)
    labels[is_known] = codes
    return labels, [str(value) for value in values.tolist()]


def _clean_matrix(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind not in "biuf":
        raise UsageError(f"a label matrix must hold 0, 1 and NaN, not {y.dtype}")
    labels = np.ascontiguousarray(y, dtype=np.float32)
    if (is_invalid := (labels != 0) & (labels != 1) & ~np.isnan(labels)).any():
        row, column = np.argwhere(is_invalid)[0]
        raise UsageError(
            f"y holds {y[row, column]} in row {row}, column {column}; a label matrix holds 0, 1, "
            "and NaN for unknown entries, and regression is not supported"
        )
    return labels


def choose_metric(labels: np.ndarray, notes: list[str]) -> str:
    """Accuracy, unless predicting the largest class alone would score well on it."""
    if labels.ndim == 2:
        return "micro-f1"
    counts = np.bincount(labels[labels >= 0])
    if np.count_nonzero(counts) < 2:
        return "accuracy"
    if (largest := counts.max() / counts.sum()) <= MAX_BALANCED_FRACTION:
        return "accuracy"
    is_rare_binary = len(counts) == 2 and largest >= 1 - RARE_FRACTION
    metric = "average-precision" if is_rare_binary else "macro-f1"
    notes.append(f"One class has {largest:.0%} of the labels, so the default metric is {metric}")
    return metric
