"""The CPU's dense products, against float64."""

import math
import platform

import pytest
import torch

from harness.kernels.cpu import products, target
from tests.graphs import noise

# Rows, depth and width on both sides of each block's and each tile's size.
SHAPES = [
    (1, 300, 500),
    (7, 64, 64),
    (131, 65, 17),
    (397, 257, 130),
    (200, 53, 79),
    (1001, 40, 602),
    (700, 300, 3),
]


@pytest.fixture(autouse=True)
def force_microkernels(monkeypatch):
    """They are correct on any processor and size, even where torch's BLAS is faster."""
    monkeypatch.setattr(products, "MAX_DENSE_WIDTH", math.inf)
    monkeypatch.setattr(products, "MAX_SPARSE_DENSITY", 0.6)
    monkeypatch.setattr(products, "MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # parts of unequal size
    torch.manual_seed(0)


def make_matrix(rows, width, density=1.0):
    return torch.randn(rows, width) * (torch.rand(rows, width) < density)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=5e-4)


@pytest.mark.parametrize("density", [1.0, 0.25, 0.0])
@pytest.mark.parametrize(("rows", "depth", "width"), SHAPES)
def test_products_match_float64(rows, depth, width, density):
    x, weight = make_matrix(rows, depth, density), make_matrix(depth, width)
    y, expected = make_matrix(rows, width), x.double() @ weight.double()
    assert_close(products.compute_product(x, weight, None), expected)
    assert_close(products.compute_product(x, weight, y[0]), expected + y[0])
    assert_close(products.compute_product(x, weight, y.clone()), expected + y)
    assert_close(products.compute_transposed_product(x, y), x.double().T @ y.double())
    assert_close(products.compute_transposed_product(y, x), y.double().T @ x.double())


@pytest.mark.parametrize("density", [1.0, 0.25])
@pytest.mark.parametrize("width", [17, 47, 70, 129])
def test_a_product_writes_only_its_own_rows(width, density):
    buffer = torch.ones(15, width)
    products.compute_product(make_matrix(13, 70, density), noise(70, width), buffer[1:-1])
    assert buffer[[0, -1]].eq(1).all() and buffer[1:-1].ne(1).all()


def test_skipping_zeros_propagates_nan():
    x = make_matrix(200, 100, 0.2)
    x[150, 70] = torch.nan
    assert products.compute_product(x, noise(100, 40), None).isnan().any(1).nonzero().item() == 150
    assert (
        products.compute_transposed_product(x, noise(200, 40)).isnan().any(1).nonzero().item() == 70
    )


@pytest.mark.parametrize("start_kind", [None, "row", "matrix"])
def test_chunked_bfloat16_products_stay_near_float32(monkeypatch, start_kind):
    monkeypatch.setattr(products, "BFLOAT16_CHUNK_ROWS", 16)
    x, weight, y = make_matrix(50, 40), make_matrix(40, 30), make_matrix(50, 30)
    start = {None: None, "row": y[0], "matrix": y.clone()}[start_kind]
    for expected, actual in (
        (
            x @ weight + (0 if start is None else start),
            products.compute_product(x, weight, start, True),
        ),
        (x.T @ y, products.compute_transposed_product(x, y, True)),
    ):
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 1e-2


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 processor names")
@pytest.mark.parametrize(
    ("cpu_name", "cpu_features", "expected"),
    [
        ("skylake-avx512", "", (16, 32)),
        ("skylake-avx512", "-avx512f", (8, 16)),
        ("haswell", "", (8, 16)),
        ("haswell", "+avx512f", (16, 32)),
        ("generic", "", (4, 16)),
    ],
)
def test_registers_follow_the_cpu_name_and_features(cpu_name, cpu_features, expected):
    assert target.detect_registers(cpu_name, cpu_features) == expected
