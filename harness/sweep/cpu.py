"""How many CPUs this process may use, and whether other processes compete for them."""

import os
from contextlib import suppress
from pathlib import Path
from time import monotonic, process_time

import psutil

# A run counts as delayed if it waited for this fraction of its duration, and for this long.
CONTENTION_FRACTION = 0.15
CONTENTION_MIN_S = 0.03

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def count_usable_cpus() -> int:
    """The least of the affinity mask's size and the CPU quotas of the enclosing cgroups."""
    return max(1, int(min([len(_get_affinity()), *_read_cgroup_quotas()])))


class ContentionMeter:
    """Measures from its creation how long this process waited for a CPU. Needs Linux."""

    def __init__(self) -> None:
        self._start_time = monotonic()
        self._start_waits = _read_run_queue_waits()
        self._start_foreign_s = _read_foreign_cpu_time()

    def detect_contention(self) -> bool | None:
        """None where the system does not report run-queue waits."""
        if not (waits := _read_run_queue_waits()):
            return None
        wait_s = max(seconds - self._start_waits.get(task, 0) for task, seconds in waits.items())
        # A thread also waits briefly on each wake-up, which is not another process's doing.
        delay_s = min(wait_s, _read_foreign_cpu_time() - self._start_foreign_s)
        duration_s = monotonic() - self._start_time
        return delay_s > max(CONTENTION_FRACTION * duration_s, CONTENTION_MIN_S)


def _get_affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _read_cgroup_quotas() -> list[float]:
    """In CPUs, for cgroups v1 and v2."""
    quotas = []
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for ancestor in (Path(group), *Path(group).parents):
            directory = _CGROUP_ROOT.joinpath(controllers, *ancestor.parts[1:])
            with suppress(OSError, ValueError):  # An unlimited quota reads "max" or -1.
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period))
    return [quota for quota in quotas if quota > 0]


def _read_run_queue_waits() -> dict[str, float]:
    """The seconds for which each thread has been runnable but not running."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            waits[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waits


def _read_foreign_cpu_time() -> float:
    """The seconds that other processes have spent on the CPUs that this one may use."""
    allowed = _get_affinity()
    cpus = [times for index, times in enumerate(psutil.cpu_times(percpu=True)) if index in allowed]
    busy_s = sum(times.user + times.system + getattr(times, "nice", 0) for times in cpus)
    return busy_s - process_time()
