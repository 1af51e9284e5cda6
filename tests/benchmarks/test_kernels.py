"""Each kernel on the inputs of a large step. tests/kernels checks their results in full."""

import pytest
import torch

from harness import Distribution, Linear, Operator, Rng, partition, random_walks
from harness.kernels import Aggregation, backend
from harness.kernels.attention import attend
from harness.kernels.autograd import aggregate_maximum, apply_relu_dropout
from harness.training.task import create_graph
from tests.graphs import CPU, noise

WIDTHS = [47, 256]


@pytest.fixture(scope="module")
def graph(dataset):
    return create_graph(dataset)


@pytest.fixture(scope="module")
def operator(graph):
    return Operator.symmetric(graph)


@pytest.fixture(scope="module")
def rows(graph):
    return Rng(0).permutation(graph.num_nodes)[: graph.num_nodes // 8]


@pytest.fixture(scope="module")
def block(operator, rows):
    return operator.sample(rows, 10, Rng(0))


def test_take(benchmark, operator, rows):
    assert benchmark(operator.rows, rows).lengths.equal(operator.lengths[rows])


@pytest.mark.parametrize("replace", [False, True])
def test_sample(benchmark, operator, rows, replace):
    assert benchmark(operator.sample, rows, 10, Rng(0), replace).lengths.max() == 10


def test_restrict(benchmark, operator, rows):
    assert torch.isin(benchmark(operator.restrict, rows, rows).columns, rows).all()


def test_subgraph(benchmark, graph, rows):
    assert benchmark(graph.subgraph, rows).num_nodes == len(rows)


def test_walk(benchmark, graph, rows):
    assert len(benchmark(random_walks, graph, rows, 8, Rng(0))) == len(rows)


def test_choice(benchmark, operator):
    assert len(benchmark(Rng(0).choice, Distribution(operator.column_norms()), 4096)) == 4096


def test_relabel(benchmark, block):
    sources, weights = benchmark(backend(CPU).relabel_columns, block.weights, block.rows)
    assert sources[weights.indices].equal(block.columns.long())


def test_transpose(benchmark, block):
    assert benchmark(backend(CPU).transpose, block.weights).shape == block.weights.shape[::-1]


@pytest.mark.parametrize("width", WIDTHS)
def test_aggregate(benchmark, block, width):
    x = noise(block.num_nodes, width)
    assert benchmark(Aggregation(block.weights), x).shape == (len(block.rows), width)


def test_maximum(benchmark, block):
    x = noise(block.num_nodes, 128)
    assert benchmark(aggregate_maximum, block.weights, x).max() <= x.max()


def test_attention_and_its_gradients(benchmark, block):
    matrix = backend(CPU).relabel_columns(block.weights, block.rows)[1]
    num_dst, num_src = matrix.shape
    shapes = (num_src, 4, 64), (num_src, 4), (num_dst, 4)
    inputs, upstream = [noise(*shape).requires_grad_() for shape in shapes], noise(num_dst, 4, 64)
    gradients = benchmark(lambda: torch.autograd.grad(attend(matrix, *inputs), inputs, upstream))
    assert tuple(gradient.shape for gradient in gradients) == shapes


def test_dropout(benchmark, rows):
    kept = benchmark(apply_relu_dropout, noise(len(rows), 256), rows, 0.5, 0, False, False) > 0
    assert kept.float().mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("width", WIDTHS)
def test_dense_product_and_its_gradients(benchmark, rows, width):
    linear, x = Linear(256, width), noise(len(rows), 256).requires_grad_()
    inputs, upstream = (x, linear.weight), noise(len(rows), width)
    gradients = benchmark(lambda: torch.autograd.grad(linear(x), inputs, upstream))
    assert [gradient.shape for gradient in gradients] == [x.shape, linear.weight.shape]


@pytest.mark.parametrize("by", ["metis", "louvain"])
def test_partition(benchmark, graph, by):
    clusters = benchmark.pedantic(partition, (graph, graph.num_nodes // 160, Rng(0), by), rounds=3)
    assert sum(map(len, clusters)) == graph.num_nodes
