"""The machine's memory, and the sizes past which a graph is refused before any work is done."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import psutil

from harness.errors import UsageError

MAX_NODES = 2**31 - 1  # Node ids are int32.
BYTES_PER_EDGE = 48  # An upper bound, from reading an edge in memory to its CSR entries.
MAX_CLASSES = 20_000

_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_STATUS = Path("/proc/self/status")
_MIN_CHECKED_BYTES, _MAX_ALLOCATION_FRACTION = 2**25, 0.7

_is_guarded = ContextVar("is_guarded", default=False)


@cache
def get_memory_capacity() -> int:
    """Return the machine's memory, or the limit of a container or cluster job if that is less."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroups v1 and v2
            group = Path(path.lstrip("/"))
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):
                    limits.append(int((_CGROUP_ROOT / controllers / directory / name).read_text()))
    return min(limits)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate. The page cache counts as free."""
    return min(psutil.virtual_memory().available, get_memory_capacity() - get_anonymous_memory())


def get_anonymous_memory() -> int:
    """Return this process's resident bytes, which on Linux exclude those of mapped files."""
    if not _STATUS.exists():
        return psutil.Process().memory_info().rss
    resident_bytes, file_bytes = read_status_bytes("VmRSS", "RssFile")
    return resident_bytes - file_bytes


def read_status_bytes(*names: str) -> tuple[int, ...]:
    """Return these memory counters of Linux for this process."""
    status = _STATUS.read_text()
    return tuple(1024 * int(status.partition(f"{name}:")[2].split(None, 1)[0]) for name in names)


@contextmanager
def guard_allocations() -> Iterator[None]:
    """Enable `check_allocation` within this block."""
    token = _is_guarded.set(True)
    try:
        yield
    finally:
        _is_guarded.reset(token)


def check_allocation(num_bytes: int) -> None:
    """Raise MemoryError for an array that the system would grant, and then kill the process for."""
    if num_bytes < _MIN_CHECKED_BYTES or not _is_guarded.get():
        return
    if num_bytes > _MAX_ALLOCATION_FRACTION * (available_bytes := get_available_memory()):
        raise MemoryError(f"{num_bytes:,} bytes are needed, and {available_bytes:,} are available")


def check_memory(what: str, num_bytes: int) -> None:
    total = psutil.virtual_memory().total
    if num_bytes > total:
        raise UsageError(
            f"{what} needs {num_bytes / 2**30:,.1f} GiB of memory, "
            f"and this machine has {total / 2**30:,.1f} GiB"
        )


def check_node_count(num_nodes: int) -> None:
    if num_nodes > MAX_NODES:
        raise UsageError(f"the graph has {num_nodes:,} nodes, and the limit is {MAX_NODES:,}")


def check_graph_size(num_nodes: int, num_edges: int) -> None:
    check_node_count(num_nodes)
    check_memory(f"a graph of {num_edges:,} edges", BYTES_PER_EDGE * num_edges)


def check_dense_size(rows: int, columns: int) -> None:
    check_memory(f"a dense matrix of {rows:,} x {columns:,} values", 4 * rows * columns)


def check_class_count(what: str, class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise UsageError(f"{what} has {class_count:,} classes, and the limit is {MAX_CLASSES:,}")
