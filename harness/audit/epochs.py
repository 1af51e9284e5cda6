"""The test of whole epochs: the blocks of every batch, and each node's weight in the loss."""

import numpy as np
import torch

from harness.audit.blocks import BlockTrial, DrawnBatches, StackedBlocks
from harness.audit.trial import Key, Statistics, scatter_sum
from harness.training.trainer import Trainer

# Batches from this index on share one statistic. The last batch has the one after it.
_MAX_BATCH_INDEX = 15
_BATCHES_PER_ROUND = 600


class EpochTrial(BlockTrial):
    """Also tests each batch's sum by its index in the epoch, and the loss weights.

    A step's loss is unbiased if each of the n training nodes has the expected weight 1 / n.
    """

    batches_per_draw = None
    max_tests_per_layer = 5

    def __init__(self, trainer: Trainer, location: str, alpha: float) -> None:
        super().__init__(trainer, location, alpha)
        num_batches = max(len(list(self.iterate_batches(1))), 1)
        self.round_size = min(max(_BATCHES_PER_ROUND // num_batches, 50), self.round_size)
        self._train = trainer.method.train.cpu().numpy()
        self._batch_columns = np.zeros(0, dtype=int)

    def describe_bias(self, key: Key, column: int) -> str:
        bias = self.tests[key].bias[column]
        if key[0] == "loss":
            expected = 1 / len(self._train)
            return (
                f"the loss: node {self._train[column]} has a mean weight of "
                f"{expected * (1 + bias):.4g} where the full batch has {expected:.4g} ({bias:+.1%})"
            )
        if key[0] != "batch":
            return super().describe_bias(key, column)
        batch = f"batch {column + 1}" + " and later" * (column == _MAX_BATCH_INDEX)
        batch = "the last batch" if column > _MAX_BATCH_INDEX else batch
        return f"layer {key[1]}: the sum of the block in {batch} of an epoch is off by {bias:+.1%}"

    def _summarise_batches(self, batches: DrawnBatches, draws: int) -> Statistics:
        draw_indices = np.array([draw for draw, _ in batches], dtype=int)
        indices = np.arange(len(batches)) - np.searchsorted(draw_indices, draw_indices)
        is_last = np.diff(draw_indices, append=draws) > 0
        self._batch_columns = indices.clip(max=_MAX_BATCH_INDEX)
        self._batch_columns[is_last] = _MAX_BATCH_INDEX + 1
        statistics = super()._summarise_batches(batches, draws)
        return statistics | {("loss", 0): self._summarise_loss(batches, draws)}

    def _summarise_layer(self, layer: int, stack: StackedBlocks, draws: int) -> Statistics:
        columns, shape = self._batch_columns[stack.batch_indices], (draws, _MAX_BATCH_INDEX + 2)
        masses = scatter_sum(stack.draw_indices, columns, self._row_masses[stack.nodes], shape)
        rows = stack.signed.row
        sums = scatter_sum(stack.draw_indices[rows], columns[rows], stack.signed.data, shape)
        statistics = super()._summarise_layer(layer, stack, draws)
        return statistics | {("batch", layer): (sums - masses, masses)}

    def _summarise_loss(self, batches: DrawnBatches, draws: int) -> tuple[np.ndarray, np.ndarray]:
        sums, step_counts = np.zeros((draws, self._operator.num_nodes)), np.zeros((draws, 1))
        for draw, batch in batches:
            targets = torch.as_tensor(batch.targets).cpu().numpy().astype(int)
            # Loss weights allow for the chance of an empty batch, and a plain mean does not.
            if batch.loss_weights is not None:
                np.add.at(sums[draw], targets, torch.as_tensor(batch.loss_weights).cpu().numpy())
            elif len(targets):
                np.add.at(sums[draw], targets, 1 / len(targets))
            else:
                continue
            step_counts[draw] += 1
        masses = step_counts.repeat(len(self._train), 1) / len(self._train)
        return sums[:, self._train] - masses, masses
