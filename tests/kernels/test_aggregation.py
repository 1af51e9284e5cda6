import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.kernels import Aggregation, Csr, backend
from harness.kernels.autograd import aggregate_maximum
from harness.kernels.cpu import aggregation, gathering, tiling
from tests.graphs import CPU, assert_close, assert_same_function, dense, matrices, noise, widths

kernels = backend(CPU)


@given(matrices(), widths)
def test_sum_and_its_gradient_match_a_dense_product(matrix, width):
    x = noise(width, matrix.num_columns).requires_grad_()  # transposed, so not contiguous
    assert_same_function(Aggregation(matrix)(x.T), dense(matrix) @ x.T, [x])


@pytest.mark.parametrize("x_requires_grad", [False, True])
@given(matrices(), widths, st.booleans())
def test_a_bias_is_added_last_and_gets_its_gradient(x_requires_grad, matrix, width, is_broadcast):
    x = noise(matrix.num_columns, width).requires_grad_(x_requires_grad)
    bias = noise(1 if is_broadcast else width, seed=1).requires_grad_()
    actual, expected = Aggregation(matrix)(x, bias), Aggregation(matrix)(x) + bias
    assert torch.equal(actual, expected)
    assert_same_function(actual, expected, [x, bias] if x_requires_grad else [bias])


@given(matrices(), widths)
def test_maximum_and_its_gradient_match_a_masked_maximum(matrix, width):
    x = (noise(matrix.num_columns, width) - 1).requires_grad_()
    present = dense(matrix.with_values(torch.ones(matrix.num_entries))) > 0
    largest = x.where(present[:, :, None], -torch.inf).amax(1)
    assert_same_function(
        aggregate_maximum(matrix, x), largest.where(present.any(1)[:, None], 0), [x]
    )


@given(matrices())
def test_sparse_algebra_matches_dense(matrix):
    a, transposed = dense(matrix), kernels.transpose(matrix)
    assert_close(dense(transposed), a.T)
    assert_close(dense(kernels.multiply_csr(matrix, transposed)), a @ a.T)
    assert_close(dense(matrix.plus(matrix)), 2 * a)
    assert_close(matrix.to_dense(), a)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_sum_propagates_nan_and_infinity(value):
    row = Csr.from_scipy([[1.0] * 5], CPU)
    for position in range(5):
        x = torch.ones(5, 1).index_fill_(0, torch.tensor(position), value)
        assert not Aggregation(row)(x).isfinite()


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("width", [1, 16, 17, 47, 64, 65, 100, 128, 129, 256, 602])
def test_sums_on_the_paths_for_large_inputs_match_scipy(monkeypatch, width, is_tiled):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(gathering, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(aggregation, "should_tile", lambda matrix, x: is_tiled)
    monkeypatch.setattr(tiling, "BAND_BITS", 5)
    rng = np.random.default_rng(0)
    indptr = np.cumsum([0, 0, 900, *rng.integers(0, 30, 60), 0])
    entries = rng.normal(size=indptr[-1]).astype(np.float32), rng.integers(0, 96, indptr[-1])
    reference, x = scipy.sparse.csr_array((*entries, indptr), (63, 96)), noise(96, width)
    values, columns = map(torch.from_numpy, entries)
    matrix, bias = Csr(torch.from_numpy(indptr), columns.int(), values, 96), noise(width, seed=1)
    actual = kernels.aggregate(matrix, x)
    assert torch.equal(kernels.aggregate(matrix, x, bias), actual + bias)
    expected = torch.from_numpy(reference @ x.double().numpy()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=5e-4)
