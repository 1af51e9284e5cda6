"""Compile kernels without a GPU and print a summary of each binary. Needs TRITON_INTERPRET=0."""

import json
import re
import subprocess
import sys
from importlib import import_module
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from harness.kernels.cuda.launching import COMPILE_OPTIONS


def set_mock_driver(capability):
    """Triton keeps binaries by device index, so each capability is a device of its own."""
    mock_driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(mock_driver)


def read_resource_usage(cubin):
    """A thread's registers, and its stack, to which further registers would spill."""
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    registers, stack_bytes = map(int, re.findall(rb"REG:(\d+) STACK:(\d+)", usage)[0])
    return {"registers": registers, "stack_bytes": stack_bytes}


def compile_kernel(module_name, name, dtypes):
    """Yield the distinct binaries over the sizes and alignments that Triton could specialise on."""
    kernel, binaries = getattr(import_module(module_name), name), {}
    for integer in (0, 1, 3, 4, 16, 2**40):
        for offset in (0, 1):
            arguments = [
                torch.empty(2, dtype=getattr(torch, dtype))[offset:] if dtype else integer
                for dtype in dtypes
            ]
            function, arguments = kernel.select_variant(tuple(arguments))
            binary = function.warmup(*arguments, grid=(1,), **COMPILE_OPTIONS)
            binaries[binary.hash] = binary, function is not kernel.variants[1]
    for binary, is_vectorised in binaries.values():
        yield {
            "name": name,
            "is_vectorised": is_vectorised,
            "target": re.findall(r"\.target (sm_\d+)", binary.asm["ptx"])[0],
            **read_resource_usage(binary.asm["cubin"]),
            "num_128_bit_loads": len(re.findall(r"ld\.global\S*\.v4\.[bf]32", binary.asm["ptx"])),
        }


if __name__ == "__main__":
    summaries = []
    for capability in (80, 90):
        set_mock_driver(capability)
        for kernel_description in json.loads(sys.argv[1]):
            summaries += compile_kernel(*kernel_description)
    print(json.dumps(summaries))
