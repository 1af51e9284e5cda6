"""A rank that fails gives one failed cell that names it, and leaves no process behind."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

import harness
from harness import Batch, Method, register
from tests.trainers import small

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")


@register("faulty-rank")
@dataclass
class FaultyRank(Method):
    fault: str = "none"
    pid_directory: str = ""
    claim = "exact"

    def batches(self, targets, rng):
        Path(self.pid_directory, str(os.getpid())).touch()
        # The warm-up has another graph, and exchanges nothing.
        if torch.distributed.get_rank() == 1 and self.graph.num_nodes == 40:
            match self.fault:
                case "raise":
                    raise ValueError("a planted error")
                case "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "exit":
                    os._exit(3)
                case "stop":
                    os.kill(os.getpid(), signal.SIGSTOP)
                case "hang":
                    time.sleep(600)
                case "other batch":
                    targets = targets[1:]
        yield Batch(targets, [self.exact.rows()] * self.hops)


@pytest.mark.parametrize(
    ("fault", "timeouts", "status", "message"),
    [
        ("raise", {}, "failed", "rank 1: ValueError: a planted error"),
        ("crash", {}, "failed", "rank 1: its process was killed (SIGKILL)"),
        ("exit", {}, "failed", "rank 1: its process exited with status 3"),
        ("stop", {"rank_timeout": 3}, "failed", "another rank did not answer within 3 s"),
        ("hang", {"timeout": 3}, "timeout", "did not finish in 3 s"),
        ("other batch", {}, "failed", "the ranks drew different batches"),
    ],
)
def test_a_faulty_rank_is_a_failed_cell(tmp_path, fault, timeouts, status, message):
    pid_directory = tmp_path / "pids"
    pid_directory.mkdir()
    method = FaultyRank(fault, str(pid_directory))
    options = {"seeds": 1, "epochs": 2, "world_size": 3, "device": "cpu", "progress": False}
    runs = harness.run(small(), method, out=tmp_path / "runs", **options, **timeouts)
    assert runs.status[0] == status and message in runs.message[0]
    pids = [int(path.name) for path in pid_directory.iterdir()]
    assert pids
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
