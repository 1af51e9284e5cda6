"""Opening a user's files, plain or gzipped, within limits on their decompressed size."""

import csv
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from harness.data.limits import check_memory
from harness.errors import UsageError

MAX_LINE_BYTES = 2**22
MAX_DOCUMENT_BYTES = 2**30  # For formats that are parsed whole: JSON, XML and workbooks.
CHUNK_BYTES = 2**24


def get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_binary(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if is_gzipped(path) else path.open("rb")


@contextmanager
def report_read_errors(path: Path, *library_errors: type[Exception]) -> Iterator[None]:
    """Turns what a library raises about a bad file into one line that names the file."""
    common = (OSError, ValueError, EOFError, csv.Error, zlib.error, zipfile.BadZipFile)
    try:
        yield
    except UsageError:
        raise
    except RecursionError as error:
        raise UsageError(f"cannot read {path}: it is nested too deeply") from error
    except (*common, pa.ArrowException, *library_errors) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
        if isinstance(error, UnicodeDecodeError) or "invalid UTF8" in reason:
            raise UsageError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error
        if "straddl" in reason:
            raise _build_long_line_error(path) from error
        raise UsageError(f"cannot read {path}: {reason}") from error


def read_lines(path: Path) -> Iterator[str]:
    with io.TextIOWrapper(open_binary(path), encoding="utf-8-sig") as file:
        while line := file.readline(MAX_LINE_BYTES):
            if len(line) == MAX_LINE_BYTES:
                raise _build_long_line_error(path)
            yield line


def read_document(path: Path) -> io.BytesIO:
    size = 0
    with open_binary(path) as file:  # Measured first, so that a refusal takes no memory.
        while chunk := file.read(CHUNK_BYTES):
            check_document_size(path, size := size + len(chunk))
        file.seek(0)
        return io.BytesIO(file.read())


def check_document_size(path: Path, num_bytes: int) -> None:
    if num_bytes > MAX_DOCUMENT_BYTES:
        raise UsageError(
            f"{path} holds more than {MAX_DOCUMENT_BYTES / 2**30:g} GiB, the limit for its format; "
            "give a CSV or Parquet table"
        )


def read_json(path: Path) -> Any:
    def reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            repeated = next(a for a, b in pairwise(keys) if a == b)
            raise UsageError(f"{path}: the key {repeated!r} is repeated")
        return result

    with report_read_errors(path):
        try:
            return json.load(read_document(path), object_pairs_hook=reject_repeated_keys)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error})") from error


def measure_zip(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def open_npz(path: Path) -> np.lib.npyio.NpzFile:
    check_memory(f"unpacking {path}", measure_zip(path))
    return np.load(path, allow_pickle=False)


def read_matrix(path: Path) -> Any:
    """The one dense or sparse matrix in a .npy, .npz or Matrix Market file."""
    with report_read_errors(path, KeyError, OverflowError):
        if get_suffix(path) == "npy":
            return np.lib.format.open_memmap(path, mode="r")
        if get_suffix(path) != "npz":
            return _read_matrix_market(path)
        with open_npz(path) as arrays:
            if "format" in arrays:
                matrix = sp.load_npz(path)
                if matrix.format in ("csr", "csc"):
                    matrix.check_format()
                return matrix
            if len(arrays.files) != 1:
                raise UsageError(f"{path} holds {', '.join(arrays.files)}; expected one matrix")
            return arrays[arrays.files[0]]


def _read_matrix_market(path: Path) -> Any:
    from scipy.io import mminfo, mmread

    document = read_document(path).getvalue() if is_gzipped(path) else None
    entry_count = mminfo(io.BytesIO(document) if document else path)[2]
    check_memory(f"{path}, with {entry_count:,} entries,", 32 * entry_count)
    return mmread(io.BytesIO(document) if document else path, spmatrix=False)


def _build_long_line_error(path: Path) -> UsageError:
    return UsageError(
        f"{path} has a line, or an unclosed quote, longer than the limit of "
        f"{MAX_LINE_BYTES // 2**20} MiB"
    )
