"""The type of each feature column, and its encoding as stored features."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from harness.data.cleaning import Features, concatenate_features
from harness.data.columns import EncodedColumn, FeatureColumn, encode_numbers
from harness.data.importing.options import ImportOptions
from harness.data.importing.source_cells import serialize_cells
from harness.data.importing.sources import convert_frame
from harness.data.importing.table import Column, encode_cells, list_columns, match_cells
from harness.data.importing.text import CJK, MAX_VOCABULARY, count_words, embed_text
from harness.data.importing.values import parse_dates, parse_numbers, parse_vectors
from harness.data.labels import merge_spellings
from harness.errors import UsageError

type ColumnType = Literal["numeric", "categorical", "text"]

ID_NAME = re.compile(r"(?i:(.*[\s_.:-])?(id|uuid|guid)|id[\s_].*|index|idx|level_0)|.*[a-z]I[dD]")
CODE_NAME = re.compile(r"(.*_)?(zip|zipcode|postcode|code)")
MAX_NARROW_CATEGORIES = 100
MIN_EVIDENCE_ROWS = 50  # With fewer, a column may copy the label or count the rows by chance.
DESCRIPTIONS = {
    "numbers": "Numeric features",
    "dates": "Dates, as numbers",
    "categories": "One-hot features",
    "text": "Text, as TF-IDF",
    "embedding": "Text, as embeddings",
}


def encode_frame(frame: Any, notes: list[str]) -> tuple[Any, list[FeatureColumn], Any]:
    """The arguments `x`, `columns` and `source_cells` of `Dataset.from_arrays`."""
    columns = convert_frame(frame.reset_index(drop=True), "x").columns[1:]
    unlabelled = np.full(len(frame), -1)
    encoded, others = encode_columns(dict.fromkeys(columns), unlabelled, ImportOptions(), notes)
    return concatenate_columns(encoded), [each.column for each in encoded], serialize_cells(others)


def concatenate_columns(encoded: list[EncodedColumn]) -> Features | None:
    if len(encoded) == 1 and encoded[0].matrix.dtype.kind == "f":  # It may be large, or float16.
        return encoded[0].matrix
    blocks = [each.matrix.astype(np.float32, copy=False) for each in encoded]
    return concatenate_features(blocks) if blocks else None


def encode_columns(
    columns: Mapping[Column, ColumnType | None],
    labels: np.ndarray,
    options: ImportOptions,
    notes: list[str],
) -> tuple[list[EncodedColumn], list[Column]]:
    """The features, from columns with their given types, and the columns that are not numbers."""
    features, other_columns = [], []
    outcomes = defaultdict(list)
    for column, given_type in columns.items():
        if given_type is None and _is_label_copy(column, labels):
            result: EncodedColumn | str = "Ignored as a copy of the label"
        elif given_type is None:
            result = _infer_and_encode(column, options)
        else:
            result = encode_as(column, given_type, options) or "Ignored as empty"
        if isinstance(result, str):
            outcomes[result].append(column)
        else:
            features.append(result)
            outcomes[DESCRIPTIONS[result.column.kind]].append(column)
            if result.column.missing:
                outcomes["Missing values, imputed with an indicator"].append(column)
        if isinstance(result, str) or result.column.kind != "numbers":
            other_columns.append(column)
    notes += [f"{outcome}: {list_columns(members)}" for outcome, members in outcomes.items()]
    if any(outcome.startswith("Ignored") for outcome in outcomes):
        notes.append(
            "To use an ignored column: --numeric-column, --categorical-column, --text-column"
        )
    return features, other_columns


def encode_as(
    column: Column, column_type: ColumnType, options: ImportOptions, keep_all: bool = False
) -> EncodedColumn | None:
    """With `keep_all`, rare categories and words are kept, for a model that may know them."""
    name = column.feature_name
    if column_type == "categorical":
        return _encode_categories(column, keep_all)
    if column_type == "text":
        cells = column.text.to_pylist()
        if options.text_encoder:
            return embed_text(name, cells, options.text_encoder)
        return count_words(name, cells, keep_all)
    if encoded := _encode_numeric(column, options, force=True):
        return None if _is_all_missing(encoded) else encoded
    numbers = parse_numbers(column, options.decimal, force=True)
    if numbers is None or np.isnan(numbers).all():
        raise UsageError(f"{column.source}, column {column.title}: expected numbers, found none")
    return encode_numbers(name, numbers[:, None])


def _encode_numeric(column: Column, options: ImportOptions, force: bool) -> EncodedColumn | None:
    name = column.feature_name
    if not pa.types.is_nested(column.values.type):
        try:
            numbers = parse_numbers(column, options.decimal)
        except UsageError:
            if not force:
                raise
            numbers = parse_numbers(column, options.decimal, force=True)
        if numbers is not None:
            return _encode_scalars(name, numbers)
        if (seconds := parse_dates(column, options.date_format, force)) is not None:
            return encode_numbers(name, seconds[:, None], "dates")
    vectors = parse_vectors(column)
    return None if vectors is None else encode_numbers(name, vectors)


def _encode_scalars(name: str, numbers: np.ndarray) -> EncodedColumn:
    column, matrix = encode_numbers(name, numbers[:, None])
    return EncodedColumn(column, matrix.astype(np.float32, copy=False))


def _infer_and_encode(column: Column, options: ImportOptions) -> EncodedColumn | str:
    """The column's features, or why it has none."""
    head = column.head
    if not head.is_filled.any() and not column.is_filled.any():
        return "Ignored as empty"
    is_id = ID_NAME.fullmatch(column.name) and not match_cells(head.text, r"\d[.,]\d*[1-9]").any()
    is_code = CODE_NAME.fullmatch(column.key) or match_cells(head.text, r"^0\d+$").any()
    if is_id or is_code:
        if _has_repeats(column):
            return _encode_categories(column, keep_all=False) or "Ignored as constant"
        if is_id:
            return "Ignored as ids"
    if encoded := _encode_numeric(column, options, force=False):
        if _is_all_missing(encoded):
            return "Ignored as empty"
        return "Ignored as a row counter" if _is_row_counter(encoded) else encoded
    distinct = pc.unique(column.text.filter(column.is_filled))
    sample = distinct.sort()[:: 1 + len(distinct) // 1000]
    word_count = np.mean(pc.count_substring_regex(sample, r"\s+|[|;]")) + 1
    is_narrow = len(distinct) <= max(MAX_NARROW_CATEGORIES, len(column) // 10)
    is_list = match_cells(sample, r"^\[|\|").mean() > 0.5
    if _has_repeats(column) and not is_list and word_count < (4 if is_narrow else 1.5):
        return _encode_categories(column, keep_all=False) or "Ignored as constant"
    has_words = word_count >= 1.5 or any(re.search(f"[{CJK}]", cell) for cell in sample.tolist())
    if not has_words and match_cells(sample, r"\d").mean() > 0.9:
        return "Ignored as ids"
    return encode_as(column, "text", options) or "Ignored, as no word repeats"


def _is_all_missing(encoded: EncodedColumn) -> bool:
    return encoded.column.missing == ((0,),) and bool(encoded.matrix[:, -1].all())


def _has_repeats(column: Column) -> bool:
    cells = column.text.filter(column.is_filled)
    return len(pc.unique(cells)) <= min(max(10, len(cells) // 2), max(len(cells) - 1, 1))


def _encode_categories(column: Column, keep_all: bool) -> EncodedColumn | None:
    """One-hot features, or None for a constant column. An empty cell sets none of them."""
    codes, cells = encode_cells(column.text)
    spellings = merge_spellings(dict(zip(cells, np.bincount(codes), strict=True)))
    names, merged_codes = np.unique(np.array([*spellings.values()], object), return_inverse=True)
    codes = merged_codes[codes]
    if len(names) < 2 and not keep_all:
        return None
    counts = np.bincount(codes)
    is_kept = names != ""
    if len(names) > MAX_NARROW_CATEGORIES and not keep_all:
        is_kept &= counts >= min(2, counts[is_kept].max())
        is_kept[np.argsort(-counts, kind="stable")[MAX_VOCABULARY:]] = False
    entries = (np.ones(len(codes), dtype=np.float32), codes, np.arange(len(codes) + 1))
    matrix = sp.csr_array(entries, shape=(len(codes), len(names)))[:, is_kept]
    values = tuple(names[is_kept])
    return EncodedColumn(
        FeatureColumn(column.feature_name, "categories", len(values), values), matrix
    )


def _is_label_copy(column: Column, labels: np.ndarray) -> bool:
    """Whether the column's values and the classes correspond one to one."""
    if labels.ndim > 1 or pa.types.is_nested(column.values.type):
        return False
    is_known, class_count = labels >= 0, labels.max() + 1
    if np.count_nonzero(is_known) < MIN_EVIDENCE_ROWS:
        return False
    # The first rows settle it for nearly every column, at no cost on a large table.
    for cells in (column.head, column):
        classes = labels[: len(cells)][is_known[: len(cells)]]
        text = cells.text.filter(is_known[: len(cells)])
        if len(pc.unique(text)) != np.count_nonzero(np.bincount(classes)):
            return False
        codes, values = encode_cells(text)
        if len(np.unique(codes.astype(np.int64) * class_count + classes)) > len(values):
            return False
    return bool(class_count > 1)


def _is_row_counter(encoded: EncodedColumn) -> bool:
    values = encoded.matrix
    if len(values) < MIN_EVIDENCE_ROWS or values.shape[1] > 1 or encoded.column.offsets:
        return False
    if values.min() not in (0, 1) or np.ptp(values) != len(values) - 1:
        return False
    return bool((np.diff(np.sort(values.ravel())) == 1).all())
