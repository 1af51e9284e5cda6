"""Differentiable dense products."""

import pytest
import torch

from harness.errors import PluginError
from harness.kernels.autograd import apply_dropout, apply_relu_dropout, split_leading_rows
from harness.kernels.cpu import products
from harness.kernels.dense import accumulate_product, affine, route_products, set_bfloat16


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    """They are right on any processor, though faster only with AVX-512."""
    monkeypatch.setattr(products, "MAX_DENSE_WIDTH", torch.inf)
    monkeypatch.setattr(products, "MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # ranges of unequal size
    torch.manual_seed(0)


def create_matrix(rows, width, density=1.0):
    return torch.randn(rows, width) * (torch.rand(rows, width) < density)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=5e-4)


def test_gradients_survive_the_reuse_of_memory():
    ids, x = torch.arange(90), create_matrix(90, 33)
    weights = [
        create_matrix(*shape).requires_grad_() for shape in [(33, 70), (1, 70), (70, 5), (70, 5)]
    ]
    first, bias, second, own = weights
    h = apply_relu_dropout(affine(x, first, bias[0]), ids, 0.5, 7, True, True)
    h, leading = split_leading_rows(h, 20)
    actual = accumulate_product(leading, own, affine(h, second)[70:].clone()).square().mean()
    h = (x @ first + bias).relu() * apply_dropout(torch.ones(90, 70), ids, 0.5, 7)
    expected = (h[:20] @ own + h[70:] @ second).square().mean()
    for pair in zip(
        *(torch.autograd.grad(loss, weights) for loss in (actual, expected)), strict=True
    ):
        assert_close(*pair)


def test_bfloat16_rounds_products_but_not_weights():
    x, weight = create_matrix(50, 40), create_matrix(40, 30).requires_grad_()
    set_bfloat16(True)
    try:
        actual = affine(x, weight)
    finally:
        set_bfloat16(False)
    actual.sum().backward()
    assert actual.dtype == weight.grad.dtype == torch.float32
    assert 1e-4 < (actual - x @ weight).norm() / actual.norm() < 1e-2


def test_a_start_that_is_not_contiguous_is_still_added():
    x, weight, start = create_matrix(50, 40), create_matrix(40, 30), create_matrix(30, 50).T
    assert_close(affine(x, weight, start.clone()), x @ weight + start)


def test_affine_leaves_a_view_that_is_its_start_unchanged():
    h, weight, p = create_matrix(6, 4).requires_grad_(), create_matrix(4, 4), create_matrix(3, 6)
    actual, expected = affine(p @ h, weight, h[:3]), h[:3] + p @ h @ weight
    assert_close(*(torch.autograd.grad(z.square().sum(), h)[0] for z in (actual, expected)))


@pytest.mark.parametrize(
    "multiply",
    [lambda x, w: torch.nn.functional.linear(x, w.T), torch.mm, torch.matmul, lambda x, w: x @ w],
)
def test_torchs_products_run_on_the_same_kernel_as_affine(multiply):
    x, weight = create_matrix(2**10, 64, 0.2), create_matrix(64, 32).requires_grad_()
    with route_products(x):
        actual = multiply(x, weight)
    assert type(actual.grad_fn) is type(affine(x, weight).grad_fn) is not type((x @ weight).grad_fn)
    assert torch.equal(actual, affine(x, weight))


def test_weights_that_do_not_fit_are_refused():
    with pytest.raises(PluginError, match="cannot multiply"):
        affine(create_matrix(4, 5), create_matrix(6, 2))
