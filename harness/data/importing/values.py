"""Numbers, dates and vectors in cells, as spreadsheets and people write them.

Each parser returns float64 with NaN for a missing value, or None for a column of another type.
A few cells that do not fit the column's type are an error, since they may be typing mistakes.
"""

import re
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.importing.table import Column, is_list, match_cells
from harness.errors import UsageError

MISSING = pa.array(
    [
        *("", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "none", "missing", "unknown"),
        *("?", "-", "--", "–", "—", ".", "\\n"),
        *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
    ]
)
BOOLEANS = {"true": 1, "false": 0, "yes": 1, "no": 0}
FORMATTED_NUMBER = (
    r"^(?P<sign>[-+(]?)(?P<currency>[$€£¥]?) ?(?P<inner_sign>-?)"
    r"(?P<digits>\d{1,3}(?:[ '’.,]\d{3})+(?:[.,]\d+)?|\d+[.,]?\d*|[.,]\d+)"
    r"(?P<exponent>(?:[eE][-+]?\d+)?) ?(?P<unit>[%$€£¥]?|[\pL°][\pL/]{0,4})(?P<last>[-)]?)$"
)
# Digits in which the mark {0} can only be decimal, or the mark {1} can only group thousands.
DECIMAL_EVIDENCE = (
    r"[{0}](\d{{0,2}}|\d{{4,}})$|^0?[{0}]|\d{{4}}[{0}]|[{1} '’].*[{0}]\d*$|[{1}].*[{1}]"
)
DATE = (
    r"^(\d{4}([-/.])\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})|\d{4}-(0[1-9]|1[0-2])"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -](\d\d|\d{4})|[A-Za-z]{3,9} \d\d?,? \d{4})([T ,]+\d\d?:\d\d.*)?$"
)
SHORT_DATE_FORMATS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y")
ITEM = r"(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|\.\.\.)"
VECTOR = rf"^(tensor|array)?[\[({{]*\s*{ITEM}(?:[\s,;|]+{ITEM})+[\s,]*[\])}}]*$"
TYPE_HINT = (
    "give --numeric-column to treat such cells as missing, or --categorical-column, "
    "--text-column or --ignore"
)


def parse_numbers(column: Column, decimal: str | None, force: bool = False) -> np.ndarray | None:
    """With `force`, a cell that is no finite number is missing."""
    kind = column.values.type
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    if pa.types.is_duration(kind):
        numbers = _to_floats(column.values.cast(pa.int64()))
    elif any(test(kind) for test in tests):
        numbers = _to_floats(column.values)
    elif (parsed := _parse_number_text(column, decimal, force)) is not None:
        numbers = parsed
    else:
        return None
    if (is_infinite := np.isinf(numbers)).any():
        if not force:
            raise column.build_error(is_infinite.argmax(), "a finite number", TYPE_HINT)
        return np.where(is_infinite, np.nan, numbers)
    return numbers


def _parse_number_text(column: Column, decimal: str | None, force: bool) -> np.ndarray | None:
    may_cast = (decimal or column.decimal) != ","
    if may_cast:
        with suppress(pa.ArrowException):  # A cast reads every cell before it fails.
            column.values[:100].cast(pa.float64())
            return _to_floats(column.values)
    text = _mask_missing(column)
    head = pc.utf8_lower(_get_present_head(text))
    if len(head) and np.all(pc.is_in(head, pa.array(BOOLEANS))):
        codes = pc.index_in(pc.utf8_lower(text), pa.array(BOOLEANS))
        if codes.null_count == text.null_count:
            return _to_floats(pc.take(pa.array(BOOLEANS.values()), codes))
    if not force and len(head) and match_cells(_normalize(head), FORMATTED_NUMBER).mean() <= 0.5:
        return None
    if may_cast:
        with suppress(pa.ArrowInvalid):
            return _to_floats(text)
    parts = pc.extract_regex(_normalize(text), FORMATTED_NUMBER)
    sign, currency, inner_sign, digits, exponent, unit, last = parts.flatten()
    digits = _remove_grouping(column, digits, decimal)
    numbers = _to_floats(pc.binary_join_element_wise(digits, exponent, ""))
    is_negative = match_cells(
        pc.binary_join_element_wise(sign, inner_sign, last, "").fill_null(""), r"[-(]"
    )
    # A unit is dropped only if the column has no other. A bare number may omit a currency.
    units = pc.binary_join_element_wise(currency, unit, "")
    names = set(pc.unique(units).drop_null().to_pylist())
    if len(names - {""}) > 1 or (len(names) > 1 and names - {*"$€£¥", ""}):
        numbers = np.where(match_cells(units.fill_null(""), "."), np.nan, numbers)
    is_stray = np.isnan(numbers) & np.asarray(pc.is_valid(text))
    if is_stray.any() and not force:
        if is_stray.sum() >= (~np.isnan(numbers)).sum():
            return None
        raise column.build_error(is_stray.argmax(), "a number", TYPE_HINT)
    return np.where(is_negative, -numbers, numbers)


def _remove_grouping(column: Column, digits: pa.ChunkedArray, decimal: str | None) -> pa.Array:
    """`digits` with a decimal point and no thousands separator."""
    filled = digits.fill_null("")
    is_point, is_comma = (match_cells(filled, DECIMAL_EVIDENCE.format(*m)) for m in (".,", ",."))
    if (is_point.any() or decimal == ".") and (is_comma.any() or decimal == ","):
        index = max(is_point.argmax(), is_comma.argmax())
        raise column.build_error(index, "one decimal mark in the column, either point or comma")
    decimal = decimal or ("." if is_point.any() else "," if is_comma.any() else column.decimal)
    if decimal is None and (has_comma := match_cells(filled, ",")).any():
        remedy = "its comma may mark decimals or thousands, so give --decimal , or --decimal ."
        raise column.build_error(has_comma.argmax(), "an unambiguous number", remedy)
    digits = pc.replace_substring_regex(digits, "[ '’.]" if decimal == "," else "[ '’,]", "")
    return pc.replace_substring(digits, ",", ".")


def parse_dates(column: Column, date_format: str | None, force: bool = False) -> np.ndarray | None:
    """Seconds since 1970. A time without a zone is taken as UTC."""
    if pa.types.is_timestamp(column.values.type) or pa.types.is_date(column.values.type):
        return _to_seconds(column.values)
    text = _mask_missing(column)
    if not len(head := _get_present_head(text)):
        return None
    is_date = match_cells(head, DATE)
    if is_date.mean() <= 0.5 and not date_format:
        return None
    values = pc.unique(text).drop_null()
    formats = _list_date_formats(head[int(is_date.argmax())].as_py(), date_format)
    readings = sorted((_apply_date_format(values, each) for each in formats), key=_count_missing)
    seconds = readings[0]
    if 2 * _count_missing(seconds) >= len(seconds) and not is_date.all():
        return None
    codes = pc.index_in(text, values).fill_null(-1).to_numpy()
    if _count_missing(seconds) == len(seconds) and not match_cells(head, r"\d{4}").all():
        return None  # Such as version numbers.
    if _count_missing(seconds) and not force:
        index = np.argmax(codes == np.isnan(seconds).argmax())
        raise column.build_error(index, "a date", f"give --date-format, or {TYPE_HINT[5:]}")
    for other in readings[1:]:
        if _count_missing(other) == _count_missing(seconds) and np.nansum(abs(other - seconds)):
            remedy = "day and month may be swapped, so give --date-format, such as %d/%m/%Y"
            index = np.argmax(codes == np.nanargmax(abs(other - seconds)))
            raise column.build_error(index, "an unambiguous date", remedy)
    return np.append(seconds, np.nan)[codes]


def _list_date_formats(example: str, date_format: str | None) -> list[str]:
    from pandas.tseries.api import guess_datetime_format

    if re.match(r"\d{4}[-/.]", example):
        return [*filter(None, [date_format]), "ISO8601"]
    time = ["", " %H:%M", " %H:%M:%S"][min(example.count(":"), 2)]
    time = time.replace("%H", "%I") + " %p" if example.upper().endswith(("AM", "PM")) else time
    if date_format:
        return [date_format, *([date_format + time] if "%M" not in date_format else [])]
    # Dates with dots have the day first.
    orders = (True,) if re.match(r"\d+\.", example) else (True, False)
    with warnings.catch_warnings(action="ignore"):  # pandas warns if `dayfirst` cannot hold.
        guesses = [guess_datetime_format(example, dayfirst=order) for order in orders]
    days = (*SHORT_DATE_FORMATS, *(each.replace("%y", "%Y") for each in SHORT_DATE_FORMATS))
    return [guess for guess in guesses if guess] or [day + time for day in days]


def _apply_date_format(values: pa.Array, date_format: str) -> np.ndarray:
    import pandas as pd

    try:
        stamps = pd.to_datetime(values.to_pandas(), format=date_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise UsageError(f"--date-format {date_format}: {error}") from error
    return _to_seconds(pa.chunked_array([pa.array(stamps)]))


def _to_seconds(stamps: pa.ChunkedArray) -> np.ndarray:
    return _to_floats(stamps.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6


def parse_vectors(column: Column) -> np.ndarray | None:
    """A row for each cell. Lists of integers that vary in length are tags, and not vectors."""
    lists = column.values
    if not is_list(lists.type):
        text = _mask_missing(column)
        if not len(head := _get_present_head(text)) or match_cells(head[:50], VECTOR).mean() <= 0.5:
            return None
        items = pc.replace_substring_regex(text, r"^(tensor|array)|[\[\](){},;|]", " ")
        items = pc.ascii_trim_whitespace(items)
        lists = pc.ascii_split_whitespace(pc.if_else(pc.equal(items, ""), None, items))
    elif lists.type.value_type in (pa.string(), pa.large_string()):
        return None
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    try:
        values = _to_floats(pc.list_flatten(lists))
    except pa.ArrowException as error:
        is_invalid = ~match_cells(column.text, VECTOR) | match_cells(column.text, r"\.\.\.")
        index = (is_invalid & (lengths > 0)).argmax()
        raise column.build_error(index, "a complete vector of numbers") from error
    if not (width := int(np.bincount(lengths, lengths > 0).argmax())):
        return None
    if (is_irregular := (lengths != width) & (lengths > 0)).any():
        if (values == np.floor(values)).all():
            return None
        raise column.build_error(is_irregular.argmax(), f"a vector of {width} numbers")
    matrix = np.full((len(column), width), np.nan)
    matrix[lengths > 0] = values.reshape(-1, width)
    return matrix


def _mask_missing(column: Column) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.ascii_lower(column.text), MISSING), None, column.text)


def _get_present_head(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return text.drop_null()[:1000]


def _normalize(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Full-width digits, no-break spaces and the typographic minus become ASCII."""
    return pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")


def _to_floats(values: pa.ChunkedArray) -> np.ndarray:
    return values.cast(pa.float64(), safe=False).to_numpy()


def _count_missing(values: np.ndarray) -> int:
    return int(np.isnan(values).sum())
