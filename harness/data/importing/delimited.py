"""Delimited text, with every cell read as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import batched, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from tqdm import tqdm

from harness.data.importing.files import MAX_LINE_BYTES, is_gzipped, read_lines
from harness.data.importing.table import MAX_TITLE_ROWS, Column, RaggedRowError, Row, Table
from harness.data.limits import check_memory
from harness.errors import UsageError

SAMPLE_LINES = 200
MAX_COLUMNS = 50_000
PROGRESS_BYTES = 2**23
# A mark with text right after it may start an id, such as a hashtag.
COMMENT = r"^\s*[#%]+(\s|$)"


def read_delimited(path: Path) -> Table:
    sample = list(islice(read_lines(path), SAMPLE_LINES))
    if not (body := [line for line in sample if not _is_blank_or_comment(line)]):
        raise UsageError(f"{path} has no rows")
    delimiter, width = _choose_delimiter(body)
    if width > MAX_COLUMNS:
        raise UsageError(
            f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}; give a .npy file"
        )
    skip_count, comment = sample.index(body[0]), None
    if skip_count:
        cells = next(_split_lines([sample[skip_count - 1].lstrip("#% ")], delimiter), [])
        comment = Row(skip_count, [cell.strip() for cell in cells])
    # Arrow's parser is the fast one, but it does not skip spaces before a cell.
    padding = r"\t|  |^ | $" if delimiter == " " else f'{re.escape(delimiter)} +"'
    is_padded = any(re.search(padding, line) for line in body)
    reader = _RowReader(path, delimiter, width, skip_count)
    cells_by_column, rows = reader.read(is_padded)
    has_decimal_comma = delimiter == ";" and re.search(r"(?m)\d,\d+\W?(;|$)", "".join(body))
    columns = [
        Column(str(path), "", number, values, rows, "," if has_decimal_comma else None)
        for number, values in enumerate(cells_by_column.columns, 1)
    ]
    return Table(str(path), columns, None, reader.ragged, comment, delimiter)


class _RowReader:
    """Reads the rows that have `width` cells, and collects the others in `ragged`."""

    def __init__(self, path: Path, delimiter: str, width: int, skip_count: int) -> None:
        self.path, self.delimiter, self.width, self.skip_count = path, delimiter, width, skip_count
        self.schema = pa.schema([(str(index), pa.string()) for index in range(width)])
        self.skipped: list[int] = []
        self.ragged: list[Row] = []

    def read(self, is_padded: bool) -> tuple[pa.Table, np.ndarray]:
        """The cells without blank rows and comments, and each row's number in the file."""
        batches = self._parse_with_csv() if is_padded else self._parse_with_arrow()
        table = pa.Table.from_batches(list(batches), self.schema)
        if self.delimiter == " " and self.ragged and not is_padded:  # Padding below the sample.
            self.skipped, self.ragged = [], []
            return self.read(is_padded=True)
        rows = np.arange(len(table) + len(self.skipped)) + self.skip_count + 1
        rows = np.delete(rows, np.array(self.skipped, dtype=int) - self.skip_count - 1)
        if not len(table):
            raise UsageError(f"{self.path} has no rows")
        if table[-1][-1].as_py().endswith("\n"):
            raise UsageError(f"{self.path}, row {rows[-1]}: a quote is not closed")
        first = pc.ascii_ltrim_whitespace(table[0])
        if pc.min(first).as_py()[:1] <= "%":  # Else no cell is empty, or starts with # or %.
            is_filled = (pc.not_equal(pc.ascii_trim_whitespace(c), "") for c in table.columns)
            comment = COMMENT if self.delimiter in " \t" else r"^[#%]+\s"
            is_kept = pc.and_not(
                reduce(pc.or_, is_filled), pc.match_substring_regex(first, comment)
            )
            table, rows = table.filter(is_kept), rows[is_kept.to_numpy()]
        return table, rows

    def _skip_row(self, number: int, cells: list[str]) -> None:
        self.skipped.append(number)
        is_tag = len(cells) == 1 and cells[0].startswith("#")
        if not is_tag and not _is_blank_or_comment(self.delimiter.join(cells)):
            self.ragged.append(Row(number, [cell.strip() for cell in cells]))

    def _check_ragged_count(self) -> None:
        if len(self.ragged) > MAX_TITLE_ROWS:
            raise RaggedRowError(str(self.path), self.ragged[MAX_TITLE_ROWS], self.width)

    def _parse_with_arrow(self) -> Iterator[pa.RecordBatch]:
        def handle_row(row: pyarrow.csv.InvalidRow) -> str:
            if len(self.ragged) <= MAX_TITLE_ROWS:
                self._skip_row(row.number, next(_split_lines([row.text], self.delimiter), []))
            return "skip" if len(self.ragged) <= MAX_TITLE_ROWS else "error"

        size, num_bytes = self.path.stat().st_size, 0
        file = pa.OSFile(str(self.path))
        options = (
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=MAX_LINE_BYTES,
                skip_rows=self.skip_count,
                column_names=self.schema.names,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=self.schema),
        )
        stream = pa.CompressedInputStream(file, "gzip") if is_gzipped(self.path) else file
        is_quick = size < PROGRESS_BYTES
        with tqdm(
            desc=self.path.name, total=size, unit="B", unit_scale=True, disable=is_quick
        ) as bar:
            try:
                for batch in pyarrow.csv.open_csv(stream, *options):
                    num_bytes += batch.nbytes + 8 * len(batch)
                    bar.update((position := file.tell()) - bar.n)
                    check_memory(f"reading {self.path}", 2 * num_bytes * size // position)
                    yield batch
            except pa.ArrowInvalid:
                if self.delimiter != " " or not self.ragged:
                    self._check_ragged_count()
                    raise

    def _parse_with_csv(self) -> Iterator[pa.RecordBatch]:
        lines, num_bytes = islice(read_lines(self.path), self.skip_count, None), 0
        rows = enumerate(_split_lines(lines, self.delimiter), self.skip_count + 1)
        for chunk in batched(rows, 1 + 2**18 // self.width):
            for number, cells in chunk:
                if len(cells) != self.width:
                    self._skip_row(number, cells)
            self._check_ragged_count()
            if full := [cells for _, cells in chunk if len(cells) == self.width]:
                batch = pa.record_batch(list(zip(*full, strict=True)), self.schema)
                check_memory(f"reading {self.path}", num_bytes := num_bytes + 4 * batch.nbytes)
                yield batch


def _split_lines(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(MAX_LINE_BYTES)
    if delimiter == " ":
        lines = (line.expandtabs(1).strip() + "\n" for line in lines)
    # A comment is not parsed, since it may hold a stray quote.
    lines = ("\n" if re.match(COMMENT, line) else line for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _is_blank_or_comment(line: str) -> bool:
    return not line.strip(' \t\n,;|"') or re.match(COMMENT, line) is not None


def _choose_delimiter(lines: list[str]) -> tuple[str, int]:
    """The delimiter that splits the most rows into one number of cells, and that number."""

    def score(delimiter: str) -> tuple[float, int]:
        widths = Counter(map(len, _split_lines(lines, delimiter)))
        scores = ((count / widths.total(), width) for width, count in widths.items() if width > 1)
        return max(scores, default=(0, 1))

    scores = {delimiter: score(delimiter) for delimiter in "\t;,|"}
    best = max(scores, key=scores.__getitem__)
    if scores[best][0] <= 0.5 and (spaced := score(" "))[0] > scores[best][0]:
        return " ", spaced[1]
    return best, scores[best][1]
