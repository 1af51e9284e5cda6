"""A plugin that goes wrong on request, and ways to watch a sweep of it."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from unittest.mock import patch

import psutil

import harness
from tests.commands import COMMAND

PLUGIN = """
import json, os, resource, signal, subprocess, time
from dataclasses import dataclass
from pathlib import Path
import torch
from harness import Batch, Method, register
from helper import DIRECTORY

@register("faulty")
@dataclass
class Faulty(Method):
    fault: str = "none"
    claim = "exact"

    def batches(self, targets, rng):
        print("chatter on standard output")
        if self.fault == "raise":
            1 / 0
        if self.fault == "crash":
            subprocess.Popen(["sleep", "600"], close_fds=False)
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "exit":
            raise SystemExit(0)
        if self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if self.fault == "leak":
            used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (used + 2**27, resource.RLIM_INFINITY))
            buffers = []
            while True:
                buffers.append(bytearray(2**24))
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "write":
            self.graph.indices.numpy()[0] = self.graph.indices[1]
        if self.fault == "held-out":
            targets = self.graph.nodes
        self.report()
        while self.fault == "wait" and not Path(DIRECTORY, "go").exists():
            time.sleep(0.05)
        if self.fault == "fill":
            subprocess.run("cat /dev/zero >> runs/filler", shell=True, stderr=subprocess.DEVNULL)
        batch = self.expand(targets, lambda rows, hop: self.exact.rows(rows))
        if self.fault == "nan":
            batch = Batch(targets, batch.blocks, torch.full(targets.shape, torch.nan))
        yield batch

    def report(self):
        mapped = [word for word in Path("/proc/self/maps").read_text().split() if ".npy" in word]
        names = "OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_", "CUDA_VISIBLE_DEVICES"
        facts = {"fault": self.fault, "data": mapped[:1], **{n: os.environ.get(n) for n in names}}
        temporary = Path(DIRECTORY, f"{os.getpid()}.temporary")
        temporary.write_text(json.dumps(facts | {"pid": os.getpid()}))
        temporary.replace(temporary.with_suffix(".run"))
"""


def write_plugin(directory, reports=None):
    """It imports a file beside it, which names the directory where its runs report."""
    (directory / "helper.py").write_text(f"DIRECTORY = {str(reports or directory)!r}")
    (directory / "faulty.py").write_text(PLUGIN)
    return directory / "faulty.py"


def build_arguments(*faults):
    methods = [f"--method=faulty:fault={fault}" for fault in faults]
    return ["run", "--plugin=faulty.py", "--seeds=1", "--epochs=3", *methods]


def list_pending_faults(directory, *faults):
    """Those of the faults that a serial sweep would run now."""
    methods = [f"faulty:fault={fault}" for fault in faults]
    options = {
        "plugins": directory / "faulty.py",
        "seeds": 1,
        "epochs": 3,
        "out": directory / "runs",
    }
    # As in the sweep's process, whatever earlier tests have set in this one.
    options["threads"] = int(os.environ.get("OMP_NUM_THREADS", psutil.cpu_count(logical=False)))
    with patch.object(sys, "path", list(sys.path)):
        sys.modules.pop("helper", None)
        runs = harness.run(methods=methods, dry_run=True, **options)
    return [fault for fault, status in zip(faults, runs.status, strict=True) if status == "to run"]


def read_reports(directory, fault=None):
    found = [json.loads(path.read_text()) for path in directory.glob("*.run")]
    return [report for report in found if fault in (None, report["fault"])]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def wait_for_blocked_run(directory, excluded=None):
    """The process of a run with the fault "wait", once there is one."""
    seen = excluded.pid if excluded else None
    return psutil.Process(
        wait_until(lambda: [r["pid"] for r in read_reports(directory, "wait") if r["pid"] != seen])[
            0
        ]
    )


def wait_for_exit(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return wait_until(lambda: not any(map(is_alive, processes)))


@contextmanager
def start_sweep(*arguments, cwd):
    """A sweep in a process group of its own, as a shell would start it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *arguments], cwd=cwd, process_group=0, **pipes) as sweep:
        try:
            yield sweep
        finally:
            sweep.kill()
