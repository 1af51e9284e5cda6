"""Definition and launch of Triton kernels, and the index arithmetic that they share."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Elements per program, in the kernels that process a flat array.
BLOCK_SIZE = tl.constexpr(512)
# Four float32 values make one 128-bit load, whose address must be a multiple of 16 bytes.
MAX_VECTOR_SIZE = 4
# Explicit, since the default differs between Triton releases.
COMPILE_OPTIONS = {"enable_fp_fusion": True}


class Kernel:
    """A Triton kernel with at most two binaries, so that `load` can compile all of them.

    By default Triton compiles a binary for each combination of argument alignments, which would
    happen during a timed run. Here only the parameters in `aligned` (pointers and row widths) are
    specialised, and all at once. A kernel that has any ends in the constexpr `vector_size`, which
    `launch` supplies, and passes each width through `hint_multiple`.
    """

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...] = ()) -> None:
        parameters = inspect.signature(function).parameters
        self.aligned_indices = [list(parameters).index(name) for name in aligned]
        runtime_names = [name for name in parameters if name != "vector_size"]
        self.variants = {1: triton.jit(function, do_not_specialize=runtime_names)}
        if aligned:
            pointers = {name for name in aligned if parameters[name].annotation is tl.tensor}
            others = [name for name in runtime_names if name not in pointers]
            self.variants[MAX_VECTOR_SIZE] = triton.jit(function, do_not_specialize=others)

    def select_variant(self, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """Return the JIT function for `arguments`, and its complete argument list."""
        if not self.aligned_indices:
            return self.variants[1], arguments
        is_aligned = all(_is_aligned(arguments[index]) for index in self.aligned_indices)
        vector_size = MAX_VECTOR_SIZE if is_aligned else 1
        return self.variants[vector_size], (*arguments, vector_size)

    def launch(self, num_programs: int, *arguments: Any) -> None:
        """Launch on the current stream. Tensors must be contiguous, with the dtypes of `load`."""
        if num_programs:
            function, arguments = self.select_variant(arguments)
            function[(num_programs,)](*arguments, **COMPILE_OPTIONS)


def define_kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Return a decorator that makes a `Kernel`, vectorised over the `aligned` parameters."""
    return partial(Kernel, aligned=aligned)


def _is_aligned(argument: Tensor | int) -> bool:
    if isinstance(argument, Tensor):
        return argument.data_ptr() % 16 == 0
    return argument % MAX_VECTOR_SIZE == 0


def count_blocks(size: int, block_size: Any = BLOCK_SIZE) -> int:
    return -(-size // block_size.value)


def require_dense(x: Tensor) -> Tensor:
    """Return `x` as a contiguous tensor. A plugin's layer may pass any dtype and layout."""
    if x.dtype != torch.float32:
        raise TypeError(f"the kernels take float32, not {x.dtype}")
    return x.contiguous()


@triton.jit
def hint_multiple(size: tl.tensor, divisor: tl.constexpr) -> tl.tensor:
    """Return `size`, in a form that proves it a multiple of `divisor` to the compiler.

    `tl.multiple_of` has no effect on a kernel's parameter, and Triton's own specialisation covers
    only multiples of 16.
    """
    return size // divisor * divisor


@triton.jit
def get_block_indices(block_size: tl.constexpr) -> tl.tensor:
    """Return this program's int64 indices into a flat array."""
    return tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)


@triton.jit
def get_tile(width: tl.tensor, tile_rows: tl.constexpr, tile_columns: tl.constexpr) -> Any:
    """Return the first row and the column indices of this program's tile of a dense matrix."""
    program = tl.program_id(0).to(tl.int64)
    tiles_per_row = (width + tile_columns - 1) // tile_columns
    first_column = program % tiles_per_row * tile_columns
    return program // tiles_per_row * tile_rows, first_column + tl.arange(0, tile_columns)


@triton.jit
def find_rows(entry: tl.tensor, indptr: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    """Binary-search the row of each entry. One thread per entry balances skewed degrees."""
    low, remaining = entry * 0, num_rows.to(tl.int64)
    while remaining > 1:
        half = remaining // 2
        low = tl.where(tl.load(indptr + low + half) <= entry, low + half, low)
        remaining -= half
    return low
