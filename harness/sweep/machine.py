"""The hardware that a run gets."""

import os
import platform
import re
from pathlib import Path

import psutil
import torch

from harness.errors import UsageError
from harness.records import Hardware
from harness.sweep.cpu import count_usable_cpus
from harness.training.devices import choose_device


def choose_hardware(device: str, threads: int | None) -> Hardware:
    device_type = choose_device(device).type
    cpu_count = os.cpu_count() or 1
    if threads is not None and not 1 <= threads <= cpu_count:
        raise UsageError(f"threads={threads} is impossible; this machine has 1 to {cpu_count}")
    threads = threads or min(torch.get_num_threads(), count_usable_cpus())
    return describe_hardware(device_type, threads)


def describe_hardware(device: str, threads: int, gpu_index: int = 0) -> Hardware:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    processor = models[0].strip() if models else platform.processor() or platform.machine()
    if device == "cuda":  # The host's processor matters too: it launches every kernel.
        processor = f"{torch.cuda.get_device_properties(gpu_index).name} with {processor}"
    return Hardware(
        device=device,
        processor=processor,
        threads=threads,
        memory_gib=round(psutil.virtual_memory().total / 2**30),
        system=f"{platform.system()} {platform.machine()}",
    )


def select_gpu(index: int) -> None:
    """Make one GPU the only visible one. Call it before this process uses CUDA."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = listed.split(",")[index] if listed else str(index)


def list_visible_gpus() -> list[str]:
    """Each as a value for CUDA_VISIBLE_DEVICES."""
    gpu_count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:gpu_count] if listed else list(map(str, range(gpu_count)))
