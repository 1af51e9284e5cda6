"""The test of the blocks: is each one's mean the operator, given that the row is in the batch?"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse
import torch

from harness.audit.trial import Key, Statistics, Trial, scatter_sum
from harness.errors import PluginError
from harness.kernels import Csr, compute_indptr
from harness.plugin.block import Batch, Block, validate_block
from harness.plugin.operator import Operator
from harness.training.trainer import Trainer

# Beyond this many entries, only the sum over a whole block has any power.
MAX_DETAILED_ENTRIES = 5_000
# Weights are float32, and may be computed in another order than the operator's.
ROUNDING = 1e-4
# How many of the operator's entries are compared with blocks at once.
_CHUNK_ENTRIES = 2**21

# Each batch, with the index of its draw.
type DrawnBatches = Sequence[tuple[int, Batch]]


class StackedBlocks:
    """One layer's blocks of several batches, stacked, and the same rows of the operator."""

    def __init__(self, blocks: Sequence[Block], draws: Sequence[int], operator: Operator) -> None:
        rows = torch.cat([block.rows for block in blocks])
        row_counts = np.array([block.rows.shape[0] for block in blocks])
        indptr = torch.cat([block.weights.indptr for block in blocks]).cpu().numpy()
        lengths = torch.from_numpy(np.delete(np.diff(indptr), np.cumsum(row_counts + 1)[:-1] - 1))
        indices = torch.cat([block.weights.indices for block in blocks])
        values = torch.cat([block.weights.values for block in blocks])
        if not values.isfinite().all():
            raise PluginError("a block has a weight that is not finite")
        # For each row: its node, and the indices of its batch and of its draw.
        self.nodes = rows.cpu().numpy()
        self.batch_indices = np.repeat(np.arange(len(blocks)), row_counts)
        self.draw_indices = np.repeat(draws, row_counts)
        self.drawn = Csr(compute_indptr(lengths), indices, values, operator.num_nodes).to_scipy()
        self.drawn.sum_duplicates()
        self.drawn.eliminate_zeros()
        self.exact = operator.rows(rows).weights.to_scipy()
        # The entries drawn within the operator's, signed so that a scale error adds up even where
        # it has negative entries.
        self.signed = self.drawn.multiply(self.exact.sign()).tocoo()

    @property
    def density(self) -> float:
        """The fraction of the operator's entries that the blocks hold."""
        return self.signed.nnz / self.exact.nnz if self.exact.nnz else 1.0

    def find_deviation(self) -> str | None:
        return self._describe_first(abs(self.drawn - self.exact) > ROUNDING * abs(self.exact))

    def find_support_violation(self) -> str | None:
        if self.signed.nnz == self.drawn.nnz:
            return None
        return self._describe_first(abs(self.drawn) != abs(self.signed.tocsr()))

    def _describe_first(self, mask: scipy.sparse.csr_array) -> str | None:
        if mask.nnz == 0:
            return None
        row, column = (axis[0] for axis in mask.nonzero())
        return (
            f"entry ({self.nodes[row]}, {column}) was drawn as {self.drawn[row, column]:.4g} "
            f"where the operator has {self.exact[row, column]:.4g}"
        )


class BlockTrial(Trial):
    """Tests every entry, every row and the whole block of each layer."""

    def __init__(self, trainer: Trainer, location: str, alpha: float) -> None:
        super().__init__(trainer, location, alpha)
        self._operator = trainer.method.exact
        nnz = int(self._operator.lengths.sum())
        self._chunk_draws = max(_CHUNK_ENTRIES // max(nnz, self._operator.num_nodes), 1)
        self._row_masses = np.concatenate(list(map(_compute_row_masses, self._operator.chunks())))
        self._is_detailed = nnz + self._operator.num_nodes <= MAX_DETAILED_ENTRIES
        if self._is_detailed:
            self._dense = self._operator.to_scipy().toarray().astype(np.float64)
            self._rows, self._columns = self._dense.nonzero()
            self._entry_indices = np.zeros(self._dense.shape, dtype=np.int32)
            self._entry_indices[self._rows, self._columns] = np.arange(len(self._rows))
        else:
            self.batches_per_draw = 1

    def stack_blocks(self, batches: DrawnBatches) -> dict[int, StackedBlocks]:
        """Return the batches' blocks by layer."""
        stacks, graph, draws = {}, self.trainer.method.graph, [draw for draw, _ in batches]
        for hop, layer in enumerate(reversed(self.layers) if batches else ()):
            blocks = [validate_block(batch.blocks[hop], graph) for _, batch in batches]
            stacks[layer] = StackedBlocks(blocks, draws, self._operator)
        return stacks

    @torch.no_grad()
    def draw_statistics(self, draws: int) -> Statistics:
        sizes = [min(self._chunk_draws, draws - n) for n in range(0, draws, self._chunk_draws)]
        chunks = [self._summarise_batches(list(self.iterate_batches(n)), n) for n in sizes]
        return {
            key: (
                np.concatenate([chunk[key][0] for chunk in chunks if key in chunk]),
                np.concatenate([chunk[key][1] for chunk in chunks if key in chunk]),
            )
            for key in dict.fromkeys(key for chunk in chunks for key in chunk)
        }

    def describe_bias(self, key: Key, column: int) -> str:
        kind, layer = key
        if kind == "entry":
            return f"layer {layer}: {self._describe_entry(layer, column)}"
        statistic = f"the sum of row {column}" if kind == "row" else "the sum of the block"
        text = f"layer {layer}: {statistic} is off by {self.tests[key].bias[column]:+.1%}"
        if not self._is_detailed:
            return text
        evidence = self.tests["entry", layer].evidence
        if kind == "row":
            evidence = np.where(self._rows == column, evidence, -np.inf)
        suspect = self._describe_entry(layer, int(evidence.argmax()))
        return f"{text}, and most suspect is that {suspect}"

    def _describe_entry(self, layer: int, entry: int) -> str:
        row, column = self._rows[entry], self._columns[entry]
        exact, bias = self._dense[row, column], self.tests["entry", layer].bias[entry]
        return (
            f"entry ({row}, {column}) averages {exact * max(1 + bias, 0):.4g} "
            f"where the operator has {exact:.4g} ({bias:+.1%})"
        )

    def _summarise_batches(self, batches: DrawnBatches, draws: int) -> Statistics:
        statistics: Statistics = {}
        for layer, stack in self.stack_blocks(batches).items():
            if layer not in self.deviations and (finding := stack.find_deviation()):
                self.deviations[layer] = f"layer {layer}: {finding}"
            if finding := stack.find_support_violation():
                self.support_violation = f"layer {layer}: {finding}"
            statistics |= self._summarise_layer(layer, stack, draws)
        return statistics

    def _summarise_layer(self, layer: int, stack: StackedBlocks, draws: int) -> Statistics:
        drawn = stack.signed
        entry_draws, nodes = stack.draw_indices[drawn.row], stack.nodes[drawn.row]
        masses = np.bincount(stack.draw_indices, self._row_masses[stack.nodes], draws)[:, None]
        sums = np.bincount(entry_draws, drawn.data, draws)[:, None]
        statistics: Statistics = {("block", layer): (sums - masses, masses)}
        if self._is_detailed:
            shape, entries = (draws, len(self._dense)), self._entry_indices[nodes, drawn.col]
            counts = scatter_sum(stack.draw_indices, stack.nodes, np.ones(len(stack.nodes)), shape)
            masses = counts * self._row_masses
            sums = scatter_sum(entry_draws, nodes, drawn.data, shape)
            statistics["row", layer] = sums - masses, masses
            masses = counts[:, self._rows] * abs(self._dense[self._rows, self._columns])
            sums = scatter_sum(entry_draws, entries, drawn.data, masses.shape)
            statistics["entry", layer] = sums - masses, masses
        return statistics


def _compute_row_masses(block: Block) -> np.ndarray:
    return abs(block.weights.to_scipy()).astype(np.float64).sum(1)
