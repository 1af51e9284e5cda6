import pytest
from torch import nn

from tests.gpu.device import DEVICE
from tests.kernels.normalisation_reference import assert_matches_torch


@pytest.mark.parametrize("norm_class", [nn.LayerNorm, nn.BatchNorm1d])
@pytest.mark.parametrize(
    ("row_count", "width", "rate", "offset"), [(5, 3, 0.0, 0.0), (33, 72, 0.4, 100.0)]
)
def test_the_fused_kernel_matches_torch(norm_class, row_count, width, rate, offset):
    assert_matches_torch(norm_class, row_count, width, rate, offset, DEVICE)
