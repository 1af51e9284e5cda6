"""A step in buffers of fixed size and address, which a CUDA graph needs.

Padding rows are empty and no entry reads a padding source, so neither affects the loss or a
gradient.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from harness.kernels import Aggregation, Csr
from harness.plugin.hop import Hop
from harness.training.step import HistoryAccess, Step

# In elements. The kernels are compiled for aligned pointers.
_ALIGNMENT = 16


def get_step_lengths(step: Step) -> list[int]:
    """Return the number of input nodes, then each layer's rows and each of its matrices' nnz."""
    lengths = [step.hops[0].sources.shape[0]]
    for index, hop in enumerate(step.hops):
        lengths += hop.rows.shape[0], *(x.num_entries for x in _get_matrices(step, index))
    return lengths


class PaddedStep:
    """`step` can hold any step of the example's structure whose lengths are within `capacity`."""

    def __init__(self, example: Step, capacity: list[int]) -> None:
        self.capacity, self._device = capacity, example.targets.device
        self._constants: dict[tuple[float, torch.dtype], Tensor] = {}
        # One allocation per dtype, so that loading a step launches three kernels.
        slots = list(self._list_slots(example))
        self._buffers, views = {}, {}
        for dtype in {tensor.dtype for tensor, _, _ in slots}:
            sizes = [_align(size) for tensor, size, _ in slots if tensor.dtype == dtype]
            self._buffers[dtype] = example.targets.new_zeros(sum(sizes), dtype=dtype)
            views[dtype] = iter([self._buffers[dtype][i:] for i in accumulate(sizes, initial=0)])
        self.step = self._build_step(example, (next(views[x.dtype])[:n] for x, n, _ in slots))

    def load(self, step: Step) -> None:
        pieces: dict[torch.dtype, list[Tensor]] = {dtype: [] for dtype in self._buffers}
        for tensor, size, fill_value in self._list_slots(step):
            pieces[tensor.dtype] += tensor, fill_value.expand(_align(size) - tensor.shape[0])
        for dtype, buffer in self._buffers.items():
            torch.cat(pieces[dtype], out=buffer)

    def _list_slots(self, step: Step) -> Iterator[tuple[Tensor, int, Tensor]]:
        """Yield each tensor of the step, its padded length, and the value to pad it with."""
        capacity, zero_id = iter(self.capacity), self._get_constant(0, torch.int64)
        zero_weight = self._get_constant(0, torch.float32)
        # Transposing sorts all indices, and these then lie beyond the last row.
        invalid_index = self._get_constant(2**31 - 1, torch.int32)
        yield step.hops[0].sources, next(capacity), zero_id
        for index, hop in enumerate(step.hops):
            yield hop.rows, (num_rows := next(capacity)), zero_id
            for matrix in _get_matrices(step, index):
                yield matrix.indptr, num_rows + 1, matrix.indptr[-1:]
                yield matrix.indices, (nnz := next(capacity)), invalid_index
                yield matrix.values, nnz, zero_weight
        loss_weights, num_targets = step.loss_weights, step.targets.shape[0]
        if loss_weights is None:
            loss_weights = self._get_constant(1 / num_targets, torch.float32).expand(num_targets)
        yield loss_weights, num_rows, zero_weight

    def _build_step(self, example: Step, slots: Iterator[Tensor]) -> Step:
        sources, hops, input_weights, histories = next(slots), list[Hop](), None, {}
        for index, hop in enumerate(example.hops):
            rows, block = next(slots), None
            matrices = [
                Csr(next(slots), next(slots), next(slots), matrix.num_columns)
                for matrix in _get_matrices(example, index)
            ]
            if hop.block is not None:
                block = Aggregation(replace(matrices.pop(0), num_columns=len(sources)))
            elif matrices:
                input_weights = matrices.pop(0)
            if matrices:
                histories[index] = HistoryAccess(sources, matrices)
            hops.append(replace(hop, rows=rows, sources=sources, block=block))
            sources = rows
        return Step(example.batch, rows, next(slots), hops, input_weights, histories)

    def _get_constant(self, value: float, dtype: torch.dtype) -> Tensor:
        if (value, dtype) not in self._constants:
            self._constants[value, dtype] = torch.full([1], value, dtype=dtype, device=self._device)
        return self._constants[value, dtype]


def _get_matrices(step: Step, index: int) -> list[Csr]:
    """Return layer `index`'s block, if it has one, and then its history terms."""
    block, access = step.hops[index].block, step.histories.get(index)
    weights = block.matrix if block else None if index else step.input_weights
    return [*([weights] if weights else []), *(access.terms if access else ())]


def _align(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
