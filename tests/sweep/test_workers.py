"""Real Dask schedulers and worker processes, all on 127.0.0.1."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

import harness
from harness.records import Store
from harness.sweep.api import expand_request
from harness.sweep.executor import LocalExecutor, open_executor
from harness.sweep.grid import create_run_specs
from harness.sweep.machine import choose_hardware
from harness.sweep.runner import RunOptions, find_finished_runs, run_specs
from tests.commands import ROOT
from tests.records.examples import make_record
from tests.sweep.faulty import (
    build_arguments,
    read_reports,
    start_sweep,
    wait_for_blocked_run,
    wait_for_exit,
    wait_until,
    write_plugin,
)

pytest.importorskip("distributed")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")
LOOPBACK = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]


@contextmanager
def start_dask(program, *options, **environment):
    command = [sys.executable, "-P", "-m", f"distributed.cli.dask_{program}", *LOOPBACK, *options]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@pytest.fixture
def scheduler(tmp_path):
    from distributed import Client

    file = tmp_path / "scheduler.json"
    with start_dask("scheduler", "--port=0", f"--scheduler-file={file}") as process:
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        with Client(address, set_as_default=False) as client:
            yield Cluster(address, client, process, tmp_path)


class Cluster:
    def __init__(self, address, client, process, directory):
        self.address, self.client, self.process, self.directory = (
            address,
            client,
            process,
            directory,
        )

    def start_worker(self, machine, threads=1, **environment):
        """Each `machine` has a cache of its own."""
        options = self.address, f"--nthreads={threads}", f"--local-directory={self.directory}"
        return start_dask(
            "worker", *options, GNN_HARNESS_CACHE=self.directory / machine, **environment
        )


def create_specs(dataset, methods, seeds, plugins=()):
    points = expand_request(dataset, methods, seeds=seeds, plugins=plugins, epochs=3)
    return create_run_specs(points, choose_hardware("cpu", 1))


def run_in_directory(specs, out, **options):
    return run_specs(specs, RunOptions(out, threads=1, **options))


def find_records(specs, out, **options):
    return find_finished_runs(specs, RunOptions(out, threads=1, **options))


@pytest.fixture(autouse=True)
def _import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a plugin file extends it


def get_scores(records):
    return [(record.result.test_score, record.result.curve.loss) for record in records]


def test_workers_without_a_shared_disk_get_the_graph_and_the_plugin(scheduler, tmp_path):
    home = tmp_path / "home"
    graph = shutil.copytree(ROOT / "tests/prediction/version1/synthetic-pets", home / "pets")
    plugin = write_plugin(home, reports=tmp_path)
    specs = create_specs(graph, ["faulty", "graphsage"], range(3), [plugin])
    serial = run_in_directory(specs, tmp_path / "serial")
    for file in (plugin, home / "helper.py", *tmp_path.glob("*.run")):
        file.unlink()

    out, options = tmp_path / "runs", {"scheduler": scheduler.address}
    with scheduler.start_worker("a"), scheduler.start_worker("a"), scheduler.start_worker("b"):
        scheduler.client.wait_for_workers(3)
        records = run_in_directory(specs, out, **options)
    assert get_scores(records) == get_scores(serial)
    assert {record.identity.hardware for record in records} == {
        replace(serial[0].identity.hardware, shared=True)
    }
    assert len(Store(out).load()) == 6
    copies = {str(path) for path in tmp_path.glob("[ab]/datasets/*/*.npy")}
    assert len(copies) == 2 * len(list(graph.glob("*.npy")))
    assert len(read_reports(tmp_path)) == 3
    assert all(report["data"][0] in copies for report in read_reports(tmp_path))


def test_one_executor_serves_many_calls_and_undoes_dasks_environment(scheduler, tmp_path):
    specs = create_specs("demo", ["faulty"], range(2), [write_plugin(tmp_path)])
    threads = min(os.cpu_count(), 2)
    with scheduler.start_worker("a", threads) as nanny:
        with open_executor(scheduler=scheduler.address) as executor:
            [machine] = executor.list_hardware()
            [(_, first)] = executor.run(specs[:1])
            [arrived] = tmp_path.glob("a/datasets/*/indices.npy")
            inode = arrived.stat().st_ino
            [(spec, second)] = executor.run(specs[1:])
            servers = [p for p in nanny.children(True) if "fork_server" in p.cmdline()[-1]]
        assert len(servers) == 2 and wait_for_exit(servers)
    assert spec is specs[1] and arrived.stat().st_ino == inode
    assert (machine.threads, machine.shared) == (threads, False)
    assert first.record.identity.hardware == second.record.identity.hardware == machine
    seen = [
        (run["OMP_NUM_THREADS"], run["MALLOC_TRIM_THRESHOLD_"]) for run in read_reports(tmp_path)
    ]
    assert seen == [(str(threads), None)] * 2


def test_a_run_is_done_if_any_worker_has_its_hardware(tmp_path, monkeypatch):
    specs = create_specs("demo", ["gcn"], range(3))
    one = specs[0].identity.hardware
    machines = [one, replace(one, threads=2), replace(one, processor="absent")]
    for spec, machine in zip(specs, machines, strict=True):
        Store(tmp_path).save(make_record(identity=replace(spec.identity, hardware=machine)))
    monkeypatch.setattr(LocalExecutor, "list_hardware", lambda self: machines[:2])
    assert list(map(bool, find_records(specs, tmp_path, workers=2))) == [True, True, False]


@pytest.mark.parametrize("release", ["edited", "without workers"])
def test_a_worker_with_other_source_makes_no_record(release, scheduler, tmp_path):
    other = shutil.copytree(ROOT / "harness", tmp_path / "other/harness")
    with (other / "training/loop.py").open("a") as file:
        file.write("# edited\n")
    if release == "without workers":
        (other / "sweep/cluster_tasks.py").unlink()
    refusal = pytest.raises(harness.UsageError, match=r"worker tcp://127.*differs from the caller")
    with scheduler.start_worker("a", PYTHONPATH=other.parent), refusal:
        run_in_directory(
            create_specs("demo", ["gcn"], [0]), tmp_path / "runs", scheduler=scheduler.address
        )
    assert not list(tmp_path.glob("runs/**/*.json"))


def test_a_killed_caller_frees_its_worker_and_a_lost_scheduler_is_one_message(scheduler, tmp_path):
    write_plugin(tmp_path)
    command = [*build_arguments("none", "wait"), f"--scheduler={scheduler.address}"]
    with scheduler.start_worker("a"):
        with start_sweep(*command, cwd=tmp_path) as sweep:
            run = wait_for_blocked_run(tmp_path)
            started = [run, run.parent()]
            sweep.kill()
        assert wait_for_exit(started)
        with start_sweep(*command, cwd=tmp_path) as sweep:
            run = wait_for_blocked_run(tmp_path, excluded=run)
            scheduler.client.close()
            scheduler.process.kill()
            stderr = sweep.communicate()[1]
        assert wait_for_exit([run])
    assert sweep.returncode == 2 and "Traceback" not in stderr
    assert "1 of 2 runs are already" in stderr and "error: lost the scheduler" in stderr


def test_local_workers_open_no_socket_and_outlive_a_killed_one(tmp_path):
    methods = ["faulty:fault=wait", "faulty", "faulty:fault=crash"]
    specs = create_specs("demo", methods, [0], [write_plugin(tmp_path)])
    environment, before = dict(os.environ), set(psutil.Process().children(True))

    def kill_worker():
        try:
            run = wait_for_blocked_run(tmp_path)
            descendants = set(psutil.Process().children(True)) - before
            sockets = run.net_connections() + run.parent().net_connections()
            run.parent().parent().kill()
            wait_for_exit([run])
        finally:
            (tmp_path / "go").touch()
        return descendants, sockets

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(kill_worker)
        records = run_in_directory(specs, tmp_path / "runs", workers=2)
    descendants, sockets = future.result()
    assert not sockets and wait_for_exit(descendants) and dict(os.environ) == environment
    assert [record.status for record in records] == ["ok", "ok", "failed"]
    assert len(read_reports(tmp_path, "wait")) == 2 and len(Store(tmp_path / "runs").load()) == 3
    assert all("shared" in str(record.identity.hardware) for record in records)
    assert find_records(specs, tmp_path / "runs", workers=2) == [*records[:2], None]
    assert find_records(specs, tmp_path / "runs") == [None] * 3


@pytest.mark.parametrize(("command", "stop"), [("run", "SIGINT"), ("audit", "SIGTERM")])
def test_a_stopped_command_leaves_no_worker(command, stop, tmp_path):
    write_plugin(tmp_path)
    audit = ["audit", "faulty:fault=wait", "mlp", "--plugin=faulty.py"]
    options = build_arguments("none", "wait") if command == "run" else audit
    with start_sweep(*options, "--workers=2", cwd=tmp_path) as sweep:
        wait_for_blocked_run(tmp_path)
        started = psutil.Process(sweep.pid).children(recursive=True)
        os.killpg(sweep.pid, getattr(signal, stop))
        stderr = sweep.communicate()[1]
    assert "Traceback" not in stderr and "Warning" not in stderr
    assert wait_for_exit(started)


def test_each_local_worker_sees_one_gpu(monkeypatch):
    gpu = replace(choose_hardware("cpu", 1), device="cuda")
    for name in ("choose_hardware", "describe_hardware"):
        monkeypatch.setattr(f"harness.sweep.executor.{name}", lambda *_: gpu)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    workers = open_executor(workers=2).poll_workers()
    assert [worker.server.environment["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["5", "3"]
    with pytest.raises(harness.UsageError, match="as many GPUs"):
        open_executor(workers=3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 0}, "the least is 1"),
        ({"workers": 2, "scheduler": "127.0.0.1:1"}, "not both"),
        ({"scheduler": ""}, "address is empty"),
        ({"scheduler": "pigeon://127.0.0.1:1"}, "cannot reach"),
    ],
)
def test_a_mistake_is_one_message(options, words):
    with pytest.raises(harness.UsageError, match=words), open_executor(**options) as executor:
        executor.list_hardware()


def test_a_caller_without_a_gpu_may_ask_a_clusters_gpus_for_tf32():
    options = RunOptions(device="cuda", scheduler="127.0.0.1:1")
    assert expand_request("demo", "gcn", precision="tf32")[0].create_specs(options.hardware)


def test_dask_is_needed_only_for_a_scheduler(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert open_executor(workers=2).list_hardware()
    with pytest.raises(harness.UsageError, match=r"dask\[distributed\]"):
        open_executor(scheduler="127.0.0.1:1")
