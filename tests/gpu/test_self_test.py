"""The self-test passes on a correct device and detects planted faults."""

import pytest

from harness.kernels import backend, cuda
from harness.kernels.attention import load_attention
from harness.training import device_checks
from harness.training.self_test import find_cuda_failure
from tests.gpu.device import DEVICE, REAL, RUNTIME, needs_gpu
from tests.kernels.normalisation_reference import load_normalisation


@needs_gpu
def test_the_gpu_passes_in_a_child_process():
    assert find_cuda_failure() is None


@pytest.mark.skipif(REAL, reason="only the stand-in device records launches")
def test_the_kernel_check_launches_every_variant():
    backend(DEVICE)
    RUNTIME.launched.clear()
    device_checks.check_kernels(DEVICE)
    checked = set(RUNTIME.launched)
    cuda.load(DEVICE)
    load_attention(DEVICE)
    load_normalisation(DEVICE)
    assert checked == set(RUNTIME.launched)


def test_training_matches_the_cpu():
    device_checks.check_training(DEVICE)


@pytest.mark.parametrize(
    ("check", "name"),
    [(device_checks.check_kernels, "aggregate"), (device_checks.check_training, "training")],
)
def test_a_one_percent_error_in_a_kernel_is_detected(check, name, monkeypatch):
    aggregate = backend(DEVICE).aggregate
    monkeypatch.setattr(cuda, "aggregate", lambda *arguments: aggregate(*arguments) * 1.01)
    with pytest.raises(ArithmeticError, match=f"the result of {name} differs"):
        check(DEVICE)
