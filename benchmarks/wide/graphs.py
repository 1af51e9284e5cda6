"""Synthetic graphs as a user's files, with odd widths and a few very large hubs."""

from pathlib import Path

import numpy as np
import pandas as pd

from harness.data.synthetic import Synthetic

NODES = {"small": 4_000, "large": 300_000}
FEATURES, CLASSES, MEAN_DEGREE = 77, 23, 30
HUBS, HUB_SHARE = 4, 0.05


def write_files(nodes: int, folder: Path) -> Path:
    """edges.csv, nodes.csv and x.npy. A tenth of the nodes train, and a tenth validate."""
    sizes = nodes, nodes * MEAN_DEGREE // 2, FEATURES, CLASSES, nodes // 10, nodes // 10
    dataset = Synthetic("", *sizes, community=60, signal=2.0, seed=1).generate("a synthetic graph")
    assert dataset.public is not None
    spokes = np.random.default_rng(0).integers(nodes, size=int(HUBS * HUB_SHARE * nodes))
    sources = np.concatenate([np.arange(nodes).repeat(np.diff(dataset.indptr)), spokes % HUBS])
    edges = pd.DataFrame({"source": sources, "target": np.concatenate([dataset.indices, spokes])})
    split = np.full(nodes, "test", object)
    split[dataset.public.train], split[dataset.public.valid] = "train", "valid"
    folder.mkdir(parents=True)
    edges[edges.source < edges.target].to_csv(folder / "edges.csv", index=False)
    table = pd.DataFrame({"split": split, "label": dataset.labels})
    table.to_csv(folder / "nodes.csv", index_label="id")
    np.save(folder / "x.npy", dataset.features)
    return folder
