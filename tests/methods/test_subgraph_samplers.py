"""Cluster-GCN and GraphSAINT."""

import pytest
import torch

from tests.graphs import KITE, assert_close, dense, row_mean, symmetric
from tests.trainers import create_dataset, create_trainer, draw_batches, train_epoch


def enhanced(adjacency):
    t = row_mean(adjacency + torch.eye(len(adjacency)))
    return t + 0.5 * t.diag().diag()


@pytest.mark.parametrize(
    ("settings", "layer", "normalised"),
    [
        ("", None, symmetric),
        (",diagonal=0.5", None, enhanced),
        (",diagonal=0.5", "sage", enhanced),
        ("", "sage", row_mean),
    ],
)
def test_a_batch_keeps_the_edges_between_its_parts_under_its_own_degrees(
    settings, layer, normalised
):
    trainer = create_trainer(f"clustergcn:parts=6,q=3,partitioner=random{settings}", layer=layer)
    a = dense(trainer.task.train_view.graph)
    assert_close(dense(trainer.method.exact), normalised(a))
    for batch in draw_batches(trainer):
        nodes = batch.blocks[0].rows
        assert batch.targets.tolist() == nodes[nodes % 2 == 0].tolist()
        for block in batch.blocks:
            assert_close(dense(block)[:, nodes], normalised(a[nodes][:, nodes]))


def test_several_parts_are_regrouped_each_epoch_and_single_ones_never_meet():
    def groups(spec):
        return {
            frozenset(b.blocks[0].rows.tolist()) for b in draw_batches(create_trainer(spec), 30)
        }

    assert len(groups("clustergcn:parts=4,q=2")) == 6
    assert len(groups("clustergcn-vanilla:parts=4,q=1")) == 4


def test_all_parts_in_one_batch_train_like_gcn():
    ours, gcn = create_trainer("clustergcn:parts=4,q=4"), create_trainer("gcn")
    for _ in range(3):
        assert train_epoch(ours) == pytest.approx(train_epoch(gcn), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "right"),
    [
        ("sampler=node,normalisation=exact", True),
        ("sampler=edge,normalisation=exact", True),
        ("sampler=walk,normalisation=counted,coverage=2000", True),
        ("sampler=walk,normalisation=counted,coverage=3", False),
        ("sampler=node,normalisation=none", False),
    ],
)
def test_graphsaint_weights_are_the_inverse_of_counted_chances(settings, right):
    trainer = create_trainer(
        f"graphsaint:budget=4,{settings}", create_dataset(*KITE, [0, 1, 2, 4, 5, 7])
    )
    p = dense(trainer.method.exact)
    batches = draw_batches(trainer, 2000 // len(draw_batches(trainer)))
    visits, total, loss = torch.zeros(8), torch.zeros(8, 8), torch.zeros(8)
    for batch in batches:
        block, weights = batch.blocks[0], batch.loss_weights
        visits[block.rows] += 1
        total[block.rows] += dense(block)
        loss[batch.targets] += 1 / 6 if weights is None else weights.float()
    # A weight times the counted chance that it applies should be 1.
    entries = (total / visits[:, None] / p)[p != 0]
    nodes = 6 * loss[trainer.task.train.nodes] / len(batches)
    assert bool((entries - 1).abs().max() < 0.2) == right
    assert bool((nodes - 1).abs().max() < 0.1) == right
