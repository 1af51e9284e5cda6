"""Device selection around the self-test, with a mock GPU. tests/gpu covers its checks."""

import subprocess
import warnings
from types import SimpleNamespace

import pytest
import torch

from harness.errors import UsageError
from harness.training import devices, self_test
from harness.training.devices import choose_device

TRACEBACK = """Traceback (most recent call last):
  File "device_checks.py", line 1, in <module>
torch.AcceleratorError: CUDA error: an illegal memory access was encountered
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
"""


def clear_process_caches():
    self_test.find_cuda_failure.cache_clear()
    devices.report_fallback.cache_clear()


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A mock sm_86 GPU, on a machine with a compiler and headers."""
    gpu = SimpleNamespace(name="Mock", major=8, minor=6, stderr="", num_self_tests=0)

    def run_process(command, **options):
        gpu.num_self_tests += 1
        return subprocess.CompletedProcess(command, int(bool(gpu.stderr)), "", gpu.stderr)

    (tmp_path / "Python.h").touch()
    (tmp_path / "cc").touch(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setenv("GNN_HARNESS_CACHE", str(tmp_path))
    monkeypatch.setattr(self_test.sysconfig, "get_path", lambda name: tmp_path)
    monkeypatch.setattr(self_test.subprocess, "run", run_process)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "compute_120"])
    pytest.importorskip("triton")
    clear_process_caches()
    yield gpu
    clear_process_caches()


def test_a_pass_is_cached_until_the_gpu_or_a_version_changes(gpu, monkeypatch, caplog):
    def count_self_tests():
        clear_process_caches()
        assert [choose_device(name).type for name in ("auto", "cuda")] == ["cuda", "cuda"]
        return gpu.num_self_tests

    assert (choose_device("cpu").type, gpu.num_self_tests) == ("cpu", 0)
    assert [count_self_tests(), count_self_tests()] == [1, 1]
    gpu.name = "Another"
    assert count_self_tests() == 2
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert count_self_tests() == 3
    monkeypatch.setattr(self_test, "version", lambda package: "9.9")
    assert count_self_tests() == 4
    assert not caplog.messages


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ("kernel", r"self-test \(torch.AcceleratorError: CUDA error: an illegal memory access"),
        ("cc", "no C compiler .install gcc"),
        ("Python.h", r"no Python.h .*python3\.\d+-dev"),
        ("old", "sm_75, sm_80, compute_120, and this GPU is sm_70 .install a build of torch"),
        ("new", "this GPU is sm_90"),
    ],
)
def test_a_failure_gives_one_line_under_auto_and_an_error_under_cuda(
    gpu, cause, expected, tmp_path, caplog
):
    gpu.stderr = TRACEBACK
    gpu.major, gpu.minor = {"old": (7, 0), "new": (9, 0)}.get(cause, (8, 6))
    (tmp_path / cause).unlink(missing_ok=True)
    assert [choose_device("auto").type, choose_device("auto").type] == ["cpu", "cpu"]
    with pytest.raises(UsageError, match=expected) as error:
        choose_device("cuda")
    (message,) = caplog.messages
    assert "\n" not in message + str(error.value) and message.partition(": ")[2] in str(error.value)
    assert gpu.num_self_tests == 1


def test_a_failure_is_not_cached(gpu):
    gpu.stderr = TRACEBACK
    assert choose_device("auto").type == "cpu"
    gpu.stderr = ""
    clear_process_caches()
    assert choose_device("auto").type == "cuda"


@pytest.mark.filterwarnings("error")
def test_an_old_driver_is_reported_but_a_missing_gpu_is_not(gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu" and not caplog.messages
    warning = "CUDA initialization: The NVIDIA driver on your system is too old. Please update it."
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: bool(warnings.warn(warning, stacklevel=1))
    )
    assert choose_device("auto").type == "cpu"
    assert caplog.messages == [f"Using the CPU: {warning.removesuffix('.')}"]
