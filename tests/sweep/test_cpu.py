import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.sweep import cpu


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "600000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("1:cpu:/a", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_cpu_count_respects_affinity_and_cgroups(
    membership, files, expected, tmp_path, monkeypatch
):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpu, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert cpu.count_usable_cpus() == expected


@pytest.mark.parametrize(
    ("wait_s", "foreign_s", "expected"), [(5, 9, True), (1, 9, False), (5, 1, False)]
)
def test_contention_needs_a_long_wait_and_other_processes(wait_s, foreign_s, expected, monkeypatch):
    monkeypatch.setattr(cpu, "monotonic", iter([0, 10]).__next__)
    monkeypatch.setattr(cpu, "_read_run_queue_waits", iter([{"1": 2}, {"1": 2 + wait_s}]).__next__)
    monkeypatch.setattr(cpu, "_read_foreign_cpu_time", iter([0, foreign_s]).__next__)
    assert cpu.ContentionMeter().detect_contention() is expected


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs schedstat")
def test_a_busy_process_on_the_same_cpu_is_detected():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as competitor:
        try:
            competitor.stdout.readline()
            meter, deadline = cpu.ContentionMeter(), time.process_time() + 0.2
            while time.process_time() < deadline:
                pass
            assert meter.detect_contention()
        finally:
            competitor.kill()
            os.sched_setaffinity(0, allowed)
