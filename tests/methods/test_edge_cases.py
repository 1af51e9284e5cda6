"""Small inputs that break other tools, for every method."""

import numpy as np
import pytest
import torch

from tests.graphs import assert_close, dense, noise, ring
from tests.trainers import (
    METHODS,
    NOISY,
    VARIANTS,
    create_dataset,
    create_trainer,
    draw_batches,
    fit_curve,
    flatten_weights,
    infer_logits,
    small,
)

CLUSTERED = ["clustergcn", "clustergcn-vanilla", "gas"]


def assert_trains(trainer):
    before = flatten_weights(trainer)
    assert np.isfinite(fit_curve(trainer).loss).all()
    assert flatten_weights(trainer).isfinite().all()
    assert not torch.equal(before, flatten_weights(trainer))


@pytest.mark.parametrize("spec", VARIANTS)
@pytest.mark.parametrize("layer", [None, "sage"])
@pytest.mark.parametrize("inductive", [False, True])
def test_a_graph_without_edges_trains(spec, layer, inductive):
    layer = None if "cvd" in spec or spec.startswith("graphsage:") else layer
    assert_trains(create_trainer(spec, create_dataset([], 4), inductive, layer=layer, norm="batch"))


@pytest.mark.parametrize("spec", METHODS)
def test_without_neighbours_the_neighbour_term_is_zero(spec):
    trainer = create_trainer(spec, create_dataset([], 4), layer="sage")
    assert not any(dense(block).any() for b in draw_batches(trainer) for block in b.blocks)


@pytest.mark.parametrize(
    "spec",
    [
        "fastgcn-uniform:samples=400",
        "fastgcn-is:samples=400,estimator=released",
        "ladies:samples=400",
        "ladies:samples=400,estimator=released",
        "graphsage:fanouts=25",
        "graphsage:fanouts=25,replace=true",
        "graphsage-rwr:neighbours=400",
        "vrgcn:neighbours=25",
        "labor:fanout=25",
        "graphsaint:budget=400",
    ],
)
def test_a_sample_larger_than_its_support_invents_no_edge(spec):
    trainer = create_trainer(spec, create_dataset(ring(9)[0], 10, train=[0, 1, 2, 9]))
    absent = dense(trainer.method.exact) == 0
    for block in (block for batch in draw_batches(trainer, 3) for block in batch.blocks):
        assert not dense(block)[absent[block.rows]].any()
    assert_trains(trainer)


def test_loops_and_repeats_count_once():
    trainer = create_trainer("gcn", create_dataset([(0, 0), (0, 1), (0, 1), (1, 0)], 4))
    assert_close(dense(trainer.method.exact)[:2, :2], torch.full((2, 2), 0.5))


@pytest.mark.parametrize("name", CLUSTERED)
@pytest.mark.parametrize("by", ["metis", "louvain", "random"])
@pytest.mark.parametrize("parts", [1, 17, 35])
def test_odd_part_counts_give_each_node_once_an_epoch(name, by, parts):
    trainer = create_trainer(
        f"{name}:parts={parts},q=2,partitioner={by}", create_dataset(*ring(34))
    )
    rows = [batch.blocks[0].rows for batch in draw_batches(trainer)]
    assert all(map(len, rows))
    assert sorted(torch.cat(rows).tolist()) == list(range(34))
    assert_trains(trainer)


@pytest.mark.parametrize("name", CLUSTERED)
@pytest.mark.parametrize("norm", ["none", "batch"])
def test_a_batch_without_a_labelled_node_takes_no_step(name, norm):
    trainer = create_trainer(
        f"{name}:parts=2,q=1", create_dataset([(0, 1), (2, 3)], 4, [0]), norm=norm
    )
    assert_trains(trainer)
    assert len(draw_batches(trainer)) == 2
    assert trainer.steps == trainer.epochs


@pytest.mark.parametrize("name", METHODS)
def test_a_last_batch_of_one_row_survives_batch_norm(name):
    spec = name + ":batch_size=4" * hasattr(create_trainer(name).method, "batch_size")
    assert_trains(create_trainer(spec, create_dataset([(5, 6)], 7), norm="batch", layers=3))


def test_an_edge_between_large_ids_survives():
    trainer = create_trainer("gcn", create_dataset([(49_999, 49_998)], 50_000, train=[49_999]))
    (batch,) = draw_batches(trainer)
    assert sorted(batch.blocks[0].columns.tolist()) == [49_998, 49_999]
    assert_close(dense(batch.blocks[0])[0, -2:], [0.5, 0.5])
    assert_trains(trainer)


@pytest.mark.parametrize("spec", METHODS)
def test_multi_label_data_trains(spec):
    assert_trains(create_trainer(spec, small(y=(noise(40, 4) > 0).float()), **NOISY))


@pytest.mark.parametrize("spec", [name for name in METHODS if name != "mlp"])
def test_a_node_without_a_label_passes_messages_and_is_never_scored(spec):
    def logits(feature):
        x = np.array([[1.0], [2], [feature], [3]])
        dataset = create_dataset([(0, 2), (1, 2)], 4, [0], x, [0.0, 1.0, np.nan, 1.0])
        trainer = create_trainer(spec, dataset, hidden=32)
        assert 2 not in {*trainer.task.train.nodes.tolist(), *trainer.task.valid.nodes.tolist()}
        return infer_logits(trainer, torch.tensor([0]))

    assert logits(1).shape == (1, 2)
    assert not torch.equal(logits(1), logits(9))
