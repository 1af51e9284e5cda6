"""The test of rows with thousands of entries, each too rarely drawn to be tested alone."""

import numpy as np

from harness.audit.blocks import BlockTrial, StackedBlocks
from harness.audit.trial import Key, Statistics, scatter_sum
from harness.training.trainer import Trainer

NUM_SEGMENTS = 8
# The pilot bounds the weights only if it has drawn this many entries in a layer.
_MIN_PILOT_ENTRIES = 200


class HighDegreeTrial(BlockTrial):
    """Splits each hub's row, in column order, into segments, and tests each segment's sum."""

    round_size = 80
    max_tests_per_layer = 1

    def __init__(self, trainer: Trainer, location: str, alpha: float) -> None:
        super().__init__(trainer, location, alpha)
        hubs = (trainer.method.graph.degrees >= 1000).nonzero().flatten()
        self._hub_indices = np.full(self._operator.num_nodes, -1)
        self._hub_indices[hubs.cpu().numpy()] = np.arange(len(hubs))
        rows = abs(self._operator.rows(hubs).weights.to_scipy()).toarray().astype(np.float64)
        # For each hub and column, the index of its segment. Segments have about equal masses.
        quantiles = (rows.cumsum(1) - rows) / rows.sum(1, keepdims=True).clip(1e-30)
        self._segments = (NUM_SEGMENTS * quantiles).astype(int).clip(max=NUM_SEGMENTS - 1)
        self._segments += NUM_SEGMENTS * np.arange(len(hubs))[:, None]
        self._masses = np.bincount(self._segments.ravel(), rows.ravel(), NUM_SEGMENTS * len(hubs))
        self._hubs, self._entry_counts = hubs.tolist(), dict.fromkeys(self.layers, 0)

    def draw_statistics(self, draws: int) -> Statistics:
        statistics = super().draw_statistics(draws).items()
        return {key: x for key, x in statistics if self._entry_counts[key[1]] >= _MIN_PILOT_ENTRIES}

    def describe_bias(self, key: Key, column: int) -> str:
        hub_index = column // NUM_SEGMENTS
        first, last = np.flatnonzero(self._segments[hub_index] == column)[[0, -1]]
        return (
            f"layer {key[1]}: the sum of row {self._hubs[hub_index]} over columns {first} to "
            f"{last} is off by {self.tests[key].bias[column]:+.1%}"
        )

    def _summarise_layer(self, layer: int, stack: StackedBlocks, draws: int) -> Statistics:
        drawn, hub_indices = stack.signed, self._hub_indices[stack.nodes]
        self._entry_counts[layer] += drawn.nnz
        rows = np.flatnonzero(hub_indices >= 0)
        shape = draws, len(self._hubs)
        counts = scatter_sum(stack.draw_indices[rows], hub_indices[rows], np.ones(len(rows)), shape)
        masses = counts.repeat(NUM_SEGMENTS, 1) * self._masses
        entries = np.flatnonzero(hub_indices[drawn.row] >= 0)
        rows, values = drawn.row[entries], drawn.data[entries]
        segments = self._segments[hub_indices[rows], drawn.col[entries]]
        sums = scatter_sum(stack.draw_indices[rows], segments, values, masses.shape)
        return {("segment", layer): (sums - masses, masses)}
