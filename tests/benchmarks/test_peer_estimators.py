"""The peers' code computes what the product's methods do. It runs here on torch.sparse."""

from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.peers.graphs import export_graph
from benchmarks.peers.sides import on_pyg
from benchmarks.peers.sides.exact import compute_exact_logits
from benchmarks.peers.sides.library import Pattern
from benchmarks.peers.sides.model import Aggregation, GATLayer
from benchmarks.peers.sides.request import Request
from benchmarks.peers.sides.runs import SparseGCN
from benchmarks.peers.sides.steps import VRGCN, FastGCN, FullBatch, Workload, draw_entries
from harness import Hop, kernels, load_dataset
from harness.training.task import create_graph
from methods.layers import gat
from tests.graphs import assert_close, assert_same_function, dense, fits, row_mean, symmetric
from tests.kernels.attention_reference import attend_densely, make_matrix

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("peers")


@pytest.fixture(scope="module")
def adjacency():
    return dense(create_graph(load_dataset("demo")))


class Loopless(Workload):
    loops = False


def started(kind, name, home, graph="reddit"):
    """The workload, whose losses are its logits and targets; its model; and the dense features."""
    torch.manual_seed(0)
    work = kind(
        on_pyg, Request("pyg", name, str(export_graph(graph, home, True)), 1, 1, True, True)
    )
    model, x = work.new_model().eval(), work.x.to_dense()
    work.prepare(model)
    work.loss = lambda logits, nodes: (logits, nodes)
    return work, model, x


def gcn(model, adjacency, x):
    operator = symmetric(adjacency)
    for index, layer in enumerate(model.layers):
        x = operator @ (x.relu() if index else x) @ layer.weight + layer.bias
    return x


@pytest.mark.parametrize(
    ("kind", "name", "graph"), [(FullBatch, "full-batch", "arxiv"), (SparseGCN, "gcn-cora", "cora")]
)
def test_a_full_batch_is_gcn(home, adjacency, kind, name, graph):
    work, model, x = started(kind, name, home, graph)
    logits, nodes = next(work.losses(model))
    assert_same_function(logits, gcn(model, adjacency, x)[nodes], model.parameters())


def test_vrgcn_is_exact_on_fresh_history(home, adjacency):
    work, model, x = started(VRGCN, "vrgcn", home)
    logits, nodes = next(work.losses(model))
    assert_close(logits, gcn(model, adjacency, x)[nodes])


def test_fastgcn_is_unbiased(home, adjacency):
    work, model, x = started(FastGCN, "fastgcn", home)
    work.train = work.train[:100]
    with torch.no_grad():
        draws = [next(work.losses(model)) for _ in range(400)]
        mean = torch.stack([logits[nodes.argsort()] for logits, nodes in draws]).mean(0)
        exact = gcn(model, adjacency, x)[work.train.sort().values]
    assert (mean * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("targets", [3, 2000])
def test_exact_inference_is_the_dense_model(home, adjacency, targets):
    nodes = torch.arange(targets)
    work, model, x = started(FastGCN, "fastgcn", home)
    found = compute_exact_logits(on_pyg, model, work.graph, work.x, nodes, True)
    assert_close(found, gcn(model, adjacency, x)[nodes].detach())

    work, model, h = started(Loopless, "inference", home)
    for index, layer in enumerate(model.layers):
        h = h.relu() if index else h
        h = row_mean(adjacency) @ h @ layer.weight + h @ layer.own + layer.bias
    assert_close(
        compute_exact_logits(on_pyg, model, work.graph, work.x, nodes, False), h[nodes].detach()
    )


def test_drawn_entries_are_uniform_subsets():
    lengths = np.tile([5, 1], 5000)
    indices = np.concatenate([np.arange(length) for length in lengths])
    pattern = Pattern(np.concatenate([[0], lengths.cumsum()]), indices, 5)
    drawn = draw_entries(pattern, 2, np.random.default_rng(0))
    assert drawn.lengths.tolist() == [2, 1] * 5000
    low, high = np.sort(drawn.indices.reshape(-1, 3)[:, :2]).T
    assert fits(np.bincount(5 * low + high, minlength=25), np.triu(np.ones((5, 5)), 1).ravel())


def test_the_peers_attention_layer_is_the_products():
    matrix = make_matrix([3, 0, 5], 7)
    peer, own = GATLayer(6, 8, 4), gat.GATLayer(6, 8, 4)
    own.linear.weight, own.src_attention, own.dst_attention = peer.weight, peer.src, peer.dst
    attend = partial(attend_densely, matrix.add_identity())
    h, hop = torch.randn(7, 6), Hop(torch.arange(3), torch.arange(7), kernels.Aggregation(matrix))
    assert_close(peer(h, Aggregation(None, 3, 7, 8, attend)).float(), own(h, hop))
