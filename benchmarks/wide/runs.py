"""One short run of each method and of its dearer settings."""

from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import harness

PROTOCOL: dict[str, Any] = {"hidden": 96, "epochs": 1}
VARIANTS: list[tuple[str, dict[str, Any]]] = [
    ("graphsage:aggregator=pool", {}),
    ("graphsage:aggregator=lstm", {}),
    ("graphsage:fanouts=5/5/5/5", {"layers": 4}),
    ("graphsage", {"hidden": 640}),
    ("graphsage", {"norm": "batch"}),
    ("gcn", {"layers": 5}),
    ("vrgcn:estimator=cvd", {}),
    ("clustergcn:partitioner=louvain", {}),
]


def rows(graph: Path, out: Path) -> Iterator[dict[str, str]]:
    harness.run("demo", "mlp", seeds=1, epochs=1, out=out, progress=False)  # starts the fork server
    plain = [(name, dict[str, Any]()) for name in harness.list_methods().method]
    for method, changes in plain + VARIANTS:
        start = perf_counter()
        options = PROTOCOL | changes | {"seeds": 1, "device": "cpu", "progress": False}
        (run,) = harness.run(graph, method, out=out, **options).to_dict("records")
        wall = perf_counter() - start
        if run["status"] != "ok":
            raise RuntimeError(f"{method} {run['status']}: {run['message']}")
        name = " ".join([method, *(f"--{key} {value}" for key, value in changes.items())])
        yield {
            "Method": f"`{name}`",
            "Prepare, s": f"{run['prepare_s']:.1f}",
            "Step, ms": f"{1000 * run['train_s'] / run['steps']:.1f}",
            "Test, s": f"{run['test_s']:.1f}",
            "Off the clock, s": f"{wall - run['total_s']:.1f}",
            "Peak, MiB": f"{run['peak_host_mib']:.0f}",
        }
