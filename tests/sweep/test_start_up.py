"""What a sweep loads, and when."""

import os
import subprocess
import sys

import pytest

from harness.sweep.executor import LocalExecutor
from harness.sweep.machine import describe_hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, no run is forked")

SWEEPS = """
import os, sys, psutil
from harness.sweep import cpu, fork_server

fork_server.start_server_early(min(os.cpu_count(), 2))
early_servers = psutil.Process().children()
assert "torch" not in sys.modules
import harness.sweep.executor

def sweep(seed):
    threads = min(os.cpu_count(), 2)
    runs = harness.run("demo", "graphsage", seeds=[seed], epochs=1, threads=threads)
    [server] = psutil.Process().children()
    return server, runs.status[0], runs.message[0]

server, *outcome = sweep(0)
assert outcome == ["ok", ""], outcome
assert early_servers == [server] or cpu.count_usable_cpus() == 1
assert sweep(1) == (server, "ok", "")
assert not {"dask", "distributed", "optuna"} & set(sys.modules)

harness.sweep.executor.get_harness_digest = lambda: "as it was before an edit"
_, status, message = sweep(2)
assert status == "failed" and "changed on disk" in message, message
"""

PRELOAD = """
import os, sys, torch
from harness.sweep import fork_server

def touch(*_):
    os._exit(3)

torch.cuda.is_available = torch.cuda._lazy_init = torch.cuda.current_device = touch
threads = os.listdir("/proc/self/task")
fork_server.multiprocessing.set_start_method("fork")
fork_server.preload_modules(lambda fraction: None)
assert "harness.kernels.cpu" in sys.modules and "harness.kernels.cuda" not in sys.modules
assert set(os.listdir("/proc/self/task")) <= set(threads)
"""


def test_sweeps_share_a_server_load_no_extra_and_notice_edited_source(tmp_path):
    subprocess.run([sys.executable, "-c", SWEEPS], cwd=tmp_path, check=True, timeout=600)


def test_the_fork_server_starts_no_thread_and_touches_no_gpu():
    threads = {"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", PRELOAD], env=os.environ | threads, check=True)


def test_a_server_is_kept_only_for_the_same_threads_and_environment(monkeypatch):
    def get_server(threads):
        with LocalExecutor([describe_hardware("cpu", threads)], None) as executor:
            return executor.poll_workers()[0].server

    first = get_server(1)
    assert get_server(1) is first
    monkeypatch.setenv("ANOTHER", "environment")
    assert (second := get_server(1)) is not first and get_server(2) is not second
