"""What the data tests share."""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp


def real_data(relative):
    """A path under GNN_HARNESS_DATA. The test is skipped without it, so nothing is downloaded."""
    root = os.environ.get("GNN_HARNESS_DATA")
    if not root or not Path(root, relative).exists():
        pytest.skip(f"needs {relative} in GNN_HARNESS_DATA")
    return Path(root, relative)


def adjacency(dataset):
    entries = (np.ones(len(dataset.indices)), dataset.indices, dataset.indptr)
    return sp.csr_array(entries, shape=(dataset.num_nodes,) * 2)


def arcs(dataset):
    return set(zip(*(end.tolist() for end in adjacency(dataset).nonzero()), strict=True))


def both_ways(edge_index):
    pairs = {(a, b) for a, b in np.asarray(edge_index).T.tolist() if a != b}
    return pairs | {(b, a) for a, b in pairs}


def dense(x):
    return x.toarray() if sp.issparse(x) else x


def ids(split):
    return [part.tolist() for part in split.parts.values()]
