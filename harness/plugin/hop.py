"""What a layer sees of the graph: one block in local indices, in training and in inference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.errors import PluginError
from harness.kernels import Aggregation, Csr, Rows, backend
from harness.kernels.attention import aggregate_weighted, attend, attend_projected
from harness.kernels.autograd import aggregate_maximum, apply_dropout
from harness.kernels.dense import AGGREGATION_COST
from harness.plugin.features import multiply_rows
from harness.plugin.rng import Rng


class BlockSize(NamedTuple):
    """The size of one layer's aggregation."""

    num_rows: int
    nnz: int
    num_sources: int

    def estimate_costs(self, in_width: int, out_width: int) -> tuple[int, int]:
        """Return the multiply-adds of P (h W) and of (P h) W."""
        product = in_width * out_width
        return (
            self.num_sources * product + AGGREGATION_COST * self.nnz * out_width,
            self.num_rows * product + AGGREGATION_COST * self.nnz * in_width,
        )

    def should_project_first(self, in_width: int, out_width: int) -> bool:
        project_first, aggregate_first = self.estimate_costs(in_width, out_width)
        return project_first < aggregate_first


class LearnedAggregation(Aggregation):
    """An aggregation that also passes a gradient to its weights, `learned_values`."""

    def __init__(self, matrix: Csr, learned_values: Tensor) -> None:
        super().__init__(matrix)
        self.learned_values = learned_values

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(len(x), x.shape[1:].numel())
        output = aggregate_weighted(self.matrix, self.learned_values, rows)
        output = output if x.ndim == 2 else output.view(len(output), *x.shape[1:])
        return output if bias is None else output + bias


@dataclass(frozen=True, eq=False)
class Hop:
    """A layer gets `h` with one row per source node, and returns one row for each of `rows`.

    Attributes:
        rows, sources: Global node ids. Unless the layer sets `reads_self = False`, `rows` are
            the first of `sources`.
        block: The weights over the rows of `h`. None for a layer that does not aggregate.
        sampled_block: Where `block` includes entries that read history, the other entries.
        initial: For a layer with `reads_initial`, the input layer's output for `rows`.
        rng: The stream for dropout. None in evaluation.
    """

    rows: Tensor
    sources: Tensor
    block: Aggregation | None = None
    sampled_block: Aggregation | None = None
    rows_lead_sources: bool = True
    initial: Tensor | None = None
    dropout_rate: float = 0.0
    rng: Rng | None = None

    def aggregate(self, h: Rows, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        """Return the block's estimate of P h, or of P h W + b, multiplied in the cheaper order."""
        block = self._get_block()
        if isinstance(h, Csr) and weight is None:
            if isinstance(block, LearnedAggregation):
                return block(h.to_dense())
            return backend(h.device).multiply_csr(block.matrix, h)
        if weight is None:
            return block(h, bias)  # type: ignore[arg-type]
        if isinstance(h, Csr) or self.size.should_project_first(*weight.shape):
            return block(multiply_rows(h, weight), bias)
        return multiply_rows(block(h), weight, bias)

    def sampled(self, h: Tensor) -> Tensor:
        """Return weights @ h, without the entries that read history."""
        return (self.sampled_block or self._get_block())(h)

    def maximum(self, h: Tensor) -> Tensor:
        """Return the elementwise maximum over each row's entries, or 0 if it has none."""
        return aggregate_maximum(self._get_block().matrix, h)

    def aggregate_weighted(self, h: Tensor, edge_weights: Tensor) -> Tensor:
        """Aggregate with one differentiable weight per entry, in the order of `entries()`."""
        return aggregate_weighted(self._get_block().matrix, edge_weights, h)

    def attend(
        self,
        values: Rows,
        src_scores: Tensor,
        dst_scores: Tensor,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        self_loops: bool = False,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Average `values` by softmax(leaky_relu(src_score + dst_score)) over each row's entries.

        The shapes are (sources, heads, width), (sources, heads) and (rows, heads). `dropout`
        applies to the attention coefficients, in training only. With a `weight` of shape
        (in_width, heads, width), `values` is the input h, and stands for h W. `bias` is
        (heads, width).
        """
        matrix = self._get_block().matrix
        if self_loops:
            self._check_rows_lead_sources(values)
            matrix = matrix.add_identity()
        rate, key = (dropout, self.rng.key()) if dropout and self.rng else (0.0, 0)
        arguments = src_scores, dst_scores, negative_slope, rate, key
        if weight is not None:
            return attend_projected(matrix, values, weight, bias, *arguments)
        output = attend(matrix, values, *arguments)  # type: ignore[arg-type]
        return output if bias is None else output + bias

    def own(self, h: Any) -> Any:
        """Return the rows' own inputs, h[:len(rows)]."""
        self._check_rows_lead_sources(h)
        if isinstance(h, Csr):
            return backend(h.device).take_rows(h, torch.arange(len(self.rows), device=h.device))
        return h[: len(self.rows)]

    def per_node(self, function: Callable[[Any], Tensor], h: Rows) -> Tensor:
        """Return function(h)."""
        return function(h)

    def dropout(self, x: Any) -> Any:
        """Apply this layer's dropout to a matrix with one row for each of `rows`."""
        return drop_rows(x, self.rows, self.dropout_rate, self.rng)

    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each entry's index in `rows`, its source's index in h, and its weight."""
        matrix = (block := self._get_block()).matrix
        values = block.learned_values if isinstance(block, LearnedAggregation) else matrix.values
        return matrix.entry_rows(), matrix.indices.long(), values.clone()

    def bipartite(self, h: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Return the arguments of a PyG layer: (sources' inputs, rows' inputs), and edge_index."""
        matrix = self._get_block().matrix
        return (h, self.own(h)), torch.stack([matrix.indices.long(), matrix.entry_rows()])

    @property
    def lengths(self) -> Tensor:
        """The number of entries in each row, without those that read history."""
        return (self.sampled_block or self._get_block()).matrix.indptr.diff()

    @property
    def size(self) -> BlockSize:
        nnz = 0 if self.block is None else self.block.matrix.num_entries
        return BlockSize(self.rows.shape[0], nnz, self.sources.shape[0])

    def _get_block(self) -> Aggregation:
        if self.block is None:
            raise PluginError("a layer that sets `aggregates = False` has no block")
        return self.block

    def _check_rows_lead_sources(self, h: Rows) -> None:
        if not self.rows_lead_sources:
            raise PluginError("a layer that sets `reads_self = False` cannot read its own rows")
        if h.shape[0] != len(self.sources):
            raise PluginError(f"expected one row per source, {len(self.sources)}, got {h.shape[0]}")


def drop_rows(x: Any, ids: Tensor, rate: float, rng: Rng | None) -> Any:
    """Apply dropout to dense or sparse rows. The mask depends on node ids, not on row order."""
    if rate == 0 or rng is None:
        return x
    if isinstance(x, Tensor):
        return apply_dropout(x, ids, rate, rng.key())
    if x.shape[0] != len(ids):
        raise PluginError(f"expected a matrix with {len(ids)} rows, got shape {x.shape}")
    return backend(x.device).drop_entries(x, ids, rate, rng.key())
