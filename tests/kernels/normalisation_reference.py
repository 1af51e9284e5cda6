"""The fused norm, ReLU and dropout against torch's modules in float64, on any device."""

from copy import deepcopy

import torch
from torch import nn

from harness.kernels.autograd import apply_dropout
from harness.kernels.normalisation import apply_norm_relu_dropout
from tests.graphs import CPU, noise


def assert_matches_torch(norm_class, row_count, width, rate, offset, device=CPU):
    reference, ids = norm_class(width), 7 * torch.arange(row_count)
    reference.weight.data, reference.bias.data = noise(width, seed=1), noise(width, seed=2)
    norm, x = deepcopy(reference).to(device), noise(width, row_count).T + offset
    inputs = x.to(device, copy=True).requires_grad_(), x.double().requires_grad_()
    actual = apply_norm_relu_dropout(norm, inputs[0], ids.to(device), rate, 9, False)
    mask = apply_dropout(torch.ones_like(x), ids, rate, 9)
    expected = reference.double()(inputs[1]).relu() * mask
    results = []
    for y, x, module in zip((actual, expected), inputs, (norm, reference), strict=True):
        upstream = noise(row_count, width, seed=3).to(y.device)
        gradients = torch.autograd.grad(y, [x, *module.parameters()], upstream)
        results.append([tensor.detach().cpu() for tensor in (y, *gradients, *module.buffers())])
        assert torch.equal(upstream.cpu(), noise(row_count, width, seed=3))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, check_dtype=False)


def load_normalisation(device):
    """Launches every variant of every kernel."""
    ids = torch.arange(2, device=device)
    with torch.inference_mode(False), torch.enable_grad():
        for width in (1, 4):  # Triton has a second binary for multiples of four
            x, norm = torch.ones(2, width, device=device), nn.BatchNorm1d(width, device=device)
            apply_norm_relu_dropout(norm, x, ids, 0.5, 0, False).sum().backward()
