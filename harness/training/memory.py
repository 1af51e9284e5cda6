"""Measuring and limiting a run's memory, on the host and on the device."""

import ctypes
import gc
import math
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.data.disk import allocate_on_disk, is_disk_enabled
from harness.data.limits import get_anonymous_memory, read_status_bytes
from harness.kernels import backend
from harness.training.sizes import parse_size

_CLEAR_REFS = Path("/proc/self/clear_refs")
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# torch on the host, and the libraries under it, report a failed allocation as a RuntimeError.
_ALLOCATION_ERROR = re.compile(r"can't allocate|bad_alloc|out of memory|_ALLOC_FAILED")
# Freed memory up to this size stays resident after a validation, and is subtracted from later
# readings. Returning it would make every validation fault its pages in again.
_MAX_UNTRIMMED_BYTES = 2**24
_NEGLIGIBLE_BYTES = 2**16
_ALIGNMENT = 8  # The size of the widest element.


class Gauge:
    """One kind of memory, in bytes."""

    name = ""

    def read(self) -> tuple[int, int]:
        """Return the current use, and the peak since the last reset."""
        raise NotImplementedError

    def reset_peak(self) -> None:
        raise NotImplementedError

    def trim(self) -> None:
        """Return freed memory to the system. If it stayed resident, it would hide a later peak."""
        backend(torch.device("cpu")).release_buffers()
        if _LIBC:
            _LIBC.malloc_trim(0)


class LinuxGauge(Gauge):
    """The kernel's high-water mark of resident memory, which misses no peak."""

    name = "VmHWM"

    def read(self) -> tuple[int, int]:
        return read_status_bytes("VmRSS", "VmHWM")  # type: ignore[return-value]

    def reset_peak(self) -> None:
        _CLEAR_REFS.write_bytes(b"5")


class PollingGauge(Gauge):
    """Resident memory every 2 ms, which can miss a short peak. It excludes mapped files."""

    name = "polled"

    def __init__(self) -> None:
        self._peak, self.stopped = 0, threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    def read(self) -> tuple[int, int]:
        current = get_anonymous_memory()
        self._peak = max(self._peak, current)
        return current, self._peak

    def reset_peak(self) -> None:
        self._peak = 0

    def _poll(self) -> None:
        while not self.stopped.wait(0.002):
            with suppress(MemoryError):  # The run is at its limit, and reports that itself.
                self.read()


class DeviceGauge(Gauge):
    """What torch has allocated on the device."""

    def __init__(self, device: torch.device) -> None:
        self._runtime = torch.get_device_module(device)

    def read(self) -> tuple[int, int]:
        return self._runtime.memory_allocated(), self._runtime.max_memory_allocated()

    def reset_peak(self) -> None:
        self._runtime.reset_peak_memory_stats()

    def trim(self) -> None:
        """Freed blocks are not counted."""


class PeakTracker:
    """A gauge's peak over the whole run, and over preparation and training alone."""

    def __init__(self, gauge: Gauge, subtracts_baseline: bool) -> None:
        self.gauge = gauge
        gauge.trim()
        gauge.reset_peak()
        self._baseline = gauge.read()[0] if subtracts_baseline else 0
        # What evaluation keeps allocated while training runs.
        self.excluded_bytes = self._untrimmed_bytes = 0
        self._is_evaluation_negligible = False
        self._run_peak = self._train_peak = self._baseline

    def update(self, is_training: bool) -> int:
        """Record the peak since the last reset, and return the current use."""
        current, peak = self.gauge.read()
        self._run_peak = max(self._run_peak, peak)
        if is_training:
            self._train_peak = max(
                self._train_peak, peak - self.excluded_bytes - self._untrimmed_bytes
            )
        return current

    @contextmanager
    def exclude_evaluation(self, retains_memory: bool) -> Iterator[None]:
        if self._is_evaluation_negligible and not retains_memory:
            yield
            return
        before = self.update(is_training=True)
        self.gauge.reset_peak()
        if retains_memory:
            self.gauge.trim()
            before = self.gauge.read()[0]
        yield
        current, peak = self.gauge.read()
        self._run_peak = max(self._run_peak, peak)
        # Validations repeat one computation, so after a negligible one the rest need no readings,
        # which would take 5% of a small graph's run.
        self._is_evaluation_negligible = peak <= before + _NEGLIGIBLE_BYTES and not retains_memory
        if current > before + _MAX_UNTRIMMED_BYTES or retains_memory:
            self.gauge.trim()
        else:
            self._untrimmed_bytes = max(self._untrimmed_bytes, current - before)
        if retains_memory:
            self.excluded_bytes += max(self.gauge.read()[0] - before, 0)
        self.gauge.reset_peak()

    def get_peaks_mib(self) -> tuple[float, float]:
        """Return the whole run's peak, and that of preparation and training."""
        self.update(is_training=False)
        return (self._run_peak - self._baseline) / 2**20, (
            self._train_peak - self._baseline
        ) / 2**20


class RunMeter:
    """The trackers of one run. Without any, it measures nothing."""

    def __init__(self, *trackers: PeakTracker) -> None:
        """The first tracker is the host's."""
        self.trackers = trackers

    @contextmanager
    def exclude_evaluation(self, retains_memory: bool = False) -> Iterator[None]:
        """Leave this block's peak out of training's, and with `retains_memory` what it keeps."""
        with ExitStack() as stack:
            for tracker in self.trackers:
                stack.enter_context(tracker.exclude_evaluation(retains_memory))
            yield

    def exclude_bytes(self, num_bytes: int) -> None:
        """Declare that evaluation is about to allocate this much on the host."""
        for tracker in self.trackers[:1]:
            tracker.update(is_training=True)
            tracker.gauge.reset_peak()
            tracker.excluded_bytes += num_bytes

    def end_training(self) -> None:
        for tracker in self.trackers:
            tracker.update(is_training=True)


@contextmanager
def measure_memory(device: torch.device) -> Iterator[RunMeter]:
    """Host memory counts from its current use. Device memory includes the data set's copy."""
    gc.collect()
    # The high-water mark counts the pages of mapped files, which on disk are the page cache.
    has_exact_gauge = os.access(_CLEAR_REFS, os.W_OK) and not is_disk_enabled()
    gauge = LinuxGauge() if has_exact_gauge else PollingGauge()
    trackers = [PeakTracker(gauge, subtracts_baseline=True)]
    if device.type != "cpu":
        trackers.append(PeakTracker(DeviceGauge(device), subtracts_baseline=False))
    try:
        yield RunMeter(*trackers)
    finally:
        if isinstance(gauge, PollingGauge):
            gauge.stopped.set()


def limit_device_memory(device: torch.device, limit: str | None) -> None:
    """Limit all that torch reserves on the device, for the rest of the process."""
    if limit and device.type != "cpu":
        runtime = torch.get_device_module(device)
        fraction = parse_size(limit) / runtime.mem_get_info()[1]
        runtime.set_per_process_memory_fraction(min(fraction, 1.0))


@contextmanager
def limit_host_memory(limit: str | None) -> Iterator[None]:
    """Refuse allocations of more than `limit` above those that the process already has."""
    if limit is None:
        yield
        return
    import resource

    # A thread pool that cannot start aborts the process, so torch's starts before the limit.
    torch.ones(2**16 * torch.get_num_threads()).sum()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    requested = read_status_bytes("VmData")[0] + parse_size(limit)
    effective = requested if soft == resource.RLIM_INFINITY else min(requested, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (effective, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def copy_to_disk(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return copies that share one temporary file, and so one file descriptor."""
    sizes = [_ALIGNMENT * math.ceil(x.nbytes / _ALIGNMENT) for x in tensors.values()]
    buffers = torch.from_numpy(allocate_on_disk((sum(sizes),), np.uint8)).split(sizes)
    return {
        name: buffer[: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
        for (name, x), buffer in zip(tensors.items(), buffers, strict=True)
    }


def is_out_of_memory(error: BaseException) -> bool:
    is_refused = isinstance(error, RuntimeError) and _ALLOCATION_ERROR.search(str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(is_refused)
