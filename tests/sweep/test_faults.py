"""A run that goes wrong costs its own cell, and no more."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import harness
from harness.data.store import write_stored
from harness.sweep import fork_server
from tests.commands import COMMAND, gnn_harness
from tests.sweep.faulty import (
    build_arguments,
    list_pending_faults,
    read_reports,
    start_sweep,
    wait_for_blocked_run,
    wait_for_exit,
    write_plugin,
)

EXPECTED = {
    "raise": ("failed", "ZeroDivisionError: division by zero (faulty.py, line 18)"),
    "crash": ("failed", "SIGSEGV"),
    "exit": ("failed", "exited with status 0"),
    "killed": ("failed", "SIGKILL"),
    "memory": ("OOM", "allocate"),
    "leak": ("OOM", "MemoryError"),
    "hang": ("timeout", "3 s"),
    "write": ("failed", "must not change the graph"),
    "held-out": ("failed", "must be training nodes"),
    "nan": ("diverged", "not finite"),
    "none": ("ok", ""),
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")


@pytest.fixture(autouse=True)
def _plugin(tmp_path):
    write_plugin(tmp_path)


def list_statuses(directory):
    """One for each file, so that a doubled run would show."""
    runs = harness.export(directory / "runs")
    assert len(list(directory.glob("runs/records/*/*"))) == len(runs)
    return sorted(runs.status)


def test_each_fault_is_a_cell_and_the_rest_go_on(tmp_path):
    done = gnn_harness(*build_arguments(*EXPECTED), "--timeout=3", cwd=tmp_path)
    assert done.returncode == 1
    assert "chatter" not in done.stdout and "Traceback" not in done.stderr
    runs = harness.export(tmp_path / "runs")
    for fault, (status, words) in EXPECTED.items():
        (run,) = runs[runs.settings.str.contains(f'"{fault}"')].itertuples()
        assert run.status == status and words in run.message, fault

    retried = gnn_harness(*build_arguments("nan", "none"), "--retry", cwd=tmp_path)
    assert "fault=nan,epochs=3: diverged" in retried.stderr and retried.returncode == 0
    assert list_pending_faults(tmp_path, "raise", "nan", "none") == ["raise"]


@pytest.mark.parametrize(("before", "status"), [(4, "OOM"), (5, "failed"), (None, "OOM")])
def test_a_killed_run_is_out_of_memory_unless_the_kernel_denies_it(monkeypatch, before, status):
    monkeypatch.setattr(fork_server, "count_oom_kills", lambda: 5)
    assert fork_server.describe_exit_status(-signal.SIGKILL, before).status == status


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_sweep_leaves_no_process_and_the_same_command_finishes_it(stop, tmp_path):
    command = build_arguments("none", "wait")
    with start_sweep(*command, cwd=tmp_path) as sweep:
        wait_for_blocked_run(tmp_path)
        started = psutil.Process(sweep.pid).children(recursive=True)
        os.killpg(sweep.pid, getattr(signal, stop))
        assert "Traceback" not in sweep.communicate()[1]
    assert sweep.returncode in (130, -getattr(signal, stop)) and wait_for_exit(started)
    assert list_statuses(tmp_path) == ["ok"]
    assert list_pending_faults(tmp_path, "none", "wait") == ["wait"]
    if stop == "SIGKILL":
        (tmp_path / "go").touch()
        assert gnn_harness(*command, cwd=tmp_path).returncode == 0
        assert list_statuses(tmp_path) == ["ok", "ok"] and len(read_reports(tmp_path, "none")) == 1


def test_a_killed_fork_server_takes_its_run_along_and_is_replaced(tmp_path):
    with start_sweep(*build_arguments("wait", "none"), cwd=tmp_path) as sweep:
        run = wait_for_blocked_run(tmp_path)
        run.parent().kill()
        assert wait_for_exit([run])
        (tmp_path / "go").touch()
        assert "its run restarts" in sweep.communicate()[1]
    assert sweep.returncode == 0 and list_statuses(tmp_path) == ["ok", "ok"]


def test_two_sweeps_share_a_directory_and_skip_what_the_other_has_finished(tmp_path):
    with start_sweep(*build_arguments("wait", "none"), cwd=tmp_path) as first:
        run = wait_for_blocked_run(tmp_path)
        with start_sweep(*build_arguments("none", "wait"), cwd=tmp_path) as second:
            wait_for_blocked_run(tmp_path, excluded=run)
            (tmp_path / "go").touch()
            first.communicate(), second.communicate()
    assert (first.returncode, second.returncode) == (0, 0)
    assert list_statuses(tmp_path) == ["ok", "ok"] and len(read_reports(tmp_path, "none")) == 1


def test_a_graph_or_a_module_changed_during_a_sweep_never_runs_under_the_old_digest(tmp_path):
    def write_ring(step):
        nodes = np.arange(101)
        edges, x = [nodes, np.roll(nodes, step)], nodes[:, None] % 3
        ring = harness.Dataset.from_arrays("ring", x=x, y=nodes % 2, edge_index=edges)
        write_stored(ring, tmp_path / "ring")

    write_ring(1)
    command = [*build_arguments("wait", "none"), "--dataset=./ring", "--dataset=demo"]
    with start_sweep(*command, cwd=tmp_path) as sweep:
        wait_for_blocked_run(tmp_path)
        write_ring(2)
        (tmp_path / "helper.py").write_text("raise ValueError('edited')")
        (tmp_path / "go").touch()
        assert "replaced during the sweep" in sweep.communicate()[1]
    assert list_statuses(tmp_path) == ["failed", "ok", "ok", "ok"]

    write_plugin(tmp_path)
    again = gnn_harness(*command, cwd=tmp_path)
    assert again.returncode == 0 and "2 of 4 runs are already" in again.stderr
    assert list(harness.export(tmp_path / "runs").status) == ["ok"] * 4


def test_a_full_disk_keeps_the_run_that_met_it_and_the_same_command_finishes_the_rest(tmp_path):
    (tmp_path / "runs").mkdir()
    mount = "mount -t tmpfs -o size=1m tmpfs runs"

    def run_in_mount_namespace(script):
        command = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            f"{mount} && {{ {script}; }}",
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    if not shutil.which("unshare") or run_in_mount_namespace("true").returncode:
        pytest.skip("this user may not mount a small file system")
    sweep = shlex.join([*COMMAND, *build_arguments("fill", "none")])
    done = run_in_mount_namespace(
        f"{sweep}; echo exit $?; rm runs/filler; {sweep} && cp -r runs kept"
    )
    assert done.stdout.startswith("exit 2") and "Traceback" not in done.stderr
    assert "error: cannot write records to runs: No space left on device" in done.stderr
    assert "1 of 2 runs are already" in done.stderr
    assert list(harness.export(tmp_path / "kept").status) == ["ok", "ok"]


def test_a_cache_without_room_is_one_message_and_leaves_no_half_data_set(tmp_path, monkeypatch):
    import resource

    monkeypatch.setenv("GNN_HARNESS_CACHE", str(tmp_path / "cache"))
    full = subprocess.run(
        [*COMMAND, "info", "demo"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
    )
    assert full.returncode == 2 and "cannot write to the cache" in full.stderr
    assert not list(tmp_path.rglob("*.npy"))
    assert harness.load_dataset("demo").num_nodes
