"""The decorators that compile kernels, and the one way to divide work among threads."""

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from harness.kernels.cpu.arrays import INT64, Array

# Work is counted in float32 elements read in sequence. One read at a random address costs as much
# as this many.
RANDOM_READ_WORK = 32
# Less work takes tens of microseconds. A second thread would save little, and waiting for it takes
# milliseconds when another process has its core.
MIN_PARALLEL_WORK = 2**18

# On a first import, a second process compiles these modules, which take about half of the time.
_DELEGATED_MODULES = "products", "selection"
_HELPER_VARIABLE = "GNN_HARNESS_COMPILE_HELPER"

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# Each dispatcher that awaits `compile_pending`, and its signature.
_pending: list[tuple[Any, str]] = []


def compile_kernel(argument_types: str, parallel: bool = False) -> Decorator:
    """Declares a kernel with one signature, for `compile_pending` to compile."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # Numba names a cache file after the function, and checks only that function's source file.
        # With the digest in the name, an edit to a helper in another file also recompiles it.
        function.__qualname__ += f"_{_hash_sources(Path(function.__code__.co_filename))}"
        kernel = numba.njit(
            parallel=parallel,
            cache=True,
            nogil=True,
            fastmath={"contract"},  # the other flags would drop NaN, and so hide divergence
            error_model="numpy",
        )(function)
        _pending.append((kernel, f"({argument_types},)"))
        return kernel

    return decorate


def compile_pending() -> None:
    """Compiles the kernels declared so far, or loads them from Numba's disk cache."""
    delegated = [x for x in _pending if x[0].__module__.endswith(_DELEGATED_MODULES)]
    own = [] if _HELPER_VARIABLE in os.environ else [x for x in _pending if x not in delegated]
    _pending.clear()
    helper = None
    try:
        for kernel, signature in own:
            kernel.compile(signature)
            if kernel.stats.cache_misses and delegated and not helper:
                helper = _start_helper()
        if helper:
            helper.wait()  # If it fails, this process compiles what the cache still lacks.
    finally:
        if helper:
            helper.kill()
    for kernel, signature in [*own, *delegated]:
        kernel.compile(signature)
        kernel.disable_compile()


def _start_helper() -> subprocess.Popen[bytes] | None:
    if os.cpu_count() == 1 or not sys.executable:
        return None
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import os, {__package__}; os._exit(0)"],
        env=os.environ | {_HELPER_VARIABLE: "1", "PYTHONPATH": import_path},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


@cache
def _hash_sources(path: Path) -> str:
    """A digest of a source file, and recursively of the files beside it that it imports from."""
    source = path.read_bytes()
    names = re.findall(r"^from (?:harness\.kernels\.cpu\.)?(\w+) import", source.decode(), re.M)
    imported = filter(Path.exists, (path.with_stem(name) for name in names))
    return hashlib.sha256(source + "".join(map(_hash_sources, imported)).encode()).hexdigest()[:12]


def compile_parallel_kernel(argument_types: str) -> Decorator:
    """As `compile_kernel`, for a function with a `prange` loop.

    The caller passes an estimate of the work before the function's own arguments. Below
    `MIN_PARALLEL_WORK`, the loop runs on the calling thread alone.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel = compile_kernel(argument_types, parallel=True)(function)

        def run_kernel(work: int, *arguments: Any) -> None:
            if work >= MIN_PARALLEL_WORK or (thread_count := numba.get_num_threads()) == 1:
                return kernel(*arguments)
            numba.set_num_threads(1)
            try:
                kernel(*arguments)
            finally:
                numba.set_num_threads(thread_count)

        return run_kernel

    return decorate


def split_rows(indptr: Array) -> Array:
    """The boundaries of one range of rows for each thread, with equal counts of entries plus rows.

    Equal counts of rows alone would leave most of the work to the thread that has the hubs.
    """
    bounds = np.empty(torch.get_num_threads() + 1, np.int64)
    _split_rows(indptr, bounds)
    return bounds


@compile_kernel(f"{INT64}, {INT64}")
def _split_rows(indptr: Array, bounds: Array) -> None:
    row_count, part_count = len(indptr) - 1, len(bounds) - 1
    total = indptr[row_count] - indptr[0] + row_count
    for part in range(part_count + 1):
        low, high, target = 0, row_count, indptr[0] + total * part // part_count
        while low < high:
            middle = (low + high) // 2
            if indptr[middle] + middle < target:
                low = middle + 1
            else:
                high = middle
        bounds[part] = low
