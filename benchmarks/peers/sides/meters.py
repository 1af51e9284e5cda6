"""Peak memory and the quality of a partition, for all sides alike."""

import ctypes
import gc
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np


class PeakMemoryMeter:
    """Linux's high-water mark of resident memory from now on, as the product measures its own."""

    def __init__(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._baseline = _status("VmRSS")

    def mib(self) -> float:
        return max(_status("VmHWM") - self._baseline, 0) / 1024


def time_batches(draw_epoch: Callable[[], Iterable[Any]], repeats: int) -> list[float]:
    """Return the seconds a batch in each of `repeats` epochs, after one untimed epoch."""
    seconds = []
    for _ in range(1 + repeats):
        start = perf_counter()
        batch_count = sum(1 for _ in draw_epoch())
        seconds.append((perf_counter() - start) / batch_count)
    return seconds[1:]


def compute_partition_quality(indptr: np.ndarray, indices: np.ndarray, part: np.ndarray) -> dict:
    """The percentage of edges inside parts, and the largest part over the mean part."""
    part = part.astype(np.int32)
    sizes = np.bincount(part)
    inside = np.repeat(part, np.diff(indptr)) == part[indices]
    return {"score": 100 * float(inside.mean()), "imbalance": float(sizes.max() / sizes.mean())}


def _status(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
