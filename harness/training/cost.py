"""Costs in multiply-adds. Decisions that affect scores use them, since a clock would vary."""

from collections.abc import Sequence

from harness.data.feature_store import FeatureStore
from harness.kernels import Csr
from harness.kernels.dense import AGGREGATION_COST
from harness.nn.model import Model
from harness.plugin.hop import BlockSize

# What a training step and a validation cost besides their arithmetic.
STEP_OVERHEAD, VALIDATION_OVERHEAD = 5 * 10**7, 10**7
# A step's forward and backward passes, in forward passes.
PASSES_PER_STEP = 3


def estimate_forward_cost(model: Model, features: FeatureStore, sizes: Sequence[BlockSize]) -> int:
    widths = [layer.in_width for layer in model.layers]
    if isinstance(matrix := features.matrix, Csr) and model.layers[0].takes_sparse:
        widths[0] = AGGREGATION_COST * matrix.num_entries // features.num_rows
    return sum(
        min(size.estimate_costs(width, layer.out_width))
        for size, width, layer in zip(sizes, widths, model.layers, strict=True)
    )
