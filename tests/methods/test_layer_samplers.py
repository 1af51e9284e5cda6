"""FastGCN and LADIES."""

import pytest
import torch

from tests.graphs import KITE, assert_close, dense, fits, ring
from tests.trainers import create_dataset, create_trainer, draw_batches, fit_curve


def test_fastgcn_q_follows_the_squared_column_norms():
    def q(spec):
        return create_trainer(spec, create_dataset([(0, 1)], 3)).method.q.probabilities

    assert_close(q("fastgcn-is"), [1 / 4, 1 / 4, 1 / 2])
    assert_close(q("fastgcn-uniform"), [1 / 3] * 3)
    norms = torch.tensor([0.5, 0.5, 1]).sqrt()
    assert_close(q("fastgcn-is:estimator=released"), norms / norms.sum())


@pytest.mark.parametrize(("estimator", "right"), [("paper", True), ("released", False)])
def test_empty_rows_are_kept_so_that_the_mean_is_exact(estimator, right):
    pairs = create_dataset([(0, 1), (2, 3)], 4, train=[0])
    trainer = create_trainer(f"fastgcn-uniform:samples=1,estimator={estimator}", pairs, epochs=20)
    rows = torch.cat([dense(batch.blocks[0]) for batch in draw_batches(trainer, 400)])
    outcomes, counts = rows.unique(dim=0, return_counts=True)
    # At these odds the mean row is (1/2, 1/2, 0, 0), as in the operator.
    assert_close(outcomes[-2:], [[0, 2, 0, 0], [2, 0, 0, 0]])
    assert fits([400 - counts[-2:].sum(), *counts[-2:]], [2, 1, 1]) == right
    assert torch.tensor(fit_curve(trainer).loss).isfinite().all()
    assert (trainer.work.empty_rows > 0) == right


@pytest.mark.parametrize(("name", "divisor"), [("fastgcn-uniform", 4), ("fastgcn-is", 9)])
def test_the_released_estimators_are_too_large_by_n_over_b_or_over_t(name, divisor):
    dataset = create_dataset(*ring(12), train=[0, 1])
    trainer = create_trainer(f"{name}:estimator=released,samples=9", dataset)
    (block,) = draw_batches(trainer)[0].blocks
    assert_close(dense(block), dense(trainer.method.exact)[block.rows] * 12 / divisor)


@pytest.mark.parametrize(("name", "rows"), [("fastgcn-is", range(8)), ("ladies", [0, 5])])
def test_draws_follow_q_and_are_weighted_by_their_count_over_t_q(name, rows):
    trainer = create_trainer(f"{name}:samples=20000", create_dataset(*KITE, train=[0, 5]))
    p, block = dense(trainer.method.exact), draw_batches(trainer)[0].blocks[0]

    def explains(q):
        times = (dense(block).sum(0) / p[block.rows].sum(0) * 20_000 * q / q.sum())[:7]
        return torch.allclose(times, times.round(), atol=0.02) and fits(times, q[:7])

    squares = p[list(rows)].square().sum(0)
    assert explains(squares)
    assert not explains(squares.sqrt())


def test_conditional_draws_follow_the_unsquared_norms_of_the_batch_rows():
    spec = "fastgcn-is:samples=20000,estimator=conditional"
    trainer = create_trainer(spec, create_dataset(*KITE, train=[0, 5]))
    block = draw_batches(trainer)[0].blocks[0]
    rows = dense(trainer.method.exact)[block.rows]

    def matches_distribution(q):
        counts = (dense(block).sum(0) / rows.sum(0) * 20_000 * q / q.sum())[q > 0]
        return torch.allclose(counts, counts.round(), atol=0.02) and fits(counts, q[q > 0])

    assert matches_distribution(rows.norm(dim=0))
    assert not matches_distribution(rows.square().sum(0))


def test_released_ladies_adds_the_targets_and_normalises_rows():
    trainer = create_trainer(
        "ladies:estimator=released,samples=1", create_dataset(*KITE, train=[0, 5])
    )
    for batch in draw_batches(trainer, 5):
        block = dense(batch.blocks[0])
        assert block[range(2), batch.targets].all()
        assert block.any(0).sum() <= 3
        assert_close(block.sum(1), [1, 1])
