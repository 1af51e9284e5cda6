"""Whole runs, audits and predictions on the device."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.sparse

import harness
from harness import Batch, Block, Method, prediction, register
from harness.audit import conformance, measuring
from harness.audit.blocks import BlockTrial
from harness.audit.config import MethodConfig
from harness.audit.forward import ForwardTrial
from harness.audit.graphs import IRREGULAR
from harness.data.synthetic import SYNTHETIC
from harness.sweep.api import expand_request, run_records
from harness.sweep.grid import create_run_specs
from harness.sweep.job import execute
from harness.sweep.machine import describe_hardware
from harness.training.memory import limit_device_memory
from tests.gpu.device import DEVICE, REAL, RUNTIME, needs_gpu
from tests.gpu.methods import FAMILIES, METHODS
from tests.graphs import CPU
from tests.trainers import REGISTRY, small


@register("tensors-to-numpy")
@dataclass
class TensorsToNumpy(Method):
    """Takes the tensors that it is given for the host's."""

    claim = "exact"

    def batches(self, targets, rng):
        matrix = self.exact.to_scipy()
        yield Batch(targets.numpy(), [Block(np.arange(matrix.shape[0]), matrix)] * self.hops)


@register("scipy-blocks")
@dataclass
class ScipyBlocks(Method):
    """Builds its blocks on the host, wherever the graph is."""

    claim = "exact"

    def batches(self, targets, rng):
        matrix = scipy.sparse.csr_array(self.exact.to_scipy())
        yield Batch(targets.tolist(), [Block(np.arange(matrix.shape[0]), matrix)] * self.hops)


def execute_run(method, dataset=None, device=DEVICE.type, saves=False, **options):
    """In this process, where alone the stand-in exists."""
    machine = replace(describe_hardware("cpu", 1), device=device)
    points = expand_request(
        dataset or small(), method, seeds=1, **{"epochs": 1, "hidden": 6} | options
    )
    (job,) = create_run_specs(points, machine, None)
    try:
        return execute(replace(job, method_digest="" if saves else None), lambda fraction: None)
    finally:
        limit_device_memory(DEVICE, "1000T")


@pytest.fixture
def no_warm_up(monkeypatch):
    monkeypatch.setattr("harness.training.experiment._warm_up", lambda *arguments: None)


@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize(
    ("method", "placement"), [(TensorsToNumpy, "host"), (ScipyBlocks, "device")]
)
def test_a_numpy_plugin_runs_and_its_placement_is_recorded(method, placement):
    record, cpu = (execute_run(method, device=device).record for device in (DEVICE.type, "cpu"))
    assert (record.status, record.protocol["placement"]) == ("ok", placement), record.message
    assert record.result.curve.loss == pytest.approx(cpu.result.curve.loss, rel=1e-3)
    assert record.result.peak_device_mib > 0 and cpu.result.peak_device_mib is None


@pytest.mark.skipif(REAL, reason="the next test does this at full size")
@pytest.mark.usefixtures("no_warm_up")
def test_what_does_not_fit_on_the_device_stays_on_the_host():
    wide = replace(small(), features=np.random.default_rng(0).random((40, 500), np.float32))
    limit = f"{RUNTIME.memory_allocated() / 1000 + 75}KB"
    asked = {"method": "sgc:batch_size=2", "dataset": wide, "memory_limit": limit}
    assert execute_run(**asked, placement="device").record.status == "OOM"
    wide = replace(wide, public=replace(wide.public, valid=np.array([1]), test=np.array([3])))
    record = execute_run(**asked | {"dataset": wide}).record
    assert (record.status, record.protocol["placement"]) == ("ok", "host"), record.message


@pytest.mark.usefixtures("no_warm_up")
def test_features_and_history_on_disk_reach_the_device():
    method = "vrgcn:precompute=false,batch_size=10"
    host, disk = (execute_run(method, placement=name).record for name in ("host", "disk"))
    assert (disk.status, disk.protocol["placement"]) == ("ok", "disk"), disk.message
    assert disk.result.curve.loss == pytest.approx(host.result.curve.loss, rel=1e-4)


@needs_gpu
def test_under_a_limit_full_batch_fails_and_the_samplers_after_it_fit(tmp_path):
    graph = replace(SYNTHETIC["synthetic-arxiv"], features=1024).generate("synthetic-wide")
    methods = ["gcn", "graphsage:fanouts=5"]
    options = {"seeds": 1, "epochs": 1, "hidden": 1024, "threads": 4, "out": tmp_path}
    runs = harness.run(graph, methods, device="cuda", memory_limit="600M", **options)
    assert list(runs.status) == ["OOM", "ok"], list(runs.message)
    assert 0 < runs.peak_device_mib[1] <= 600


@needs_gpu
def test_auto_takes_the_gpu_and_the_record_names_it(tmp_path):
    (record,) = run_records("demo", "graphsage", seeds=1, epochs=5, precision="tf32", out=tmp_path)
    assert record.status == "ok", record.message
    assert RUNTIME.get_device_name() in record.identity.hardware.processor
    assert (record.protocol["placement"], record.protocol["precision"]) == ("device", "tf32")


@pytest.mark.usefixtures("no_warm_up")
def test_a_model_from_the_device_predicts_the_same_on_both(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    path.write_bytes(execute_run("graphsage", saves=True).model)
    cpu = harness.predict(path, small(), "probabilities", device="cpu")
    monkeypatch.setattr(prediction.api, "choose_device", lambda name: DEVICE)
    RUNTIME.reset_peak_memory_stats()
    before = RUNTIME.max_memory_allocated()
    np.testing.assert_allclose(harness.predict(path, small(), "probabilities"), cpu, atol=1e-5)
    assert RUNTIME.max_memory_allocated() > before


@register("overweight")
@dataclass
class Overweight(Method):
    claim = "unbiased"

    def batches(self, targets, rng):
        def draw(rows, hop):
            block = self.exact.sample(rows, 2, rng)
            return block.with_values(1.2 * block.values)

        yield self.expand(targets, draw)


@needs_gpu
@pytest.mark.parametrize("spec", METHODS)
def test_the_audit(spec):
    frame = harness.run_audit(spec, device="cuda", draws=500, workers=0, progress=False)
    assert frame["passed"].all(), [*frame["problems"], *frame["evidence"]]


@needs_gpu
def test_the_audit_refutes_a_planted_bias():
    frame = harness.run_audit(Overweight, device="cuda", draws=500, workers=0, progress=False)
    assert frame["refuted"].all() and frame["conforms"].all(), list(frame["problems"])


@pytest.mark.skipif(REAL, reason="the whole audit runs instead")
def test_the_audit_sees_the_same_draws_and_errors_on_the_device(monkeypatch):
    monkeypatch.setattr(measuring, "GROUP_SIZE", 2)
    found = []
    for device in (DEVICE, CPU):
        config = MethodConfig(REGISTRY.select(["vrgcn"])[0], device=device)
        conformance.check_training(config, IRREGULAR)
        trainer = config.create_trainer(IRREGULAR.create_task(), hidden=4)
        rounds = (kind(trainer, "", 0.1).draw_statistics(2) for kind in (BlockTrial, ForwardTrial))
        parts = [part.ravel() for each in rounds for pair in each.values() for part in pair]
        errors = measuring.measure_errors(config, IRREGULAR.create_task(), 2, 1, False)
        found.append(np.concatenate([*parts, [x for x in errors.values() if type(x) is float]]))
    np.testing.assert_allclose(*found, atol=1e-3, rtol=1e-3)


@needs_gpu
@pytest.mark.real_data
@pytest.mark.parametrize("spec", FAMILIES)
@pytest.mark.parametrize("name", ["cora", "citeseer", "pubmed"])
def test_citation_scores_equal_the_cpus_within_seed_noise(name, spec):
    def scores(device):
        machine = replace(describe_hardware("cpu", 1), device=device)
        jobs = create_run_specs(expand_request(name, spec, seeds=3), machine, None)
        return np.array(
            [execute(job, lambda fraction: None).record.result.test_score for job in jobs]
        )

    ours, cpu = scores("cuda"), scores("cpu")
    print(f"{name}, {spec}: {ours.mean():.1f} on the GPU, {cpu.mean():.1f} on the CPU")
    assert ours.mean() == pytest.approx(cpu.mean(), abs=max(2 * cpu.std(ddof=1), 0.5))
    assert ours.mean() > 55
