"""Attention on the CUDA back end against dense float64 torch, with the CPU's dropout masks."""

import pytest
import torch

from harness.kernels.attention import aggregate_weighted, attend
from tests.gpu.device import DEVICE, REAL
from tests.graphs import assert_close, noise
from tests.kernels.attention_reference import (
    aggregate_densely,
    attend_densely,
    make_inputs,
    make_matrix,
)

# Empty rows at both ends, a hub, and lengths on both sides of a tile's size.
MATRICES = {
    "hubs": make_matrix([0, 1, 3, 150, 0, 32, 33, 0] * (20 if REAL else 1), 6),
    "no entries": make_matrix([0, 0], 2),
    "no rows": make_matrix([], 3),
}
each_matrix = pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)


def assert_matches_reference(function, reference, matrix, inputs, *options):
    device_inputs = [tensor.detach().to(DEVICE).requires_grad_() for tensor in inputs]
    actual = function(matrix.to(DEVICE), *device_inputs, *options).mul_(2)
    expected = 2 * reference(matrix, *inputs, *options)
    assert_close(actual.detach().cpu(), expected)
    upstream = noise(*actual.shape, seed=7)
    actual_gradients = torch.autograd.grad(actual, device_inputs, upstream.to(DEVICE))
    expected_gradients = torch.autograd.grad(expected, inputs, upstream)
    for gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert_close(gradient.cpu(), expected_gradient)


@each_matrix
@pytest.mark.parametrize(
    ("heads", "width", "options"),
    [(1, 35, ()), (5, 3, (-0.5, 0.6, 2**63 - 25)), (2, 8, (0.0, 0.1, 5))],
)
def test_attention_and_its_gradients(matrix, heads, width, options):
    inputs = make_inputs(matrix, heads, width)
    assert_matches_reference(attend, attend_densely, matrix, inputs, *options)


def test_large_scores_do_not_overflow():
    matrix = MATRICES["hubs"]
    values, src_scores, dst_scores = make_inputs(matrix, 2, 3)
    inputs = [values, src_scores.round() + torch.tensor([1e4, -1e4]), dst_scores.round()]
    assert_matches_reference(attend, attend_densely, matrix, inputs, 0.5)


@each_matrix
@pytest.mark.parametrize("width", [1, 36])
def test_weighted_aggregation_and_its_gradients(matrix, width):
    weights, x = noise(matrix.num_entries), noise(width, matrix.num_columns, seed=1).T
    inputs = [weights.requires_grad_(), x.requires_grad_()]
    assert_matches_reference(aggregate_weighted, aggregate_densely, matrix, inputs)
