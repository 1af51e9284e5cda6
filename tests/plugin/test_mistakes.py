"""A plugin's mistake gets a PluginError that names the rule, and never reaches a kernel."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

from harness import (
    REST,
    Batch,
    Block,
    Dense,
    Distribution,
    Features,
    Graph,
    Layer,
    Linear,
    Operator,
    PluginError,
    Rng,
    partition,
    random_walks,
)
from harness.training.loop import fit_model
from tests.graphs import KITE, graph_of
from tests.trainers import create_trainer, plugin, small

GRAPH = graph_of(*KITE)
P = Operator.symmetric(GRAPH)
TWO = P.rows([0, 1])


def beyond_its_shape(rows):
    return scipy.sparse.csr_array((np.ones(rows), [99] * rows, range(rows + 1)), shape=(rows, 8))


@pytest.mark.parametrize(
    "use",
    [
        P.rows,
        GRAPH.subgraph,
        TWO.restrict,
        TWO.entries_within,
        lambda ids: P.sample(ids, 1, Rng(0)),
        lambda ids: P.restrict(ids, [0]),
        lambda ids: P.restrict([0], ids),
        lambda ids: random_walks(GRAPH, ids, 1, Rng(0)),
        lambda ids: Block(ids, TWO.weights.to_scipy()),
        lambda ids: Block(torch.as_tensor(ids), TWO.weights),
    ],
)
@pytest.mark.parametrize("bad", [-1, 8, 2**31, 2**32])
def test_ids_outside_the_graph_are_refused_by_value(use, bad):
    with pytest.raises(PluginError, match=f"node id {bad} is outside"):
        use(np.array([0, bad]))


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda: P.rows([0.0]), "must be integers"),
        (lambda: P.rows(torch.ones(8, dtype=torch.bool)), "must be integers"),
        (lambda: P.rows([[0]]), "flat list"),
        (lambda: P.restrict([0], [3, 3]), "3 is repeated"),
        (lambda: P.restrict([0], [3], torch.ones(2)), "as many scales"),
        (lambda: P.sample([0], 0, Rng(0)), "at least 1"),
        (lambda: P.placed([0, 1], 8), "placed on 2"),
        (lambda: Operator(scipy.sparse.eye_array(2, 3)), "square"),
        (lambda: Operator.from_blocks([TWO]), "all nodes, in order"),
        (lambda: Block([0], np.ones((1, 8))), "SciPy sparse"),
        (lambda: Block([0], TWO.weights.to_scipy()), "block of 1 rows"),
        (lambda: Block(GRAPH.nodes, TWO.weights), "block of 8 rows"),
        (lambda: Block(GRAPH.nodes, P.rows().weights, TWO.weights), "block of 8 rows"),
        (lambda: Block([0], beyond_its_shape(1)), "malformed"),
        (lambda: Block([0], scipy.sparse.csr_array([[np.inf]])), "not finite"),
        (
            lambda: Block.from_table([0], torch.ones(2, 1), torch.ones(2, 1), 8),
            "must both have shape",
        ),
        (lambda: TWO.with_values(torch.ones(1)), "as many weights"),
        (lambda: TWO.where(torch.ones(1)), "as many flags"),
        (lambda: TWO + P.rows([1, 0]), "same rows"),
        (lambda: TWO + TWO.with_history(), "only the first may have a stale part"),
        (lambda: Features(np.ones(3)), "must be a matrix"),
        (lambda: Features(beyond_its_shape(8)), "malformed"),
        (lambda: Features(np.ones((3, 2))).propagate(P), "features of 3"),
        (lambda: Features(np.ones((8, 2))).propagate(P, -1), "-1 hops"),
        (lambda: P.rows([1, 1]).entries_within([1]), "1 is repeated"),
        (lambda: Graph(GRAPH.indptr[:3], GRAPH.indices % 2), "must rise from 0"),
        (lambda: Graph(GRAPH.indptr, GRAPH.indices + 5), "outside the graph"),
        (lambda: Graph(GRAPH.indptr.float(), GRAPH.indices), "vector of integers"),
        (lambda: Distribution(torch.zeros(2)), "not all 0"),
        (lambda: Distribution(torch.tensor([2, -1])), "not negative"),
        (lambda: Distribution(torch.tensor([1, torch.nan])), "finite"),
        (lambda: partition(GRAPH, 0, Rng(0)), "at least 1 part"),
    ],
)
def test_helpers_name_the_broken_rule(mistake, rule):
    with pytest.raises(PluginError, match=rule):
        mistake()


@pytest.mark.parametrize(
    ("batch", "rule"),
    [
        (lambda p: ([0], []), "must yield Batch"),
        (lambda p: Batch([0], [p.rows()]), "list of 2 blocks"),
        (lambda p: Batch([0], p.rows()), "list of 2 blocks"),
        (lambda p: Batch([0], [p.to_scipy()] * 2), "must be Blocks"),
        (lambda p: Batch([0], [TWO] * 2), "global ids"),
        (lambda p: Batch([1], [p.rows()] * 2), "training nodes, and 1 is not"),
        (lambda p: Batch([40], [p.rows()] * 2), "node id 40"),
        (lambda p: Batch([0], [p.rows([2]), p.rows()]), "no row for node 0"),
        (lambda p: Batch([0], [p.rows([0])] * 2), "no row for node"),
        (lambda p: Batch([0], [p.rows()] * 2, [1, 1]), "one loss weight"),
        (lambda p: Batch([], [p.rows()] * 2), "no batch contained a training node"),
        (lambda p: Batch([0], [p.rows([*range(40), 0])] * 2), "several rows for node 0"),
    ],
)
def test_bad_batches(batch, rule):
    with pytest.raises(PluginError, match=rule):
        fit_model(create_trainer(plugin(lambda self, targets, rng: [batch(self.exact)])))


@pytest.mark.parametrize(
    ("hooks", "rule"),
    [
        ({"claim": "good"}, "the claim must be"),
        ({"operator": lambda self, graph: P}, "over the graph's nodes"),
        ({"inputs": lambda self, graph, x: x.to_numpy()}, "must return Features"),
        ({"network": lambda self, widths: [Linear(5, 3)]}, "list of Layers"),
        ({"network": lambda self, widths: [Dense(5, 2)]}, "from width 5 to width 3"),
    ],
)
def test_bad_hooks(hooks, rule):
    with pytest.raises(PluginError, match=rule):
        create_trainer(plugin(**hooks))


@pytest.mark.parametrize(
    ("forward", "reads_self", "rule"),
    [
        (lambda h, hop: h, False, "one row for each of hop.rows"),
        (lambda h, hop: hop.own(h), False, "reads_self"),
        (lambda h, hop: hop.bipartite(h), False, "reads_self"),
        (lambda h, hop: hop.own(hop.aggregate(h)), True, "one row per source"),
        (lambda h, hop: hop.sampled(torch.ones(1, 3)), False, "expected a tensor with"),
        (lambda h, hop: hop.maximum(torch.ones(1, 3)), False, "expected a tensor with"),
        (lambda h, hop: hop.dropout(h), False, "expected a (tensor|matrix) with"),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_bad_layers(forward, reads_self, rule, sparse):
    layer = Layer(31 if sparse else 5, 3)
    layer.forward, layer.reads_self, layer.takes_sparse = forward, reads_self, True
    layer.unused = Linear(1, 1)
    method = plugin(network=lambda self, widths: [layer])
    with pytest.raises(PluginError, match=rule):
        create_trainer(method, small(sparse), layers=1, input_dropout=0.5).train_epoch()


def test_a_graph_takes_any_integer_dtype():
    graph = Graph(GRAPH.indptr.int(), GRAPH.indices.long())
    assert (graph.indptr.dtype, graph.indices.dtype) == (torch.int64, torch.int32)
    assert torch.equal(Operator.symmetric(graph).rows().values, P.rows().values)


def test_rest_survives_the_pickling_of_a_plugin_file():
    assert Block([0, 1], TWO.weights.to_scipy(), pickle.loads(pickle.dumps(REST))).stale is REST
