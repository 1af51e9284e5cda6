"""Which stored runs and models are reused."""

from dataclasses import dataclass, replace

import pytest

import harness
from harness.errors import UnsupportedError
from harness.records import MEASUREMENT_VERSION, RESULTS_VERSION, Store
from harness.sweep.job import Outcome
from tests.in_process import InProcess


@harness.register("unsupported")
@dataclass
class Unsupported(harness.Method):
    hook: str = "check"
    claim = "exact"

    def check(self):
        if self.hook == "check":
            raise UnsupportedError("it needs a linear layer")

    def batches(self, targets, rng):
        raise UnsupportedError("it needs a linear layer")


@pytest.fixture
def executor(monkeypatch):
    return InProcess(monkeypatch)


def run(out, methods="mlp", **options):
    return harness.run("demo", methods, out=out, **{"seeds": 1, "epochs": 2} | options)


@pytest.mark.parametrize("hook", ["check", "batches"])
def test_an_unsupported_pair_is_not_applicable_and_no_failure(hook, tmp_path, executor):
    runs = run(tmp_path, [Unsupported(hook), "mlp"])
    assert list(runs.status) == ["n/a", "ok"] and "needs a linear layer" in runs.message[0]
    executor.jobs.clear()
    run(tmp_path, [Unsupported(hook), "mlp"])
    assert executor.jobs == []
    [row] = harness.run_audit(Unsupported(hook), workers=0).itertuples()
    assert (row.status, row.conforms, row.passed) == ("n/a", True, True)


def test_retry_repeats_a_run_that_met_cpu_contention(tmp_path, executor):
    def plant_contention(spec):
        record = spec.execute(lambda fraction: None).record
        result = replace(record.result, cpu_contention=not executor.jobs)
        return Outcome(replace(record, result=result))

    executor.outcome = plant_contention
    for retry, run_count in (False, 1), (False, 1), (True, 2), (True, 2):
        run(tmp_path, retry=retry)
        [record] = Store(tmp_path).load()
        assert (len(executor.jobs), record.result.cpu_contention) == (run_count, run_count == 1)
    assert record.results_version == RESULTS_VERSION and record.harness_digest
    assert record.measurement_version == MEASUREMENT_VERSION


@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data[:-4] + b"\1\2\3\4"])
def test_a_damaged_model_blocks_no_other(damage, tmp_path, executor, caplog):
    run(tmp_path, seeds=2, save_model=True)
    best = harness.predict(tmp_path, "demo").attrs["model"]
    path = tmp_path / best
    path.write_bytes(damage(path.read_bytes()))
    assert harness.predict(tmp_path, "demo").attrs["model"] != best
    assert f"{best} is damaged" in caplog.text


def test_predict_passes_over_the_model_of_a_superseded_run(tmp_path, executor, monkeypatch):
    run(tmp_path, save_model=True)
    for version in range(-3, 0):
        monkeypatch.setattr("harness.records.versions.RESULTS_VERSION", version)
        run(tmp_path, save_model=True)
        assert executor.jobs[-1].identity.key in harness.predict(tmp_path, "demo").attrs["model"]
