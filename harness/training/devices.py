"""Device selection and setup, and the fallback from one placement to the next."""

import gc
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from harness.data.cleaning import Features
from harness.data.disk import use_disk
from harness.data.limits import get_available_memory, guard_allocations
from harness.errors import UsageError, create_unknown_name_error
from harness.kernels import backend
from harness.training.memory import is_out_of_memory
from harness.training.protocol import PlacementName, Precision, Protocol
from harness.training.self_test import find_cuda_failure
from harness.training.sizes import parse_size

DEVICES = ("auto", "cpu", "cuda")
CPU = torch.device("cpu")
# torch's messages when a plugin uses a device tensor as a host tensor.
_HOST_TENSOR_ERROR = re.compile(r"device type tensor to numpy|on the same device")
# On disk, gathered rows that would take more than this fraction of the memory go to a file too.
_MAX_ARRAY_FRACTION = 1 / 4


def choose_device(name: str) -> torch.device:
    if name not in DEVICES:
        raise create_unknown_name_error("device", name, DEVICES)
    if name == "cpu":
        return CPU
    has_gpu, problem = _find_cuda_problem()
    if problem is None:
        return get_device("cuda")
    if name == "cuda":
        raise UsageError(f"CUDA was asked for, but {problem}; use --device cpu")
    if has_gpu:
        report_fallback(problem)
    return CPU


@cache
def report_fallback(problem: str) -> None:
    """Log once per process, although a command may choose its device several times."""
    logging.getLogger("harness").warning("Using the CPU: %s", problem)


def get_device(kind: str) -> torch.device:
    """Return the first visible device of type `kind`."""
    return CPU if kind == "cpu" else torch.device(kind, 0)


def check_supported(protocol: Protocol, device: str) -> None:
    if device == "cpu" and protocol.precision == "tf32":
        raise UsageError("precision=tf32 needs a CUDA device, and this run is on the CPU")
    if device == "cpu" and protocol.memory_limit and sys.platform != "linux":
        raise UsageError("a limit on host memory needs Linux")
    if protocol.world_size > 1:
        _check_ranks_supported(protocol, device)


def _check_ranks_supported(protocol: Protocol, device: str) -> None:
    if sys.platform != "linux":
        raise UsageError("a world_size above 1 needs Linux")
    if protocol.placement != "auto":
        raise UsageError("ranks keep their rows on the host if they fit, so give no placement")
    # torchrun sets this to the number of ranks on this machine.
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", protocol.world_size))
    if device == "cuda" and 0 < (gpu_count := torch.cuda.device_count()) < rank_count:
        raise UsageError(
            f"{rank_count} ranks need as many GPUs, and there are {gpu_count}; use --device cpu"
        )


def configure_device(device: torch.device, precision: Precision) -> None:
    """Load the kernels and configure torch for timed runs."""
    backend(device)
    if device.type == "cpu":
        return
    # Handing each backward pass to another thread costs as much as several kernels.
    torch.autograd.set_multithreading_enabled(False)
    runtime = torch.get_device_module(device)
    runtime.synchronize()
    runtime.set_stream(_get_priority_stream(device))
    # cuDNN, which computes LSTMs, has it on by default.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"


def run_with_placement_fallback[T](
    device: torch.device,
    requested: PlacementName,
    attempt: Callable[[PlacementName], T],
    features: Features | None = None,
    memory_limit: str | None = None,
) -> T:
    """`auto` tries the device, the host and the disk, and moves on when memory runs out.

    Only the stored `features` are sized beforehand, since a plugin may allocate any amount.
    `attempt` must create its task itself, because the placement decides how features are held.
    """
    host_limit = parse_size(memory_limit) if memory_limit and device.type == "cpu" else math.inf
    # Scaled features may take half of the machine's memory. The rest is for the graph and the run.
    host_bytes = int(min(host_limit, get_available_memory() // 2))
    placements: list[PlacementName] = ["device", "host", "disk"]
    if requested != "auto":
        placements = ["host" if (requested, device.type) == ("device", "cpu") else requested]
    elif isinstance(features, np.ndarray) and 4 * features.size > host_bytes:
        placements = ["disk"]
    elif device.type == "cpu":
        placements.remove("device")
    for placement in placements[:-1]:
        try:
            with guard_allocations():
                return attempt(placement)
        except Exception as error:
            needs_host = placement == "device" and _HOST_TENSOR_ERROR.search(str(error))
            # The disk cannot help a model that does not fit the device.
            is_device_error = device.type != "cpu" and isinstance(error, torch.OutOfMemoryError)
            needs_device = placement == "host" and is_device_error
            if needs_device or not (is_out_of_memory(error) or needs_host):
                raise
        gc.collect()
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()
    if placements[-1] != "disk":
        return attempt(placements[-1])
    with use_disk(int(host_bytes * _MAX_ARRAY_FRACTION)):
        return attempt("disk")


@cache
def _get_priority_stream(device: torch.device) -> Any:
    """The host waits for a sampler's kernels, so they get priority over a CUDA graph's."""
    return torch.get_device_module(device).Stream(priority=-1)


def _find_cuda_problem() -> tuple[bool, str | None]:
    """Return whether torch detects a GPU, and why CUDA is unusable if it is."""
    if torch.version.cuda is None:
        return False, f"torch {torch.__version__} is a build without CUDA"
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_available = torch.cuda.is_available()
    if not is_available and caught:  # This is how torch reports a driver that is too old.
        return True, str(caught[0].message).partition(" (Triggered")[0].rstrip(".")
    if not is_available:
        return False, "torch finds no GPU"
    return True, find_cuda_failure() if find_spec("triton") else "Triton is not installed"
