"""Takes one measurement: python -m benchmarks.peers.sides REQUEST_JSON ANSWER_FILE."""

import json
import platform
import sys
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.peers.sides.request import Request

_LIBRARIES = ("gnn-harness", "dgl", "torch-geometric", "pyg-lib", "torch-sparse", "torch", "numba")


def versions() -> dict[str, str]:
    found = {(d.name or "").replace("_", "-"): d.version for d in distributions()}
    listed = {name: found[name] for name in _LIBRARIES if name in found}
    return listed | {"python": platform.python_version()}


request = Request(**json.loads(sys.argv[1]))
module = {"product": "product", "floor": "floor"}.get(request.side.partition("-")[0], "peer")
module = "command" if request.name.startswith("run-") else module
measurement = import_module(f"benchmarks.peers.sides.{module}").measure(request)
Path(sys.argv[2]).write_text(json.dumps(measurement | {"versions": versions()}))
