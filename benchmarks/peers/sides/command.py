"""A whole process by the wall clock: `gnn-harness run`, or the peer's script."""

import json
import subprocess
import sys
from dataclasses import asdict
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.peers.sides.request import Request


def measure(request: Request) -> dict[str, Any]:
    if request.side != "product":
        seconds, output = _time_module("benchmarks.peers.sides.script", json.dumps(asdict(request)))
        return {"seconds": [seconds], "score": float(output.split()[-1])}
    with TemporaryDirectory() as output_directory:
        options = request.row.protocol | {
            "dataset": request.directory,
            "method": request.row.method_spec,
            "seeds": 1,
            "device": "cpu",
            "threads": request.threads,
            "out": output_directory,
        }
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        seconds, _ = _time_module("harness", "run", *arguments)
        from harness.records import Store  # The peers' environments lack it.

        (record,) = Store(output_directory).load()
    assert record.result, record.message
    return {"seconds": [seconds], "score": record.result.test_score}


def _time_module(*arguments: str) -> tuple[float, str]:
    """Return the seconds that `python -m` takes, and its standard output."""
    start = perf_counter()
    output = subprocess.check_output([sys.executable, "-m", *arguments], text=True)
    return perf_counter() - start, output
