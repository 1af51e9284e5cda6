"""GraphSAGE, its random-walk variant, LABOR and VR-GCN's draws."""

import pytest
import torch
from gnn_harness_methods.graphsage_layers import GraphSAGELayer

from harness import Hop, Rng
from harness.kernels import Aggregation
from harness.training.loop import fit_model
from tests.graphs import KITE, assert_close, dense, fits, noise, row_mean
from tests.trainers import create_dataset, create_trainer, draw_batches


def test_fanouts_run_outward_from_the_targets():
    tree = create_dataset([((child - 1) // 3, child) for child in range(1, 13)], 13, train=[0])
    root, below = draw_batches(create_trainer("graphsage:fanouts=1/3", tree))[0].blocks
    assert root.lengths.tolist() == [1]
    assert below.lengths.tolist() == [3, 3]


def test_the_gcn_aggregator_counts_the_node_as_one_more_draw():
    trainer = create_trainer(
        "graphsage:aggregator=gcn,fanouts=2", create_dataset(*KITE, train=[0, 6, 7])
    )
    block = draw_batches(trainer)[0].blocks[0].select_rows(torch.tensor([0, 6, 7]))
    assert_close(block.values, [1 / 3] * 3 + [1 / 2] * 2 + [1])
    assert_close(dense(block)[range(3), block.rows], [1 / 3, 1 / 2, 1])


def test_the_classifier_reads_embeddings_of_unit_length_and_the_hidden_width():
    trainer = create_trainer("graphsage:classifier=true,combine=concat", hidden=6)
    read = []
    trainer.model.layers[-1].linear.register_forward_pre_hook(lambda _, h: read.extend(h))
    fit_model(trainer)
    assert {h.shape[1] for h in read} == {6}
    assert_close(read[-1].norm(dim=1), [1] * len(read[-1]))


def test_the_lstm_reads_each_rows_own_neighbours_in_a_random_order():
    block = create_trainer("graphsage", create_dataset(*KITE)).method.exact.rows([5, 6, 4])
    layer, x = GraphSAGELayer(3, 4, "lstm", 3), noise(8, 3)
    orders = [layer.lstm(x[order])[0][-1] for order in ([4, 6], [6, 4])]
    seen = set()
    for seed in range(12):
        state = layer.run_lstm(
            x, Hop(block.rows, torch.arange(8), Aggregation(block.weights), rng=Rng(seed))
        )[0]
        seen.add(tuple(torch.allclose(state, order, atol=1e-6) for order in orders))
    assert seen == {(True, False), (False, True)}


@pytest.mark.parametrize(("restart", "right"), [(0.5, True), (0.4, False)])
def test_visit_counts_approach_personalised_pagerank(restart, right):
    spec = f"graphsage-rwr:steps=60000,neighbours=8,restart={restart}"
    trainer = create_trainer(spec, create_dataset(*KITE))
    step = row_mean(dense(trainer.task.train_view.graph))
    rank = torch.linalg.inv(torch.eye(8) - 0.5 * step).fill_diagonal_(0)
    expected = rank / rank.sum(1, keepdim=True).clamp(min=1e-9)
    assert torch.allclose(dense(trainer.method.exact), expected, atol=0.015) == right


def test_only_the_most_visited_nodes_are_kept():
    every, two = (
        dense(create_trainer(f"graphsage-rwr:steps=500,neighbours={k}").method.exact)[:38]
        for k in (40, 2)
    )
    top = every.topk(2).values
    assert_close(two.topk(2).values, top / top.sum(1, keepdim=True).clamp(min=1e-9))
    assert (two != 0).sum(1).max() == 2


@pytest.mark.parametrize(("spec", "shared"), [("labor:fanout=3", 1), ("graphsage:fanouts=3", 0)])
def test_labor_rows_with_the_same_neighbours_keep_the_same_ones(spec, shared):
    twins = create_dataset([(u, v) for u in (0, 1) for v in range(2, 14)], 14, train=[0, 1])
    blocks = [dense(batch.blocks[0]) for batch in draw_batches(create_trainer(spec, twins), 10)]
    assert all(torch.equal(*block) for block in blocks) == shared
    assert_close(torch.stack(blocks).unique(), [0, 1 / 3])


@pytest.mark.parametrize(("fanout", "right"), [(3, True), (4, False)])
def test_labor_keeps_an_edge_with_chance_k_over_d(fanout, right):
    star = create_dataset([(0, v) for v in range(1, 13)], 13, train=[0])
    batches = draw_batches(create_trainer(f"labor:fanout={fanout}", star, layers=1), 200)
    kept = sum(len(batch.blocks[0].values) for batch in batches)
    assert fits([kept, 200 * 12 - kept], [3, 9]) == right


@pytest.mark.parametrize("estimator", ["ns", "cv", "cvd"])
def test_vrgcn_draws_the_loop_like_any_entry_and_keeps_history_unless_ns(estimator):
    trainer = create_trainer(
        f"vrgcn:estimator={estimator},neighbours=1", create_dataset(*KITE, [6])
    )
    assert {int(batch.blocks[0].columns) for batch in draw_batches(trainer, 20)} == {5, 6}
    trainer.train_epoch()
    assert bool(trainer.loader.histories) == (estimator != "ns")
