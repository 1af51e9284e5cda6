"""Short float32 vectors for Numba, which LLVM keeps in registers.

Numba vectorises only loops over memory, so it would store a running sum at every step. A vector
may be longer than a register: LLVM splits it. Addresses are plain integers, in bytes.

Each intrinsic takes the types of its arguments, and returns its signature and its code generator.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, register_jitable, register_model

# The float32 elements in a cache line.
LINE_LANES = 16

intrinsic: Any = extending.intrinsic  # its stubs count the first argument, which callers leave out
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Vector(lanes.literal_value)(lanes), generate


@intrinsic
def load(_: Any, default: Any, address: Any, count: Any) -> Any:
    """The first `count` lanes from memory, and the others from the vector `default`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_load(builder, *arguments)

    return default(default, types.int64, types.int64), generate


@intrinsic
def store(_: Any, vector: Any, address: Any, count: Any) -> Any:
    """Writes the first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_store(builder, *arguments)

    return types.void(vector, types.int64, types.int64), generate


@intrinsic
def load_overlapped(_: Any, default: Any, address: Any, count: Any) -> Any:
    """`count` elements, in groups of LINE_LANES. A group that would pass the end is moved back.

    Only `store_overlapped` undoes that layout. It needs no mask, and a masked load waits even for
    the cache lines that it leaves out. A vector of several groups needs `count` >= LINE_LANES.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if default.lanes == LINE_LANES:
            return _emit_load(builder, *arguments)
        pointers = _emit_group_pointers(builder, default.lanes, *arguments[1:])
        groups = [builder.load(pointer, align=4) for pointer in pointers]
        while len(groups) > 1:
            lanes = _make_lane_range(0, 2 * groups[0].type.count)
            pairs = zip(groups[::2], groups[1::2], strict=True)
            groups = [builder.shuffle_vector(*pair, lanes) for pair in pairs]
        return groups[0]

    return default(default, types.int64, types.int64), generate


@intrinsic
def store_overlapped(_: Any, vector: Any, address: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if vector.lanes == LINE_LANES:
            return _emit_store(builder, *arguments)
        for index, pointer in enumerate(
            _emit_group_pointers(builder, vector.lanes, *arguments[1:])
        ):
            lanes = _make_lane_range(index * LINE_LANES, LINE_LANES)
            builder.store(builder.shuffle_vector(arguments[0], arguments[0], lanes), pointer, 4)

    return types.void(vector, types.int64, types.int64), generate


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments)

    return left(left, right), generate


@intrinsic
def add_scaled(_: Any, total: Any, vector: Any, factor_address: Any) -> Any:
    """total + vector * the float32 at `factor_address`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addend, term, address = arguments
        factor = builder.load(builder.inttoptr(address, _FLOAT.as_pointer()))
        factors = _emit_broadcast(builder, factor, total.lanes)
        return _emit_call(
            builder, f"llvm.fmuladd.v{total.lanes}f32", term.type, factors, term, addend
        )

    return total(total, vector, types.int64), generate


@intrinsic
def add_product(_: Any, total: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addend, *factors = arguments
        return _emit_call(builder, f"llvm.fmuladd.v{total.lanes}f32", addend.type, *factors, addend)

    return total(total, left, right), generate


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_sum(builder, arguments[0])

    return types.float32(vector), generate


@intrinsic
def dot(_: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_sum(builder, builder.fmul(*arguments, flags=("reassoc", "contract")))

    return types.float32(left, right), generate


@intrinsic
def get_nonzero_mask(_: Any, vector: Any) -> Any:
    """One bit for each of 64 lanes, set unless the lane is zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.fcmp_unordered("!=", arguments[0], ir.Constant(arguments[0].type, None))
        return builder.bitcast(flags, ir.IntType(64))

    return types.int64(vector), generate


@intrinsic
def scale_masked(_: Any, vector: Any, factor: Any, mask: Any) -> Any:
    """Each of 64 lanes times `factor` where its bit of `mask` is set, and zero elsewhere."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, scalar, bits = arguments
        flags = builder.bitcast(bits, ir.VectorType(ir.IntType(1), 64))
        scaled = builder.fmul(values, _emit_broadcast(builder, scalar, 64))
        return builder.select(flags, scaled, ir.Constant(values.type, None))

    return vector(vector, types.float32, types.int64), generate


@intrinsic
def count_trailing_zeros(_: Any, nonzero_bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Into the L2 cache, which allows more outstanding misses than L1. Any address is valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(2), _INT(1))

    return types.void(types.int64), generate


@register_jitable(forceinline=True)
def prefetch_range(address: int, size: int) -> None:
    """Every cache line of `size` bytes."""
    line = address & -64
    while line < address + size:
        prefetch(line)
        line += 64


@register_jitable(forceinline=True)
def compute_dot(left: Any, right: Any, width: int) -> Any:
    """The dot product of `width` elements at two addresses."""
    total, zero, j = zeros(LINE_LANES), zeros(LINE_LANES), 0
    while j + LINE_LANES <= width:  # a constant count needs no mask
        first, second = load(zero, left + 4 * j, LINE_LANES), load(zero, right + 4 * j, LINE_LANES)
        total, j = add_product(total, first, second), j + LINE_LANES
    if j < width:
        first, second = load(zero, left + 4 * j, width - j), load(zero, right + 4 * j, width - j)
        total = add_product(total, first, second)
    return sum_lanes(total)


def _emit_sum(builder: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{vector.type.count}f32"
    return _emit_call(builder, name, _FLOAT, _FLOAT(-0.0), vector, fastmath=("reassoc", "contract"))


def _emit_load(builder: Any, default: Any, address: Any, count: Any) -> Any:
    pointer = builder.inttoptr(address, default.type.as_pointer())
    mask = _emit_mask(builder, default.type.count, count)
    name = f"llvm.masked.load.v{default.type.count}f32.p0"
    return _emit_call(builder, name, default.type, pointer, _INT(4), mask, default)


def _emit_store(builder: Any, vector: Any, address: Any, count: Any) -> None:
    pointer, lanes = builder.inttoptr(address, vector.type.as_pointer()), vector.type.count
    # AVX2's masked store is slow on AMD processors, even with every lane enabled.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes))) as (full, partial):
        with full:
            builder.store(vector, pointer, align=4)
        with partial:
            name, mask = f"llvm.masked.store.v{lanes}f32.p0", _emit_mask(builder, lanes, count)
            _emit_call(builder, name, ir.VoidType(), vector, pointer, _INT(4), mask)


def _emit_group_pointers(builder: Any, lanes: int, address: Any, count: Any) -> Iterator[Any]:
    last = builder.sub(count, count.type(LINE_LANES))
    for lane in map(count.type, range(0, lanes, LINE_LANES)):
        first = builder.select(builder.icmp_signed("<", lane, last), lane, last)
        start = builder.add(address, builder.mul(first, count.type(4)))
        yield builder.inttoptr(start, ir.VectorType(_FLOAT, LINE_LANES).as_pointer())


def _make_lane_range(first: int, count: int) -> Any:
    return ir.Constant(ir.VectorType(_INT, count), list(range(first, first + count)))


def _emit_mask(builder: Any, lanes: int, count: Any) -> Any:
    limit = _emit_broadcast(builder, builder.trunc(count, _INT), lanes)
    return builder.icmp_signed("<", _make_lane_range(0, lanes), limit)


def _emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    zero = ir.Constant(ir.VectorType(value.type, lanes), None)
    lane_zero = ir.Constant(ir.VectorType(_INT, lanes), None)
    return builder.shuffle_vector(builder.insert_element(zero, value, _INT(0)), zero, lane_zero)


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, **options: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = builder.module.declare_intrinsic(name, fnty=function_type)
    return builder.call(function, arguments, **options)
