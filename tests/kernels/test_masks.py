import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.kernels import backend
from harness.kernels.autograd import apply_dropout, apply_relu_dropout
from harness.kernels.dense import affine
from tests.graphs import (
    CPU,
    assert_close,
    assert_same_function,
    dense,
    fits,
    matrices,
    noise,
    widths,
)

IDS = torch.tensor([9, 2, 2**31 - 1, 0, 2])


def drop(x, ids, rate, key, relu=False):
    if relu:
        return apply_relu_dropout(x, ids, rate, key, False, False)
    return apply_dropout(x, ids, rate, key)


@given(widths, st.sampled_from([0, 0.1, 0.8]), st.booleans())
def test_dropout_and_its_gradient_match_a_stored_mask(width, rate, relu):
    x = noise(5, width).requires_grad_()
    kept = drop(torch.ones(5, width), IDS, rate, 3) > 0
    expected = (x.relu() if relu else x) * kept / (1 - rate)
    assert_same_function(drop(x, IDS, rate, 3, relu), expected, [x])


def test_the_mask_follows_the_node_and_not_its_position():
    mask = drop(torch.ones(5, 64), IDS, 0.5, 3)
    assert torch.equal(mask.flip(0), drop(torch.ones(5, 64), IDS.flip(0), 0.5, 3))
    assert len(mask.unique(dim=0)) == 4


@given(matrices())
def test_sparse_and_dense_rows_get_the_same_mask(matrix):
    ids = 3 * torch.arange(matrix.shape[0])
    dropped = backend(CPU).drop_entries(matrix, ids, 0.4, 2**40 + 1)
    assert_close(dense(dropped), drop(dense(matrix), ids, 0.4, 2**40 + 1))


def test_masks_are_independent_across_nodes_columns_and_keys():
    def kept(key, rate=0.3):
        return drop(torch.ones(400, 50), torch.arange(400), rate, key) > 0

    def independent(a, b):
        return fits((2 * a + b).flatten().bincount(minlength=4), [9, 21, 21, 49])

    mask = kept(1)
    assert independent(mask[::2], mask[1::2])
    assert independent(mask[:, ::2], mask[:, 1::2])
    assert independent(mask, kept(2))
    assert independent(mask, kept(1 + 2**40))
    assert not independent(mask, kept(1))
    assert not independent(mask, kept(2, rate=0.33))


@pytest.mark.parametrize("relu", [False, True])
def test_dropout_lets_nan_show(relu):
    assert drop(torch.full((5, 8), torch.nan), IDS, 0.1, 3, relu).isnan().any()


@pytest.mark.parametrize("width", [1, 63, 64, 65, 200])
def test_the_relu_overwrites_no_gradient_that_another_branch_needs(width):
    x, weight = noise(5, width).requires_grad_(), noise(width, width) / width
    kept = drop(torch.ones(5, width), IDS, 0.5, 3)

    def branches(apply_relu, multiply):
        other = x.sin()  # made first, so that its gradient is read last
        shared, alone, both = (apply_relu(scale * x) for scale in (1, -2, 3))
        return (shared + other + multiply(alone, weight) + multiply(both, weight) + both).square()

    found = branches(lambda h: drop(h, IDS, 0.5, 3, relu=True), affine)
    assert_same_function(found, branches(lambda h: h.relu() * kept, torch.mm), [x])
