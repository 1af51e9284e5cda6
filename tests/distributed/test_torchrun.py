"""The same command on each machine, under torchrun."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import distributed

import harness
from harness.sweep.api import expand_request
from harness.sweep.grid import create_run_specs
from harness.sweep.machine import choose_hardware
from harness.sweep.torchrun import TorchrunExecutor
from tests.trainers import small

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")

OPTIONS = {"seeds": 1, "epochs": 2, "device": "cpu", "progress": False}


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by a veth pair and to nothing else."""
    names = [f"gnn-harness-{os.getpid()}-{index}" for index in range(2)]

    def run_ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check, capture_output=True)

    if not shutil.which("ip") or run_ip(f"netns add {names[0]}", check=False).returncode:
        pytest.skip("cannot create a network namespace")
    try:
        run_ip(f"netns add {names[1]}")
        run_ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for index, name in enumerate(names):
            run_ip(f"-n {name} address add 192.0.2.{index + 1}/24 dev wire")
            run_ip(f"-n {name} link set wire up")
            run_ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            run_ip(f"netns delete {name}", check=False)


@pytest.fixture
def agent_store(monkeypatch):
    """The environment that torchrun gives to rank 0 of 2, with its store on the loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    variables = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return store


def test_one_run_spans_two_machines_that_share_no_directory(tmp_path, namespaces):
    arguments = ["run", "--method", "vrgcn", "--method", "graphsage", "--seeds=1", "--epochs=2"]
    processes = []
    for index, namespace in enumerate(namespaces):
        home = tmp_path / f"machine-{index}"
        home.mkdir()
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += [f"--node-rank={index}", "--master-addr=192.0.2.1", "-m", "harness"]
        variables = {"GNN_HARNESS_CACHE": home / "cache", "TMPDIR": home}
        processes.append(
            subprocess.Popen(
                ["ip", "netns", "exec", namespace, *torchrun, *arguments, "--device=cpu"],
                cwd=home,
                env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "wire"},
                stdout=subprocess.PIPE,
                text=True,
            )
        )
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0, 0]
    assert "Sent a step" in outputs[0] and outputs[1] == ""
    assert not (tmp_path / "machine-1" / "runs").exists()
    shared = harness.export(tmp_path / "machine-0" / "runs").set_index("method")
    assert (shared.world_size == 2).all() and (shared.communication_mib_per_step > 0).all()
    alone = harness.run(methods=list(shared.index), out=tmp_path / "alone", **OPTIONS)
    assert list(shared.test_score) == pytest.approx(list(alone.test_score), abs=0.2)


def test_a_rank_that_never_arrives_fails_every_cell(tmp_path, agent_store):
    runs = harness.run(small(), ["gcn", "sgc"], out=tmp_path, rank_timeout=0.5, **OPTIONS)
    assert list(runs.status) == ["failed"] * 2
    assert list(runs.message) == ["rank 1 did not arrive within 0.5 s"] * 2


def test_a_rank_whose_first_rank_never_arrives_says_so(tmp_path, agent_store, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(harness.UsageError, match="did not hear from it within 1 s"):
        harness.run(small(), "gcn", out=tmp_path, rank_timeout=1, **OPTIONS)


def test_a_rank_with_another_command_is_named(agent_store, monkeypatch):
    hardware, executors, specs = choose_hardware("cpu", 1), [], []
    for rank, hidden in enumerate([8, 16]):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setattr("harness.sweep.torchrun._sweep_indices", iter([0]))
        executors.append(TorchrunExecutor(hardware, None, 120))
        request = expand_request(small(), "gcn", seeds=1, hidden=hidden, world_size=2)
        specs.append(create_run_specs(request, hardware))
    with ThreadPoolExecutor(1) as pool, executors[1]:
        following = pool.submit(executors[1].follow_first_rank, specs[1])
        with executors[0]:
            ((_, outcome),) = executors[0].run(specs[0])
        following.result()
    assert outcome.record.message.startswith("rank 1: its command, data, plugins")


def test_options_that_contradict_torchrun_are_refused(tmp_path, agent_store):
    with pytest.raises(harness.UsageError, match="torchrun's 2 ranks"):
        harness.run(small(), "gcn", out=tmp_path, world_size=4)
    with pytest.raises(harness.UsageError, match="only `run` works under torchrun"):
        harness.tune(small(), "gcn", out=tmp_path, trials=1)
