"""The disk placement: the same results in less memory, and no file left behind."""

import resource
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from harness.data import disk, limits
from harness.data.synthetic import SYNTHETIC
from harness.plugin.method import trains_network
from harness.sweep.api import run_records
from tests.in_process import InProcess
from tests.trainers import (
    METHODS,
    NOISY,
    REGISTRY,
    create_dataset,
    create_trainer,
    fit_curve,
    flatten_weights,
    small,
    train_epoch,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory limits need Linux")

LIMIT_MIB = 24
FAMILIES = [
    *("gcn", "graphsage:batch_size=32", "fastgcn-is", "clustergcn", "vrgcn:precompute=false"),
    *("gas", "sgc", "sign:r=1"),
]


@pytest.fixture(scope="module")
def large_graph():
    """Its features take twice the limit."""
    sizes = {"nodes": 8192, "edges": 16_000, "train": 256, "valid": 128, "test": 256}
    graph = replace(SYNTHETIC["demo"], features=1536, signal=6, **sizes).generate("wide")
    assert graph.features.nbytes == 2 * LIMIT_MIB * 2**20
    return graph


@pytest.fixture
def run(monkeypatch, tmp_path):
    InProcess(monkeypatch)

    def run(dataset, method, **options):
        options = {"seeds": 1, "epochs": 2, "hidden": 8, "device": "cpu"} | options
        return run_records(dataset, method, out=tmp_path / "out", **options)[0]

    return run


@pytest.mark.parametrize("method", FAMILIES)
def test_features_of_twice_the_limit_give_the_scores_of_a_run_in_memory(run, large_graph, method):
    on_disk = run(large_graph, method, memory_limit=f"{LIMIT_MIB}M")
    assert (on_disk.status, on_disk.protocol["placement"]) == ("ok", "disk"), on_disk.message
    in_memory = run(large_graph, method)
    assert in_memory.protocol["placement"] == "host"
    result, expected = on_disk.result, in_memory.result
    assert (result.valid_score, result.test_score) == (expected.valid_score, expected.test_score)
    assert result.curve.loss == pytest.approx(expected.curve.loss, rel=1e-3)
    assert result.peak_host_mib < LIMIT_MIB  # The page cache holds several times that.
    assert result.read_mib_per_step > 0 and expected.read_mib_per_step is None


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_the_same_weights_on_disk(method):
    def fit():
        trainer = create_trainer(method, dataset, inductive=True, scaling="standard", **NOISY)
        return fit_curve(trainer).valid_score, flatten_weights(trainer)

    dataset = small()
    if not trains_network(REGISTRY.select([method])[0]):
        pytest.skip("it reads no features")
    expected_scores, expected_weights = fit()
    with disk.use_disk(2**10):
        scores, weights = fit()
    assert scores == expected_scores
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.parametrize("width", [3, 4])
def test_half_precision_features_are_scaled_as_they_are_read(width):
    x = np.random.default_rng(0).normal(3, 2, size=(40, width)).astype(np.float16)
    dataset = create_dataset([(0, 1)], 40, x=x)
    with disk.use_disk(2**20):
        trainer = create_trainer("mlp", dataset, scaling="standard")
        train_epoch(trainer)
    assert np.shares_memory(trainer.features.matrix.source.numpy(), x)
    expected = (x - x.mean(0, dtype=float)) / x.std(0, dtype=float)
    np.testing.assert_allclose(trainer.features.read(torch.arange(40)), expected, atol=1e-5)
    assert trainer.reads.num_bytes == 38 * width * 2  # Each training node's row, once.


def test_history_is_in_a_file():
    with disk.use_disk(2**20):
        train_epoch(trainer := create_trainer("gas"))
    (history,) = trainer.loader.histories.values()
    assert find_mapped_path(history.matrix.data_ptr()).endswith("(deleted)")


def find_mapped_path(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < stop:
            return line


def test_auto_moves_to_disk_when_the_hops_exceed_the_available_memory(run, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(limits, "get_available_memory", lambda: 2**20)  # The features take 375 KiB.
    assert run("demo", "sgc").protocol["placement"] == "host"
    assert run("demo", "sign").protocol["placement"] == "disk"
    assert run("demo", "sign", placement="host").protocol["placement"] == "host"


def test_a_full_disk_gives_a_failed_cell(run, monkeypatch):
    dataset = small()
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    record = run(dataset, "sgc", placement="disk")
    assert record.status == "failed"
    assert "the disk has 0.0 MiB free; free space, or set GNN_HARNESS_CACHE" in record.message


def test_a_refused_reservation_is_an_error_before_any_write():
    file_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, file_limits[1]))
    try:
        with pytest.raises(disk.DiskError, match=r"file of 2\.0 MiB .* File too large"):
            disk.allocate_on_disk((2**21,), np.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, file_limits)


def test_temporary_files_have_no_name_and_avoid_a_file_system_in_memory(tmp_path, monkeypatch):
    mounts = {"/": "ext4", str(tmp_path / "memory"): "tmpfs"}
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    for name, is_used in (("disk", True), ("memory", False)):
        monkeypatch.setenv("GNN_HARNESS_CACHE", str(cache := tmp_path / name / "cache"))
        array = disk.allocate_on_disk((100,), np.uint8)
        assert (str(cache) in find_mapped_path(array.ctypes.data)) == is_used
        assert not any(cache.iterdir())  # So even SIGKILL leaves nothing.
