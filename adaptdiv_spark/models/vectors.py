"""A float32 vector for numba kernels that lives in registers, with +, -, *, / and `dot`.

Loops over arrays keep every intermediate vector in memory, which makes a least squares step several
times slower. The length is part of the type: pass it as a tuple of that length, a `Width`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from adaptdiv_spark.kernel import instruction

Width = tuple[int, ...]

_FLOAT = ir.FloatType()
_FLAGS = ("reassoc", "contract", "nsz")


class Vector(types.Type):
    def __init__(self, length: int) -> None:
        self.lanes = ir.VectorType(_FLOAT, length)
        super().__init__(f"Vector{length}")


@register_model(Vector)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.lanes)


@instruction
def load(_typing: Any, array: Any, width: Any) -> Any:
    """The first numbers of a contiguous float32 array."""
    vector = Vector(len(width))

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address = _address(context, builder, array, values[0], vector)
        return builder.load(address, align=4, typ=vector.lanes)

    return (vector(array, width), emit) if array.dtype == types.float32 else None


@instruction
def store(_typing: Any, array: Any, vector: Any) -> Any:
    """Write over the first numbers of a contiguous float32 array."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store(values[1], _address(context, builder, array, values[0], vector), align=4)

    return (types.void(array, vector), emit) if array.dtype == types.float32 else None


@instruction
def zeros(_typing: Any, width: Any) -> Any:
    vector = Vector(len(width))
    return vector(width), lambda *_: ir.Constant(vector.lanes, None)


@instruction
def dot(_typing: Any, left: Any, right: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{left.lanes.count}f32"
        kind = ir.FunctionType(_FLOAT, [_FLOAT, left.lanes])
        total = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(
            total, [_FLOAT(0), builder.fmul(*values, flags=_FLAGS)], fastmath=_FLAGS
        )

    return types.float32(left, right), emit


def _address(context: Any, builder: Any, array: Any, value: Any, vector: Vector) -> Any:
    data = context.make_array(array)(context, builder, value).data
    return builder.bitcast(data, vector.lanes.as_pointer())


def _define(operation: Callable[[Any, Any], Any], opcode: str) -> None:
    """Between two vectors, or a number on the left and a vector."""

    @type_callable(operation)
    def typing(_context: Any) -> Any:
        return lambda left, right: right if isinstance(right, Vector) else None

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, types.Float, Vector)
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (left, right), (kind, vector) = values, signature.args
        if kind != vector:
            number = context.cast(builder, left, kind, types.float32)
            first = builder.insert_element(
                ir.Constant(vector.lanes, None), number, ir.IntType(32)(0)
            )
            everywhere = ir.Constant(ir.VectorType(ir.IntType(32), vector.lanes.count), None)
            left = builder.shuffle_vector(first, first, everywhere)
        return getattr(builder, opcode)(left, right, flags=_FLAGS)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
