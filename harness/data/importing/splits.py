"""The split that a node table gives: by name, by masks, or by time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.cleaning import PARTS
from harness.data.dataset import Dataset
from harness.data.importing.options import ImportOptions
from harness.data.importing.table import Column, encode_cells
from harness.data.importing.values import parse_dates, parse_numbers
from harness.data.link_split import LinkSplit, split_links_by_time
from harness.data.roles import HELD_OUT_FRACTION, TEST, TRAIN, VALID
from harness.errors import UsageError

ROLE_NAMES = {"": -1, "train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
ROLE_NAMES |= dict.fromkeys(("valid", "val", "validation", "dev"), VALID)
ROLE_NAMES |= dict.fromkeys(("none", "unused", "unlabeled", "unlabelled"), -1)
MASK_KEYS = {"train_mask": "train", "valid_mask": "valid", "val_mask": "valid", "test_mask": "test"}

type Masks = dict[str, np.ndarray]


def is_split_column(column: Column) -> bool:
    """By its name or, whatever that is, by its cells."""
    if column.key == "split" or pa.types.is_nested(column.values.type):
        return column.key == "split"
    if column.head.text[0].as_py().lower() not in ROLE_NAMES:
        return False
    roles = {ROLE_NAMES.get(cell.lower()) for cell in pc.unique(column.text)[:50].to_pylist()}
    return None not in roles and roles >= {TRAIN, TEST}


def parse_split_column(column: Column) -> Masks:
    codes, cells = encode_cells(pc.utf8_lower(column.text))
    for code, cell in enumerate(cells):
        if cell not in ROLE_NAMES:
            remedy = "if it is not the split, give --ignore or --categorical-column"
            raise column.build_error(
                np.argmax(codes == code), "train, valid, test or nothing", remedy
            )
    roles = np.array([ROLE_NAMES[cell] for cell in cells])[codes]
    return {part: roles == role for role, part in enumerate(PARTS)} if roles.max() >= 0 else {}


def parse_mask_columns(columns: list[Column]) -> Masks:
    masks: Masks = {}
    for column in columns:
        numbers = parse_numbers(column, None)
        numbers = np.full(len(column), 2.0) if numbers is None else np.nan_to_num(numbers)
        if (is_invalid := ~np.isin(numbers, (0, 1))).any():
            raise column.build_error(is_invalid.argmax(), "0 or 1")
        for part, mask in masks.items():
            if (is_shared := mask & (numbers == 1)).any():
                raise column.build_error(is_shared.argmax(), f"0 for a {part} node")
        masks[MASK_KEYS[column.key]] = numbers == 1
    return masks


def split_by_time(
    column: Column, is_labelled: np.ndarray, options: ImportOptions, notes: list[str]
) -> Masks:
    """The earliest 60% of labelled nodes train, and the latest 20% test. Ties stay together."""
    times = _parse_times(column, options)
    is_dated = is_labelled & ~np.isnan(times)
    distinct, counts = np.unique(times[is_dated], return_counts=True)
    if len(distinct) < len(PARTS):
        raise UsageError(
            f"{column.source}, column {column.title}: a temporal split needs labelled nodes at "
            f"3 different times, found {len(distinct)}"
        )
    fractions = counts.cumsum() / counts.sum()
    train_end = np.abs(fractions[:-2] - (1 - 2 * HELD_OUT_FRACTION)).argmin()
    valid_end = (
        train_end + 1 + np.abs(fractions[train_end + 1 : -1] - 1 + HELD_OUT_FRACTION).argmin()
    )
    roles = np.searchsorted(distinct[[train_end, valid_end]], times)
    last_cells = [
        column.text[int(np.argmax(times == distinct[end]))] for end in (train_end, valid_end)
    ]
    notes.append(
        f"Temporal split by column {column.title}: training up to {last_cells[0]}, "
        f"validation up to {last_cells[1]}"
    )
    if undated_count := np.count_nonzero(is_labelled & ~is_dated):
        notes.append(f"Labelled nodes without a time, left out of the split: {undated_count:,}")
    return {part: is_dated & (roles == role) for role, part in enumerate(PARTS)}


def split_edges_by_time(
    dataset: Dataset,
    edge_index: np.ndarray,
    column: Column,
    options: ImportOptions,
    notes: list[str],
) -> LinkSplit:
    times = _parse_times(column, options)
    if (is_undated := np.isnan(times)).any():
        raise column.build_error(is_undated.argmax(), "a date or a number")
    try:
        split, boundaries = split_links_by_time(dataset, edge_index, times)
    except UsageError as error:
        raise UsageError(f"{column.source}, column {column.title}: {error}") from None
    last_cells = [column.text[int(np.argmax(times == time))] for time in boundaries]
    notes.append(
        f"Temporal split of the edges by column {column.title}: training up to {last_cells[0]}, "
        f"{len(split.valid_pos):,} valid up to {last_cells[1]}, {len(split.test_pos):,} test"
    )
    return split


def _parse_times(column: Column, options: ImportOptions) -> np.ndarray:
    times = parse_numbers(column, options.decimal)
    if times is None and (times := parse_dates(column, options.date_format)) is None:
        raise column.build_error(column.is_filled.argmax(), "a date or a number")
    return times
