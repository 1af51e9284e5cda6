import scipy.sparse
import torch
from hypothesis import given

from harness import REST, Block
from tests.graphs import assert_close, dense, matrices

W = torch.tensor([[0.0, 2, 0, 6], [0, 0, 0, 0], [1, 3, 0, 0]])
BLOCK = Block([3, 2, 1], scipy.sparse.coo_array(W.numpy()))


def test_entries_are_read_in_row_order():
    assert BLOCK.lengths.tolist() == [2, 0, 2]
    assert BLOCK.per_entry(BLOCK.rows).tolist() == [3, 3, 1, 1]
    assert BLOCK.columns.tolist() == [1, 3, 0, 1]
    assert BLOCK.values.tolist() == [2, 6, 1, 3]
    assert BLOCK.entries_within([1, 3]).tolist() == [0, 1, 3]
    assert [part.tolist() for part in BLOCK.column_norms()] == [[0, 1, 3], [1, 13, 36]]


def test_transformations_match_dense_algebra():
    assert_close(dense(BLOCK.row_normalised()), W / torch.tensor([[8], [1], [4]]))
    assert_close(dense(BLOCK.where(BLOCK.values > 2)), W * (W > 2))
    assert_close(dense(BLOCK.with_values(-BLOCK.values.double())), -W)
    scaled = BLOCK.restrict([3, 0], torch.tensor([2, 5]))
    assert_close(dense(scaled), W * torch.tensor([5, 0, 0, 2]))
    assert_close(dense(BLOCK + Block.diagonal(BLOCK.rows, 4)), W + torch.eye(4)[BLOCK.rows])
    assert_close(dense(BLOCK), W)


def test_a_table_adds_repeats_and_ignores_the_columns_of_zero_weights():
    columns, weights = torch.tensor([[1, 1], [-1, 0]]), torch.tensor([[1, 2], [0, 4]])
    assert dense(Block.from_table([0, 1], columns, weights, 2)).tolist() == [[0, 3], [4, 0]]


def test_selecting_rows_selects_their_stale_part():
    weights, rows = BLOCK.weights.to_scipy(), torch.tensor([1, 3, 1])
    chosen = Block(BLOCK.rows, weights, 2 * weights).select_rows(rows)
    assert_close(dense(chosen), W[[2, 0, 2]])
    assert_close(dense(chosen.stale), 2 * W[[2, 0, 2]])
    assert BLOCK.with_history().select_rows(rows).stale is REST


def test_a_block_keeps_its_own_copy_of_a_scipy_matrix():
    weights = BLOCK.weights.to_scipy()
    block = Block(BLOCK.rows, weights)
    weights.data[:] = 0
    assert_close(dense(block), W)


@given(matrices())
def test_filtering_keeps_rows_aligned(matrix):
    block = Block(torch.arange(matrix.shape[0]) % matrix.num_columns, matrix)
    positive = matrix.with_values(matrix.values.relu())
    assert_close(dense(block.where(block.values > 0)), dense(positive))
