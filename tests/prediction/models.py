"""Small synthetic graphs, and models trained on them without a fork server."""

from dataclasses import replace

import numpy as np
import pandas as pd

from harness.data import import_graph
from harness.sweep.api import expand_request
from harness.sweep.grid import create_run_specs
from harness.sweep.job import execute
from harness.sweep.machine import choose_hardware


def tables(size=120):
    """Three classes, which show in the edges and faintly in each column."""
    rng = np.random.default_rng(0)
    kind = np.arange(size) % 3
    ids = np.array([f"{number:03}" for number in range(size)])
    nodes = {
        "id": ids,
        "weight": (kind + rng.normal(size=size)).round(2),
        "age": (50 * rng.normal(size=size) - 20 * kind).round(1),
        "colour": np.array(["blue", "grey", "red"])[(kind + (rng.random(size) < 0.4)) % 3],
        "label": np.array(["=cat", "dog", "NA"])[kind],
    }
    a, b = rng.integers(size, size=(2, 8 * size))
    kept = (kind[a] == kind[b]) | (rng.random(len(a)) < 0.1)
    return pd.DataFrame(nodes), pd.DataFrame({"source": ids[a[kept]], "target": ids[b[kept]]})


def imported(directory, nodes, edges, **options):
    files = {name: directory.with_suffix(f".{name}.csv") for name in ("nodes", "edges")}
    nodes.to_csv(files["nodes"], index=False)
    edges.to_csv(files["edges"], index=False)
    return import_graph(directory, **files, **options, missing_label="", synthetic=True).dataset


def train(path, dataset, spec="gcn", inductive=False, metric=None, **protocol):
    """Writes the model to `path`, and returns the run's result."""
    protocol = {"epochs": 5, "hidden": 8} | protocol
    points = expand_request(dataset, spec, seeds=1, inductive=inductive, metric=metric, **protocol)
    (job,) = create_run_specs(points, choose_hardware("cpu", None))
    job = replace(job, method_digest=job.code.digest)
    record, model = execute(job, lambda share: None)
    assert record.status == "ok", record.message
    path.write_bytes(model)
    return record.result
