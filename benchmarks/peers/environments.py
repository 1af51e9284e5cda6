"""The peers' environments, and the clean process that each measurement gets."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

ROOT = Path(__file__).parents[2]
TUNED_ALLOCATOR = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
)
# Variables that would tune one side.
_TUNING = (
    "GLIBC_",
    "MALLOC_",
    "LD_PRELOAD",
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "THP_",
    "NUMBA_",
    "PYTHONDONTWRITEBYTECODE",
)
# These pass, since they restrict the instruction set.
_INSTRUCTION_SET_VARIABLES = "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "MKL_ENABLE_INSTRUCTIONS"
_ENVIRONMENT_OF = {"dgl": "dgl", "graphbolt": "dgl", "pyg": "pyg"}
_DGL = (
    "torch==2.2.1 dgl==2.1.0 torchdata==0.7.1 numpy<2 packaging pandas pydantic pyyaml setuptools"
)
_PYG_PIP = "torch<2.16 torch-geometric scipy"
_PYG_CONDA = "python=3.11 pyg-lib=0.4.0=cpu* pytorch=2.7.1=cpu_mkl* pytorch_sparse scipy"


def get_interpreter(side: str, home: Path) -> Path:
    """Return the interpreter for `side`. A peer's environment is installed on first use."""
    name = _ENVIRONMENT_OF.get(side.removesuffix("-tuned"))
    if name is None:
        return Path(sys.executable)
    directory = home / name
    python, marker = directory / "bin" / "python", directory / "installed"
    if marker.exists():
        return python
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if name == "pyg" and conda:
        channel = "--override-channels", "-c", "conda-forge"
        _run_installer(conda, "create", "-y", "-p", directory, *channel, *_PYG_CONDA.split())
        packages = ["torch-geometric"]
    else:
        # DGL 2.1 and its torch have no wheels for this project's Python.
        base_python = "3.11" if name == "dgl" else sys.executable
        _run_installer("uv", "venv", "--clear", "--no-project", "--python", base_python, directory)
        packages = (_DGL if name == "dgl" else _PYG_PIP).split()
    _run_installer("uv", "pip", "install", "--python", python, *packages)
    marker.touch()
    return python


def get_instruction_set() -> str:
    """That of torch's kernels, which follows ATEN_CPU_CAPABILITY."""
    name = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": "AVX-512", "DEFAULT": f"baseline {platform.machine()}"}.get(name, name)


def get_process_environment(side: str) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _INSTRUCTION_SET_VARIABLES or not name.startswith(_TUNING)
    }
    tuned = {"GLIBC_TUNABLES": TUNED_ALLOCATOR} if side.endswith("-tuned") else {}
    return inherited | tuned | {"PYTHONPATH": str(ROOT), "DGLBACKEND": "pytorch"}


def measure_in_subprocess(side: str, home: Path, **request: Any) -> dict[str, Any]:
    """One measurement, or its `error`."""
    with TemporaryDirectory() as working_directory:
        result_path = Path(working_directory, "result.json")
        arguments = json.dumps(request | {"side": side}, default=str), str(result_path)
        command = [str(get_interpreter(side, home)), "-m", "benchmarks.peers.sides", *arguments]
        process = subprocess.run(
            command,
            env=get_process_environment(side),
            cwd=working_directory,
            capture_output=True,
            text=True,
        )
        if result_path.exists():
            return json.loads(result_path.read_text())
    print(process.stderr, file=sys.stderr)
    last_line = process.stderr.strip().rpartition("\n")[2].replace(str(home), "…")
    return {"error": f"exit status {process.returncode}: {last_line}"}


def _run_installer(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)
