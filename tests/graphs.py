"""Small graphs and matrices, and their dense forms."""

import numpy as np
import scipy.sparse
import torch
from hypothesis import strategies as st
from scipy.stats import chisquare

from harness import Graph
from harness.kernels import Csr, compute_indptr

CPU = torch.device("cpu")
# A hub, a triangle, a tail and an isolated node.
KITE = [(0, 1), (0, 2), (0, 3), (0, 4), (1, 2), (4, 5), (5, 6)], 8
widths = st.sampled_from([1, 3, 8, 17])


def graph_of(edges, num_nodes):
    adjacency = np.zeros((num_nodes, num_nodes), bool)
    for u, v in edges:
        adjacency[u, v] = adjacency[v, u] = u != v
    csr = Csr.from_scipy(scipy.sparse.csr_array(adjacency), CPU)
    return Graph(csr.indptr, csr.indices)


def ring(num_nodes):
    return [(u, (u + 1) % num_nodes) for u in range(num_nodes)], num_nodes


@st.composite
def graphs(draw):
    n = draw(st.integers(1, 14))
    node = st.integers(0, n - 1)
    hub = [(0, v) for v in range(draw(st.integers(0, n)))]
    return graph_of(hub + draw(st.lists(st.tuples(node, node), max_size=20)), n)


@st.composite
def matrices(draw):
    """Unsorted rows with repeats, some empty and some long."""
    columns = draw(st.integers(1, 9))
    lengths = torch.tensor(draw(st.lists(st.sampled_from([0, 1, 3, 4, 9, 30]), max_size=8))).long()
    rng, size = np.random.default_rng(draw(st.integers(0, 99))), int(lengths.sum())
    indices = torch.tensor(rng.integers(columns, size=size)).int()
    return Csr(
        compute_indptr(lengths), indices, torch.tensor(rng.normal(size=size)).float(), columns
    )


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def dense(matrix):
    """Of a Graph, an Operator, a Block or a Csr, by way of SciPy."""
    return torch.tensor(getattr(matrix, "weights", matrix).to_scipy().toarray())


def symmetric(adjacency):
    looped = adjacency + torch.eye(len(adjacency))
    scale = looped.sum(1) ** -0.5
    return scale[:, None] * looped * scale


def row_mean(adjacency):
    return adjacency / adjacency.sum(1, keepdim=True).clamp(min=1)


def assert_close(actual, expected):
    expected = torch.as_tensor(expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False)


def assert_same_function(actual, expected, inputs):
    """Equal values, and equal gradients with respect to `inputs`."""
    assert_close(actual, expected)
    upstream, inputs = noise(*actual.shape, seed=7), list(inputs)
    gradients = (
        torch.autograd.grad(out, inputs, upstream, retain_graph=True, materialize_grads=True)
        for out in (actual, expected)
    )
    for ours, theirs in zip(*gradients, strict=True):
        assert_close(ours, theirs)


def fits(counts, chances):
    """Whether a chi-squared test accepts that `counts` were drawn in proportion to `chances`."""
    counts, chances = np.asarray(counts, float), np.asarray(chances, float)
    possible = chances > 0
    if counts[~possible].any():
        return False
    expected = chances[possible] * counts.sum() / chances.sum()
    return chisquare(counts[possible], expected).pvalue > 1e-4
