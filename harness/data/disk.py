"""Arrays in temporary files, and chunked operations that fill them in bounded memory.

A temporary file has no name, so the system frees it with its last mapping, even if the process is
killed. Its pages are page cache, which the system evicts as needed and no memory limit counts.
"""

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs
import psutil
from numpy.typing import DTypeLike

from harness.data.limits import get_memory_capacity
from harness.errors import UsageError

# A chunk of this many elements stays in the CPU's cache between NumPy calls.
CHUNK_ELEMENTS = 2**18
# While a data set is converted, larger arrays than this are kept on disk.
MAX_CONVERSION_BYTES = 2**28

_max_memory_bytes: ContextVar[int | None] = ContextVar("max_memory_bytes", default=None)


class DiskError(UsageError):
    """A temporary file could not be created."""


@contextmanager
def use_disk(max_memory_bytes: int) -> Iterator[None]:
    """Within this block, `allocate_array` keeps arrays of over `max_memory_bytes` on disk."""
    token = _max_memory_bytes.set(max_memory_bytes)
    try:
        yield
    finally:
        _max_memory_bytes.reset(token)


def is_disk_enabled() -> bool:
    return _max_memory_bytes.get() is not None


def should_use_disk(num_bytes: int) -> bool:
    max_bytes = _max_memory_bytes.get()
    return max_bytes is not None and num_bytes > max_bytes


def limit_chunk_size(num_elements: int) -> int:
    """Return `num_elements`, or fewer if `use_disk` allows too little memory for such chunks."""
    max_bytes = _max_memory_bytes.get()
    return num_elements if max_bytes is None else max(min(num_elements, max_bytes // 16), 1)


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialised array, which is on disk if `use_disk` says so for its size."""
    if should_use_disk(math.prod(shape) * np.dtype(dtype).itemsize):
        return allocate_on_disk(shape, dtype)
    return np.empty(shape, dtype)


def allocate_on_disk(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    num_bytes = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    directory = _choose_temporary_directory(get_cache_directory())
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            _reserve_space(file.fileno(), num_bytes, directory)
            mapping = mmap.mmap(file.fileno(), num_bytes)
    except OSError as error:
        raise DiskError(
            f"cannot write a temporary file of {num_bytes / 2**20:,.1f} MiB to {directory}: "
            f"{error.strerror or error}; free space, or set GNN_HARNESS_CACHE"
        ) from error
    advise_huge_pages(mapping)
    return np.ndarray(shape, dtype, mapping)


def advise_huge_pages(mapping: mmap.mmap) -> None:
    """They speed up a file that stays cached. Otherwise each missed row would read 2 MiB."""
    if len(mapping) <= get_memory_capacity() // 4:
        with suppress(AttributeError, OSError):  # Only Linux has them.
            mapping.madvise(mmap.MADV_HUGEPAGE)


def get_cache_directory() -> Path:
    directory = os.environ.get("GNN_HARNESS_CACHE") or platformdirs.user_cache_dir("gnn-harness")
    return Path(directory).expanduser().resolve()


def split_range(num_rows: int, width: int = 1) -> Iterator[slice]:
    """Yield consecutive slices of rows, each of about `CHUNK_ELEMENTS` elements."""
    step = max(CHUNK_ELEMENTS // max(width, 1), 1)
    return (slice(start, min(start + step, num_rows)) for start in range(0, num_rows, step))


def map_rows(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Return `function(x)` for a row-wise `function`, computed in chunks."""
    first_rows = x[:2]
    template = function(first_rows)
    if template is first_rows:
        return x
    out = allocate_array((len(x), *template.shape[1:]), template.dtype)
    for rows in split_range(len(x), math.prod(x.shape[1:])):
        out[rows] = function(x[rows])
    return out


def take_rows(x: np.ndarray, ids: np.ndarray) -> np.ndarray:
    out = allocate_array((len(ids), *x.shape[1:]), x.dtype)
    return x.take(ids, axis=0, out=out, mode="clip")  # The default mode buffers all of `out`.


def convert_array(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Like `np.ascontiguousarray`, with any copy made by `allocate_array`."""
    if x.dtype == dtype and x.flags.c_contiguous:
        return np.asarray(x)
    out = allocate_array(x.shape, dtype)
    out[...] = x
    return out


def _reserve_space(descriptor: int, num_bytes: int, directory: Path) -> None:
    """A write to a mapping cannot report a full disk: it would kill the process with SIGBUS."""
    if num_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise OSError(f"the disk has {free_bytes / 2**20:,.1f} MiB free")
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, num_bytes)
    else:
        os.ftruncate(descriptor, num_bytes)


@cache
def _choose_temporary_directory(cache_directory: Path) -> Path:
    """Return the first writable candidate whose file system is not held in memory."""
    with suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    for candidate in (cache_directory, Path(tempfile.gettempdir()), Path("/var/tmp")):
        path = candidate.resolve()
        fstype = next((types[mount] for mount in (path, *path.parents) if mount in types), None)
        if fstype not in ("tmpfs", "ramfs") and os.access(path, os.W_OK):
            return path
    raise DiskError(
        f"temporary files need a disk, and {cache_directory} is read-only or held in memory; "
        "set GNN_HARNESS_CACHE to a directory on a disk"
    )
