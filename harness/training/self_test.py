"""Decide whether CUDA is usable, by a self-test whose success is cached on disk."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from harness import kernels
from harness.data.disk import get_cache_directory

# The first test also compiles the kernels of both back ends.
TIMEOUT_S = 600


@cache
def find_cuda_failure() -> str | None:
    """Return None if the first GPU passes, or else a one-line cause.

    A failure is not stored, so a repair takes effect at the next command.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # about architectures, diagnosed below
            gpu = torch.cuda.get_device_properties(0)
    except RuntimeError as error:
        return f"the GPU cannot be initialised ({_summarise_error(str(error))})"
    remedy = _check_architecture(gpu.major, gpu.minor) or _check_build_tools()
    marker = get_cache_directory() / "self-tests" / _compute_cache_key(gpu.name, remedy)
    if marker.exists():
        return None
    if failure := _run_checks():
        return remedy or f"the GPU failed its self-test ({failure})"
    with suppress(OSError):  # With a read-only cache, the next command repeats the test.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return None


def _compute_cache_key(gpu_name: str, remedy: str | None) -> str:
    """`remedy` is in the key so that losing the compiler, say, repeats the test."""
    environment = gpu_name, remedy, sys.version, torch.__version__, version("triton")
    digest = hashlib.sha256(repr((*environment, version("gnn-harness"))).encode())
    for path in sorted(Path(kernels.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _run_checks() -> str | None:
    """Use a child process: a faulty kernel can abort its process or corrupt its CUDA context."""
    command = [sys.executable, "-P", "-m", "harness.training.device_checks"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        process = subprocess.run(
            command, env=environment, capture_output=True, errors="replace", timeout=TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"no result within {TIMEOUT_S} s"
    if process.returncode == 0:
        return None
    return _summarise_error(process.stderr) or f"exit status {process.returncode}"


def _summarise_error(text: str) -> str:
    """Return the last exception line of a traceback, or else the first line of `text`."""
    exception_lines = re.findall(r"^[\w.]*(?:Error|Exception): .*", text, re.MULTILINE)
    return exception_lines[-1] if exception_lines else text.strip().partition("\n")[0]


def _check_architecture(major: int, minor: int) -> str | None:
    """sm_XY code runs on later GPUs of its major version, and compute_XY code on all later ones."""
    architectures = torch.cuda.get_arch_list()
    for kind, digits in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures)):
        target = divmod(int(digits), 10)
        if target <= (major, minor) and (kind == "compute" or target[0] == major):
            return None
    return (
        f"torch {torch.__version__} is built for {', '.join(architectures)}, and this GPU is "
        f"sm_{major}{minor} (install a build of torch for it: https://pytorch.org/get-started)"
    )


def _check_build_tools() -> str | None:
    """Triton compiles a C extension at its first launch."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "Triton finds no C compiler (install gcc or clang, or set CC to one)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton finds no Python.h (install Python's headers, such as the package {package})"
    return None
