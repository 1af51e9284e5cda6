from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from harness import Batch, Operator, PluginError, Rng
from harness.tasks import edges as edges_module
from harness.tasks import link
from harness.tasks.edges import list_edges, remove_edges
from harness.training.loop import fit_model
from tests.links import (
    EDGES,
    FEATURES,
    NUM_NODES,
    SPLIT,
    create_link_dataset,
    create_link_trainer,
    to_pair_set,
)
from tests.trainers import METHODS, compute_step_logits, flatten_weights, plugin

PRECOMPUTING = {"fastgcn-is", "fastgcn-uniform", "gas", "graphsage-rwr", "sgc", "sign", "vrgcn"}
# Their blocks cannot be rescaled to those of the graph without a batch's positives.
PRECOMPUTING |= {"asgcn", "shadow"}
METHODS = [name for name in METHODS if name != "hag"]
SUBGRAPH = {"clustergcn", "clustergcn-vanilla", "gas", "graphsaint"}


def draw_epoch(trainer, seed=0):
    return list(trainer.task.draw_batches(trainer.method, Rng(seed)))


def get_pairs(batch):
    """The positives and the negatives, in global ids."""
    return batch.targets[batch.pairs].tensor_split(2)


def move_edges(pairs):
    """The data set's edges with `pairs` replaced by non-edges, and those non-edges."""
    moved = np.column_stack([np.arange(len(pairs)), np.arange(len(pairs)) + 1])
    kept = [edge for edge in EDGES.tolist() if frozenset(edge) not in to_pair_set(pairs)]
    return np.concatenate([kept, moved]), moved


def check_test_edges_are_unused(spec, x=FEATURES):
    """Returns one of the two trainers that it compares."""
    edges, moved = move_edges(SPLIT.test_pos)
    trainers = [
        create_link_trainer(spec, create_link_dataset(x=x), epochs=1),
        create_link_trainer(
            spec, create_link_dataset(edges, x), replace(SPLIT, test_pos=moved), epochs=1
        ),
    ]
    first, second = (fit_model(trainer).valid_score for trainer in trainers)
    assert first == second
    assert torch.equal(*map(flatten_weights, trainers))
    return trainers[0]


@pytest.mark.parametrize(
    ("spec", "x"), [*((spec, FEATURES) for spec in METHODS), ("graphsage", None)]
)
def test_moving_the_test_edges_changes_no_weight_and_no_validation_score(spec, x):
    trainer = check_test_edges_are_unused(spec, x)
    protocol = trainer.task.get_protocol(trainer.method)
    is_separate = spec in PRECOMPUTING or x is None
    assert protocol["target_edges"] == ("separate" if is_separate else "exclude")
    assert protocol["negatives"] == ("batch" if spec in SUBGRAPH else "graph")


def test_moving_the_validation_edges_changes_no_training_step():
    edges, moved = move_edges(SPLIT.valid_pos)
    trainers = [
        create_link_trainer("gcn"),
        create_link_trainer("gcn", create_link_dataset(edges), replace(SPLIT, valid_pos=moved)),
    ]
    for trainer in trainers:
        trainer.train_epoch()
    assert torch.equal(*map(flatten_weights, trainers))


def check_blocks_lack_positives(trainer):
    training_edges = to_pair_set(list_edges(trainer.task.full_view.graph))
    batches = [batch for batch in draw_epoch(trainer) if len(batch.targets)]
    assert batches
    for batch in batches:
        positives = to_pair_set(get_pairs(batch)[0])
        assert positives <= training_edges
        for block in batch.blocks:
            entries = torch.stack([block.per_entry(block.rows), block.columns], dim=1)
            assert not positives & to_pair_set(entries)
        if trainer.task.target_edges == "separate":
            assert not positives & to_pair_set(list_edges(trainer.method.graph))


@pytest.mark.parametrize("spec", [*METHODS, "fastgcn-is:precompute=false"])
def test_no_block_contains_a_positive_edge_of_its_batch(spec):
    check_blocks_lack_positives(create_link_trainer(spec))


@pytest.mark.parametrize("layer", ["gcn", "sage", "gat", "gcnii"])
def test_an_exact_batch_equals_the_model_on_the_graph_without_its_positives(layer):
    trainer = create_link_trainer("gcn-batched", layer=layer, hidden=8)
    method, batch = trainer.method, draw_epoch(trainer)[1]
    assert trainer.task.target_edges == "exclude"
    operator = method.operator(remove_edges(method.graph, get_pairs(batch)[0]))
    expected = compute_step_logits(trainer, Batch(batch.targets, [operator.rows()] * method.hops))
    assert_close(compute_step_logits(trainer, batch), expected)


def test_the_rule_keep_leaves_the_edges_in_and_takes_one_full_batch():
    trainer = create_link_trainer("gcn", target_edges="keep")
    (batch,) = draw_epoch(trainer)
    assert to_pair_set(get_pairs(batch)[0]) == to_pair_set(list_edges(trainer.method.graph))
    assert torch.equal(batch.blocks[0].lengths, trainer.method.exact.lengths[batch.targets])


def test_an_operator_that_is_no_power_of_the_degrees_separates_the_targets():
    def create_operator(self, graph):
        return Operator.scaled(graph, (graph.degrees + 2).log(), torch.ones(1))

    assert create_link_trainer(plugin(operator=create_operator)).task.target_edges == "separate"


def test_an_epoch_has_each_edge_once_and_uniform_negatives():
    trainer = create_link_trainer("mlp")
    positives, _ = map(torch.cat, zip(*map(get_pairs, draw_epoch(trainer)), strict=True))
    assert sorted(positives.tolist()) == trainer.task.train.edges.tolist()
    check_negatives_are_uniform()


def check_negatives_are_uniform():
    negatives = link._add_negatives(torch.tensor([[3, 7]]).expand(6000, 2), NUM_NODES, Rng(0))
    src, dst = negatives[6000:].T
    assert set(src.tolist()) == {3, 7} and (src != dst).all()
    counts = dst[src == 3].bincount(minlength=NUM_NODES)
    assert chisquare(np.delete(counts.numpy(), 3)).pvalue > 0.001


def test_the_loss_is_the_mean_binary_cross_entropy_of_the_pairs():
    trainer = create_link_trainer("gcn")
    batch = draw_epoch(trainer)[0]
    outputs = compute_step_logits(trainer, batch)
    losses = trainer.task.compute_losses(outputs, batch.targets, trainer.features.transfer, batch)
    labels = (torch.arange(len(batch.pairs)) < len(batch.pairs) / 2).float()
    logits = outputs[batch.pairs].prod(1).sum(1)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
    assert_close(losses @ batch.loss_weights, expected)


@pytest.mark.parametrize(("spec", "decoder_layers"), [("graphsage", 0), ("clustergcn", 2)])
def test_a_model_learns_the_communities(spec, decoder_layers):
    trainer = create_link_trainer(spec, epochs=15, hidden=16, decoder_layers=decoder_layers)
    pairs = np.column_stack([np.arange(50), np.arange(50) + 1 + np.arange(50) % 3])
    positives = trainer.task.valid.nodes[trainer.task.valid.positives]
    valid = link.HeldOutLinks.from_pairs(positives, torch.tensor(pairs))
    trainer.task = replace(trainer.task, valid=valid)
    assert fit_model(trainer).valid_score > 95


def test_a_validation_sample_keeps_each_positives_own_negatives(monkeypatch):
    monkeypatch.setattr(link, "VALIDATION_SAMPLE_SIZE", 3)
    negatives = np.stack([SPLIT.valid_pos[:, ::-1]] * 2, axis=1)
    task = create_link_trainer("mlp", split=replace(SPLIT, valid_neg=negatives)).task
    nodes, positives, negatives = task.sample_validation()
    assert len(positives) == 3 and to_pair_set(nodes[positives]) < to_pair_set(SPLIT.valid_pos)
    assert torch.equal(negatives[:, 0].flip(1), positives)


def test_a_sample_batch_for_other_targets_is_refused():
    def sample_batch(self, targets, rng):
        return Batch(targets.flip(0), [self.exact.rows()] * self.hops)

    with pytest.raises(PluginError, match="exactly its targets"):
        create_link_trainer(plugin(sample_batch=sample_batch))


# Each planted fault must fail the test that guards against it.


def test_held_out_edges_left_in_the_graph_are_detected(monkeypatch):
    monkeypatch.setattr("harness.training.task.remove_edges", lambda graph, edges: graph)
    with pytest.raises(AssertionError):
        check_test_edges_are_unused("gcn")
    with pytest.raises(AssertionError):
        test_moving_the_validation_edges_changes_no_training_step()


def test_target_edges_excluded_in_one_direction_are_detected(monkeypatch):
    sort_keys = edges_module._sort_keys

    def sort_forward_keys(edges):
        keys = sort_keys(edges)
        return keys[(keys >> 32) <= (keys & (2**32 - 1))]

    trainer = create_link_trainer("graphsage")
    monkeypatch.setattr(edges_module, "_sort_keys", sort_forward_keys)
    with pytest.raises(AssertionError):
        check_blocks_lack_positives(trainer)


def test_exclusion_without_rescaled_weights_is_detected(monkeypatch):
    monkeypatch.setattr(edges_module, "_fit_degree_law", lambda scales, degrees: (0, 0))
    with pytest.raises(AssertionError, match="not close"):
        test_an_exact_batch_equals_the_model_on_the_graph_without_its_positives("gcn")


@pytest.mark.parametrize(
    "distort",
    [lambda dst: dst.clamp(max=NUM_NODES - 3), lambda dst: torch.minimum(dst, dst.roll(1) + 30)],
    ids=["the last node is never drawn", "low ids are drawn more often"],
)
def test_non_uniform_negatives_are_detected(monkeypatch, distort):
    draw_integers = Rng.integers
    monkeypatch.setattr(Rng, "integers", lambda *args: distort(draw_integers(*args)))
    with pytest.raises(AssertionError, match="pvalue"):
        check_negatives_are_uniform()
