from copy import deepcopy

import pytest
import torch
from torch import nn

from harness.kernels.autograd import apply_dropout
from harness.kernels.normalisation import apply_norm_relu_dropout
from tests.graphs import noise


@pytest.mark.parametrize("norm_class", [nn.LayerNorm, nn.BatchNorm1d])
@pytest.mark.parametrize(("row_count", "width"), [(5, 3), (300, 64), (513, 77)])
@pytest.mark.parametrize(("rate", "offset"), [(0.0, 0.0), (0.4, 100.0)])
def test_the_fused_kernel_matches_torch(norm_class, row_count, width, rate, offset):
    norm, ids = norm_class(width), 7 * torch.arange(row_count)
    norm.weight.data, norm.bias.data = noise(width, seed=1), noise(width, seed=2)
    reference, x = deepcopy(norm).double(), (noise(width, row_count).T + offset).requires_grad_()
    actual = apply_norm_relu_dropout(norm, x, ids, rate, 9, False)
    expected = reference(x.double()).relu() * apply_dropout(torch.ones_like(x), ids, rate, 9)
    upstream = noise(row_count, width, seed=3)
    results = [
        [y, *torch.autograd.grad(y, [x, *module.parameters()], upstream), *module.buffers()]
        for y, module in ((actual, norm), (expected, reference))
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, check_dtype=False)
    assert torch.equal(upstream, noise(row_count, width, seed=3))
