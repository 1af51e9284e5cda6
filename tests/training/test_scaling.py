from typing import get_args

import numpy as np
import pytest
import scipy.sparse
from sklearn.preprocessing import StandardScaler, maxabs_scale, normalize

from harness.training.protocol import Scaling
from harness.training.scaling import fit_scaler
from tests.trainers import create_dataset, create_trainer

X = np.random.default_rng(0).normal(3, 2, (20, 4)).astype(np.float32)


@pytest.mark.parametrize(("scaling", "norm"), [("row-sum", "l1"), ("row-length", "l2")])
def test_rows_are_scaled_like_scikit_learn(scaling, norm):
    sparse, expected = scipy.sparse.csr_array(X - 3), pytest.approx(normalize(X - 3, norm), 1e-5)
    assert fit_scaler(X, scaling)(X - 3) == expected
    assert fit_scaler(sparse, scaling)(sparse).toarray() == expected


def test_unit_scaling_evens_out_the_columns_and_then_the_rows():
    sparse, expected = scipy.sparse.csr_array(X), normalize(maxabs_scale(X))
    assert fit_scaler(X, "unit")(X) == pytest.approx(expected, 1e-5)
    assert fit_scaler(sparse, "unit")(sparse).toarray() == pytest.approx(expected, 1e-5)


def test_standardising_uses_the_fitted_rows_only():
    expected = StandardScaler().fit(X[:9]).transform(X)
    assert fit_scaler(X[:9], "standard")(X) == pytest.approx(expected, abs=1e-5)


def test_sparse_columns_are_scaled_without_centring():
    sparse = scipy.sparse.csr_array(X * (X > 4))
    scaled = fit_scaler(sparse, "standard")(sparse)
    assert scaled.nnz == sparse.nnz
    assert (scaled.toarray() ** 2).mean(0) == pytest.approx(1)


@pytest.mark.parametrize("scaling", get_args(Scaling))
@pytest.mark.parametrize("inductive", [False, True])
@pytest.mark.parametrize(
    "x", [[[0, 0], [1, -1]] * 2, [[0.1, 0], [0.1, 1]] * 2, np.eye(4, 30, -1), np.zeros((4, 2))]
)
def test_zero_rows_and_constant_columns_stay_finite_and_stored_as_they_were(scaling, inductive, x):
    dataset = create_dataset([(0, 1)], 4, x=np.array(x, float))
    before = {name: array.copy() for name, array in dataset.arrays().items()}
    task = create_trainer("gcn", dataset, inductive, scaling=scaling).task
    assert np.abs(task.full_view.x.to_numpy()).max() < 100
    np.testing.assert_equal(dataset.arrays(), before)
