"""Starting a run's ranks on this machine, as children of the run's process."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import wait
from tempfile import TemporaryFile
from typing import Any

from torch.multiprocessing import start_processes

from harness.distributed.rendezvous import Rendezvous, read_failure, report_failure
from harness.sweep.fork_server import ProcessFailure, count_oom_kills, describe_exit_status

# The exit status of a rank that has reported its own failure.
_REPORTED_EXIT_STATUS = 75
_RESULT_KEY = "result"


def run_local_ranks[T](
    execute_rank: Callable[[Rendezvous], T], world_size: int, timeout_s: float
) -> T | ProcessFailure:
    """Return rank 0's result, or the first failure. No rank outlives the call."""
    # The ranks then listen on no address that another machine can reach.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    oom_kill_count = count_oom_kills()
    with TemporaryFile() as file:  # It has no name, so even a killed run leaves nothing behind.
        rendezvous = Rendezvous(0, 0, world_size, timeout_s, f"/proc/self/fd/{file.fileno()}")
        arguments = execute_rank, rendezvous
        context = start_processes(_run_rank, arguments, world_size, join=False, start_method="fork")
        processes, store = context.processes, rendezvous.open_store()
        while None in (codes := [process.exitcode for process in processes]) and not any(codes):
            wait([x.sentinel for x, code in zip(processes, codes, strict=True) if code is None])
        for rank, (process, code) in enumerate(zip(processes, codes, strict=True)):
            if code not in (None, 0, _REPORTED_EXIT_STATUS):
                report_failure(store, rank, *describe_exit_status(code, oom_kill_count))
            process.kill()
            process.join()
        if failure := read_failure(store):
            return ProcessFailure(*failure)
        if not store.check([_RESULT_KEY]):
            return describe_exit_status(0, oom_kill_count)
        return pickle.loads(store.get(_RESULT_KEY))


def _run_rank(rank: int, execute_rank: Callable[[Rendezvous], Any], rendezvous: Rendezvous) -> None:
    result = execute_rank(replace(rendezvous, rank=rank, local_rank=rank))
    store = rendezvous.open_store()
    if rank == 0:
        store.set(_RESULT_KEY, pickle.dumps(result))  # type: ignore[arg-type]
    sys.stdout.flush()
    # A normal exit would wait for the process group's threads, which may wait for a lost rank.
    os._exit(_REPORTED_EXIT_STATUS if read_failure(store) else 0)
