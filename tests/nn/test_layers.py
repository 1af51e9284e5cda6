"""Layers, through Hop, against PyG's and against dense algebra."""

import pytest
import torch
from gnn_harness_methods.graphsage_layers import GraphSAGELayer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.nn import GCNConv, SAGEConv

from harness import Dense, GCNLayer, Hop, Operator, SageLayer
from harness.kernels import Aggregation, Csr
from tests.graphs import CPU, assert_same_function, dense, graphs, noise, widths
from tests.oracles import dense_layer

few = settings(max_examples=25)


def create_full_hop(operator):
    block = operator.rows()
    return Hop(block.rows, block.rows, Aggregation(block.weights))


def randomise(layer):
    for seed, weight in enumerate(layer.parameters()):
        weight.data = noise(*weight.shape, seed=seed + 1) / 2
    return layer


def assert_matches_pyg(layer, operator, graph, conv, weights):
    x = noise(graph.num_nodes, layer.in_width).requires_grad_()
    expected = torch.func.functional_call(conv, weights, (x, dense(graph).nonzero().T))
    assert_same_function(layer(x, create_full_hop(operator)), expected, [x, *layer.parameters()])


@few
@given(graphs(), widths, widths)
def test_gcn_matches_gcnconv(graph, a, b):
    layer = randomise(GCNLayer(a, b))
    weights = {"lin.weight": layer.linear.weight.T, "bias": layer.linear.bias}
    assert_matches_pyg(layer, Operator.symmetric(graph), graph, GCNConv(a, b), weights)


@pytest.mark.parametrize("aggregator", ["shared", "mean", "sum", "max"])
@few
@given(graphs(), widths, widths)
def test_sage_matches_sageconv(aggregator, graph, a, b):
    shared = aggregator == "shared"
    layer = randomise(SageLayer(a, b) if shared else GraphSAGELayer(a, b, aggregator, b))
    linear = layer.linear if shared else layer.neighbours
    weights = {"lin_l.weight": linear.weight.T, "lin_l.bias": linear.bias}
    weights["lin_r.weight"] = layer.own.weight.T
    operator = Operator.sum(graph) if aggregator == "sum" else Operator.mean(graph)
    conv = SAGEConv(a, b, "mean" if shared else aggregator)
    assert_matches_pyg(layer, operator, graph, conv, weights)


@pytest.mark.parametrize("kind", [Dense, GCNLayer, SageLayer, "mean", "gcn", "pool", "lstm"])
@few
@given(graphs(), widths, widths, st.booleans(), st.booleans(), st.booleans())
def test_layers_match_dense_code_on_sparse_or_dense_rows(kind, graph, a, b, sparse, concat, unit):
    layer = GraphSAGELayer(a, b, kind, 5, concat, unit) if isinstance(kind, str) else kind(a, b)
    p, x = Operator.mean(graph), noise(graph.num_nodes, a).requires_grad_()
    h = Csr.from_scipy(x.detach().numpy(), CPU) if sparse else x
    inputs = [*randomise(layer).parameters(), *([] if sparse else [x])]
    assert_same_function(layer(h, create_full_hop(p)), dense_layer(layer, dense(p), x), inputs)
