"""What a back end provides. Everything above this interface is the same on every device."""

from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from harness.kernels.matrix import Csr, Matrix


class Backend(Protocol):
    """Kernels trust their arguments: ids are contiguous int64 and in range.

    Every random result is a function of a 63-bit `key` and of node ids, so it depends neither on
    the order of the rows nor on the number of threads.
    """

    def set_threads(self, count: int) -> None:
        """Use this many host threads."""

    def empty_like(self, x: Tensor, rows: int) -> Tensor:
        """An uninitialised matrix as wide as x, in the memory that is fastest to read at random."""

    def release_buffers(self) -> None:
        """Free the memory that is kept for reuse, where other work could not use it."""

    def draw_uniform(self, ids: Tensor, key: int) -> Tensor:
        """One float64 in [0, 1) for each id."""

    def argsort(self, values: Tensor) -> Tensor:
        """The positions of distinct values, from the least to the greatest."""

    def searchsorted(self, ascending: Tensor, values: Tensor) -> Tensor:
        """How many of the float64 `ascending` are at most each value."""

    def take_rows(self, matrix: Matrix, rows: Tensor) -> Csr:
        """Whole rows."""

    def sample_entries(
        self, matrix: Matrix, rows: Tensor, fanout: int, replace: bool, key: int
    ) -> Csr:
        """k uniform draws from each row's d entries, scaled by d / k.

        Without replacement k = min(fanout, d). An empty row stays empty.
        """

    def restrict_columns(self, matrix: Matrix, rows: Tensor, columns: Tensor) -> Csr:
        """matrix[rows][:, columns], for distinct columns."""

    def draw_walks(
        self, matrix: Matrix, starts: Tensor, length: int, restart: float, key: int
    ) -> Tensor:
        """The `length` nodes that each uniform walk visits after its start.

        Before each step a walk goes back to its start with probability `restart`.
        """

    def relabel_columns(self, matrix: Csr, first: Tensor) -> tuple[Tensor, Csr]:
        """The distinct nodes `first`, then the other columns in use; and the matrix over them."""

    def transpose(self, matrix: Csr) -> Csr:
        """The transposed matrix."""

    def multiply_csr(self, left: Csr, right: Csr) -> Csr:
        """The sparse product."""

    def aggregate(self, matrix: Csr, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """matrix @ x + bias."""

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """x[rows]."""

    def compute_product(
        self, x: Tensor, weight: Tensor, start: Tensor | None, rounded: bool = False
    ) -> Tensor:
        """start + x @ weight. `start` is one row for all, or a matrix that takes the result.

        A `rounded` product is in bfloat16, unless zeros make float32 the faster.
        """

    def compute_transposed_product(self, x: Tensor, y: Tensor, rounded: bool = False) -> Tensor:
        """x.T @ y."""

    def aggregate_maximum(self, matrix: Csr, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's elementwise maximum of x over its columns, and where it is (0, -1 if none)."""

    def scatter_gradient(self, gradient: Tensor, sources: Tensor, rows: int) -> Tensor:
        """The gradient of `aggregate_maximum`: each element is added to its source's row."""

    def apply_dropout(self, x: Tensor, ids: Tensor, rate: float, key: int) -> Tensor:
        """Inverted dropout of the rows `ids`."""

    def apply_relu_dropout(
        self, x: Tensor, ids: Tensor, rate: float, key: int, inplace: bool
    ) -> tuple[Tensor, Tensor]:
        """ReLU and `apply_dropout`, and the signs for `mask_gradient`.

        With `inplace`, x must be contiguous.
        """

    def drop_entries(self, matrix: Csr, ids: Tensor, rate: float, key: int) -> Csr:
        """The same mask as `apply_dropout`, on a sparse matrix. Dropped entries are removed."""

    def mask_gradient(self, gradient: Tensor, signs: Tensor, scale: float, inplace: bool) -> Tensor:
        """gradient * scale where `signs` marks a non-zero output, and zero elsewhere."""


class AttentionBackend(Protocol):
    """The kernels in a back end's module `attention`, which is compiled only when it is used.

    Scores are [nodes, heads], weights [entries, heads] and x [nodes, heads, width], in float32.
    """

    def compute_softmax(
        self, matrix: Csr, src_scores: Tensor, dst_scores: Tensor, slope: float
    ) -> Tensor:
        """The softmax over each row's entries of leaky_relu(src_score + dst_score, slope)."""

    def backpropagate_softmax(
        self,
        matrix: Csr,
        src_scores: Tensor,
        dst_scores: Tensor,
        slope: float,
        probabilities: Tensor,
        gradient: Tensor,
    ) -> Tensor:
        """Turns the `gradient` of `probabilities` into that of src_score + dst_score, in place.

        Returns its sum over each row. `gradient` is contiguous.
        """

    def aggregate_heads(self, matrix: Csr, weights: Tensor, x: Tensor) -> Tensor:
        """matrix @ x for each head, with that head's `weights` as the matrix's values."""

    def backpropagate_heads(
        self, transposed: Csr, entry_ids: Tensor, weights: Tensor, x: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and of `weights`, from that of the result of `aggregate_heads`.

        The int32 `entry_ids` gives the index in `weights` of each entry of `transposed`.
        """


class NormalisationBackend(Protocol):
    """The kernels in a back end's module `normalisation`, which is compiled only when it is used.

    x is contiguous. `row_statistics` holds each row's mean and inverse deviation under layer norm,
    and has no rows under batch norm. The other vectors have one value for each column.
    """

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's mean and biased variance."""

    def normalise(
        self,
        x: Tensor,
        means: Tensor,
        scales: Tensor,
        bias: Tensor,
        eps: float,
        row_statistics: Tensor,
        ids: Tensor,
        rate: float,
        key: int,
    ) -> tuple[Tensor, Tensor]:
        """ReLU and dropout of (x - means) * scales + bias, and the signs for `backpropagate`.

        Under layer norm it first fills `row_statistics`, and standardises the rows of x.
        """

    def backpropagate(
        self,
        x: Tensor,
        means: Tensor,
        scales: Tensor,
        row_statistics: Tensor,
        signs: Tensor,
        dropout_scale: float,
        gradient: Tensor,
    ) -> Tensor:
        """Masks `gradient` in place, and under layer norm turns it into that of x.

        Returns [blocks, 2, width]: the sums, over each block of rows, of the masked gradient and
        of its product with the centred x.
        """

    def subtract_projections(
        self,
        x: Tensor,
        means: Tensor,
        scales: Tensor,
        slopes: Tensor,
        offsets: Tensor,
        gradient: Tensor,
    ) -> None:
        """gradient = (gradient - offsets - slopes * (x - means)) * scales, for batch norm."""


@cache
def backend(device: torch.device) -> Backend:
    """The kernels for a device. The first call compiles them, or loads them from disk."""
    kernels = import_module(f"harness.kernels.{device.type}")
    if device.type != "cpu":  # Numba's compile on import, and Triton's need the device
        kernels.load(device)
    return cast(Backend, kernels)
