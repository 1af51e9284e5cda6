"""The tasks that a Dask worker gets. They import no torch: the runs are its descendants."""

import os
import threading
from time import monotonic

from distributed import get_worker

from harness.errors import UsageError
from harness.records.versions import get_harness_digest, get_torch_release
from harness.sweep.cpu import count_usable_cpus
from harness.sweep.fork_server import ForkServer, ProcessFailure

MISMATCH = "its gnn-harness is missing or differs from the caller's; install the same on both"

_PROGRESS_INTERVAL_S = 1
# Two sweeps on one cluster take turns on a worker, so that neither is timed under the other's load.
_run_lock = threading.Lock()


def create_fork_server(
    harness_digest: str, torch_release: str, threads: int | None, host_worker_count: int
) -> ForkServer:
    """Dask holds the result while the caller lives. Dropping it stops the server."""
    if get_harness_digest() != harness_digest:
        raise UsageError(MISMATCH)
    if get_torch_release() != torch_release:
        raise UsageError(f"it has torch {get_torch_release()}, and the caller has {torch_release}")
    host_share = max((os.cpu_count() or 1) // host_worker_count, 1)
    return ForkServer(threads or min(get_worker().state.nthreads, host_share, count_usable_cpus()))


def get_thread_count(server: ForkServer) -> int:
    return server.threads


def call_fork_server(
    server: ForkServer, payload: bytes, timeout: float | None, progress_topic: str
) -> bytes | ProcessFailure:
    worker, last_report = get_worker(), monotonic()
    task = worker.state.tasks[worker.get_current_task()]

    def report_progress(fraction: float) -> None:
        nonlocal last_report
        if task.state == "cancelled" or worker.status.name in ("closing", "closed"):
            raise InterruptedError("the caller or the worker has gone")
        if monotonic() - last_report > _PROGRESS_INTERVAL_S:
            last_report = monotonic()
            worker.log_event(progress_topic, (worker.address, fraction))

    with _run_lock:
        return server.call(payload, timeout, report_progress)
