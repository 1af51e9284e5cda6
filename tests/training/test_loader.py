from functools import partial
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse
import torch

from harness import Batch, Block, Method, Rng
from harness.kernels import backend
from harness.kernels.autograd import apply_dropout
from harness.plugin.features import densify
from harness.training.step import Work
from tests.graphs import assert_close, assert_same_function, dense, ring
from tests.oracles import dense_layer, dense_model
from tests.trainers import (
    NOISY,
    VARIANTS,
    compute_step_logits,
    create_dataset,
    create_trainer,
    draw_batches,
    flatten_weights,
    infer_logits,
    perturb_weights,
    plugin,
    small,
    train_epoch,
)

# A square matrix has lost the order of a row's entries, which the LSTM depends on. It also has no
# copies of nodes and no learned weights, which have tests of their own.
MEMORYLESS = [
    v for v in VARIANTS if v not in ("gas", "vrgcn", "shadow", "asgcn") and "cvd" not in v
]
MEMORYLESS.remove("graphsage:aggregator=lstm")


compute_losses = partial(torch.nn.functional.cross_entropy, reduction="none")


def square(block):
    return torch.zeros(block.num_nodes, block.num_nodes).index_copy(0, block.rows, dense(block))


@pytest.mark.parametrize("spec", MEMORYLESS)
@pytest.mark.parametrize(("sparse", "layers"), [(False, 2), (True, 3)])
def test_relabelling_and_pruning_change_no_logit_or_gradient(spec, sparse, layers):
    trainer = perturb_weights(create_trainer(spec, small(sparse), layers=layers))
    for batch in draw_batches(trainer):
        operators = [None] * len(trainer.model.layers) + list(map(square, batch.blocks[::-1]))
        expected = dense_model(
            trainer.model, operators[len(batch.blocks) :], densify(trainer.inputs.matrix)
        )
        weights = trainer.model.parameters()
        assert_same_function(compute_step_logits(trainer, batch), expected[batch.targets], weights)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("layer", ["gcn", "sage"])
def test_dropout_masks_do_not_depend_on_the_batch(sparse, layer):
    trainer = perturb_weights(
        create_trainer("gcn", small(sparse), layer=layer, dropout=0.2, input_dropout=0.4)
    )
    p, targets, rng = trainer.method.exact, [4, 38, 0, 4], Rng(1)
    h = densify(trainer.inputs.matrix)
    for index, rate in enumerate([0.4, 0.2]):
        h = apply_dropout(h.relu() if index else h, torch.arange(40), rate, rng.key())
        h = dense_layer(trainer.model.layers[index], dense(p), h)
    assert_close(compute_step_logits(trainer, Batch(targets, [p.rows()] * 2), Rng(1)), h[targets])


def test_work_counts_only_what_the_targets_need():
    trainer = create_trainer("gcn", create_dataset(*ring(20)))
    batch = Batch([0], [trainer.method.exact.rows()] * 2)
    work = trainer.loader.load_step(batch).work
    assert work == Work(nodes=5, edges=3 + 9, block_rows=4, empty_rows=0)


def crowded():
    """A clique of 38 nodes, and two that no target reads."""
    return create_dataset(list(combinations(range(38), 2)), 40, range(30))


def subgraph(self, targets, rng, plain=False):
    nodes = rng.permutation(self.graph.num_nodes)
    block = self.exact.restrict(nodes, nodes)
    block = Block(nodes, block.weights) if plain else block
    yield Batch(self.labelled(nodes), [block] * self.hops)


@pytest.mark.parametrize("layers", [2, 3])
@pytest.mark.parametrize(
    ("protocol", "nodes"),
    [
        ({}, 40),
        (NOISY, 40),
        ({"norm": "layer"}, 40),
        ({"norm": "batch"}, 38),
        ({"layer": "sage"}, 38),
    ],
)
def test_a_dense_subgraph_keeps_extra_rows_only_where_they_change_nothing(protocol, nodes, layers):
    whole, pruned = (
        create_trainer(plugin(batches), crowded(), layers=layers, hidden=2, **protocol)
        for batches in (subgraph, lambda *arguments: subgraph(*arguments, plain=True))
    )
    for _ in range(3):
        assert train_epoch(whole) == pytest.approx(train_epoch(pruned), rel=1e-5)
    assert_close(flatten_weights(whole), flatten_weights(pruned))
    assert (whole.work.nodes, pruned.work.nodes) == (3 * nodes, 3 * 38)


def test_a_sparse_subgraph_is_pruned():
    trainer = create_trainer(plugin(subgraph), create_dataset(*ring(20), train=[0]))
    trainer.train_epoch()
    assert trainer.work.nodes == 5


def test_a_plain_numpy_plugin_trains_the_same_weights_as_gcn():
    def prepare(self, graph):
        looped = graph.to_scipy() + scipy.sparse.eye_array(graph.num_nodes)
        scale = scipy.sparse.diags_array(looped.sum(1) ** -0.5)
        self.p = (scale @ looped @ scale).tocsr()

    def batches(self, targets, rng):
        rows = rng.numpy().permutation(np.asarray(targets)).astype(np.int32)[::-1]
        below = np.unique(self.p[rows].indices)
        yield Batch(rows.tolist(), [Block(rows, self.p[rows]), Block(below, self.p[below].tocoo())])

    ours, gcn = create_trainer(plugin(batches, prepare=prepare)), create_trainer("gcn")
    for _ in range(3):
        assert train_epoch(ours) == pytest.approx(train_epoch(gcn), rel=1e-5)
    assert_close(flatten_weights(ours), flatten_weights(gcn))


def two_targets(self, targets, rng, weights=None):
    yield Batch([4, 2], [self.exact.rows()] * self.hops, weights)


@pytest.mark.parametrize("weights", [None, [3, 0.5], np.array([0.0, 1.0])])
def test_the_loss_is_the_mean_or_the_weighted_sum(weights):
    trainer = create_trainer(plugin(lambda *arguments: two_targets(*arguments, weights)))
    each = compute_losses(infer_logits(trainer, torch.tensor([4, 2])), torch.tensor([1, 2])).numpy()
    expected = each.mean() if weights is None else each @ weights
    assert train_epoch(trainer) == pytest.approx(expected, rel=1e-5)


def test_observe_sees_losses_and_activations_and_cannot_change_the_step():
    seen = []

    def observe(self, batch, each, outputs):
        seen.extend([batch.targets, each.clone(), [(n.clone(), h.clone()) for n, h in outputs]])
        for tensor in each, *outputs[0], *outputs[1]:
            tensor.zero_()

    watched, plain = map(
        create_trainer, [plugin(two_targets, observe=observe), plugin(two_targets)]
    )
    first, p = plain.model.layers[0], dense(plain.method.exact)
    hidden = dense_layer(first, p, plain.inputs.matrix)
    assert train_epoch(watched) == train_epoch(plain)
    assert torch.equal(flatten_weights(watched), flatten_weights(plain))
    targets, each, ((nodes, h), (rows, logits)) = seen
    assert rows.tolist() == targets == [4, 2]
    assert_close(h, hidden[nodes])
    assert_close(each, compute_losses(logits, torch.tensor([1, 2])))


def test_a_full_batch_aggregates_its_features_once(monkeypatch):
    trainer, kernels = (
        create_trainer("gcn", hidden=32, input_dropout=0.0),
        backend(torch.device("cpu")),
    )
    aggregate, inputs = kernels.aggregate, []
    monkeypatch.setattr(kernels, "aggregate", lambda *a: inputs.append(a[1]) or aggregate(*a))
    losses = [train_epoch(trainer) for _ in range(3)]
    assert sum(x is trainer.inputs.matrix for x in inputs) == 1
    fresh = create_trainer("gcn", hidden=32, input_dropout=0.0)
    for loss in losses:
        fresh.loader.clear_cache()
        assert train_epoch(fresh) == loss


@pytest.mark.parametrize("change", ["targets", "blocks", "values", "loss_weights"])
def test_a_batch_that_is_modified_and_yielded_again_is_loaded_again(change):
    def create_batch(method):
        weights = torch.ones(2) if change == "loss_weights" else None
        return Batch(torch.tensor([4, 2]), [method.exact.rows()] * 2, weights)

    def modify(batch, method):
        if change == "blocks":
            batch.blocks[0] = method.exact.sample(method.graph.nodes, 1, Rng(0))
        else:
            getattr(batch.blocks[0] if change == "values" else batch, change).mul_(2)
        return batch

    def reused(self, targets, rng):
        yield (batch := create_batch(self))
        yield modify(batch, self)

    def rebuilt(self, targets, rng):
        yield create_batch(self)
        yield modify(create_batch(self), self)

    actual, expected = (create_trainer(plugin(batches)) for batches in (reused, rebuilt))
    assert train_epoch(actual) == train_epoch(expected)
    assert torch.equal(flatten_weights(actual), flatten_weights(expected))


def test_sample_batch_alone_defines_an_epoch():
    def sample_batch(self, targets, rng):
        return self.expand(targets, lambda rows, hop: self.exact.rows(rows))

    method = plugin(Method.batches, sample_batch=sample_batch, batch_size=6)
    targets = [batch.targets for batch in draw_batches(create_trainer(method))]
    assert list(map(len, targets)) == [6, 6, 6, 2]
    assert sorted(torch.cat(targets).tolist()) == list(range(0, 40, 2))
