"""Each command's wall time, typed and as its Python call. Later ones read earlier output."""

import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import chdir
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import harness

_FILES: dict[str, Any] = {"edges": "../edges.csv", "nodes": "../nodes.csv", "features": "../x.npy"}
_IMPORT = " ".join(f"--{role} {file}" for role, file in _FILES.items())
_RUN = "--dataset ./graph --method graphsage --epochs 2 --seeds 1 --device cpu"
_OPTIONS: dict[str, Any] = {"epochs": 2, "seeds": 1, "device": "cpu", "progress": False}

# By the command's arguments.
CALLS: dict[str, Callable[[], object]] = {
    f"import graph --synthetic {_IMPORT}": lambda: harness.import_graph(
        "graph", synthetic=True, **_FILES
    ),
    "info ./graph": lambda: harness.info("./graph"),
    f"run {_RUN} --save-model --out runs": lambda: harness.run(
        "./graph", "graphsage", save_model=True, out="runs", **_OPTIONS
    ),
    "predict runs --dataset ./graph --device cpu": lambda: harness.predict(
        "runs", "./graph", device="cpu"
    ),
    f"tune {_RUN} --trials 3": lambda: harness.tune("./graph", "graphsage", trials=3, **_OPTIONS),
    "audit labor --dataset ./graph": lambda: harness.run_audit("labor", "./graph", progress=False),
    "table runs": lambda: harness.table("runs"),
    "export runs": lambda: harness.export("runs"),
    "report runs": lambda: harness.write_report("runs"),
    "list": lambda: harness.list_methods(),
    "new-method mine": lambda: harness.new_method("mine"),
}


def typed(files: Path) -> dict[str, float]:
    """From starting the process to its end."""
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    program = [sys.executable, "-m", "harness"]
    calls = {line: partial(run, program + shlex.split(line)) for line in CALLS}
    return _timed(calls, files / "typed")


def called(files: Path) -> dict[str, float]:
    return _timed(CALLS, files / "python")


def _timed(calls: Mapping[str, Callable[[], object]], folder: Path) -> dict[str, float]:
    folder.mkdir()
    seconds = {}
    with chdir(folder):
        for line, call in calls.items():
            start = perf_counter()
            call()
            seconds[line.split()[0]] = perf_counter() - start
    return seconds
