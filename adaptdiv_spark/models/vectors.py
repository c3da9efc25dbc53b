"""32 float32 numbers that a numba kernel keeps in registers, with +, -, *, / and `total`.

Loops over arrays keep every intermediate vector in memory, which makes solving users half again as
slow. Longer vectors are padded and taken `LANES` at a time, so one kernel serves them all.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from adaptdiv_spark.kernel import instruction

LANES = 32

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)
_FLAGS = ("reassoc", "contract", "nsz")


class _VectorType(types.Type):
    pass


_vector = _VectorType("Vector")


@register_model(_VectorType)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, _VECTOR)


def padded(length: int) -> int:
    """The next multiple of `LANES`."""
    return length + -length % LANES


@instruction
def load(_typing: Any, array: Any, first: Any) -> Any:
    """The numbers of a contiguous float32 array from place `first` on, counted across rows."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=4, typ=_VECTOR)

    return (_vector(array, types.intp), emit) if array.dtype == types.float32 else None


@instruction
def store(_typing: Any, array: Any, first: Any, vector: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, *values[:2]), align=4)

    return (types.void(array, types.intp, vector), emit) if array.dtype == types.float32 else None


@instruction
def zeros(_typing: Any) -> Any:
    return _vector(), lambda *_: ir.Constant(_VECTOR, None)


@instruction
def total(_typing: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR])
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [_FLOAT(0), *values], fastmath=_FLAGS)

    return types.float32(vector), emit


def _address(context: Any, builder: Any, array: Any, value: Any, first: Any) -> Any:
    data = context.make_array(array)(context, builder, value).data
    return builder.bitcast(builder.gep(data, [first]), _VECTOR.as_pointer())


def _define(operation: Callable[[Any, Any], Any], opcode: str) -> None:
    """Between two vectors, or a number on the left and a vector."""

    @type_callable(operation)
    def typing(_context: Any) -> Any:
        return lambda left, right: right if right == _vector else None

    @lower_builtin(operation, _VectorType, _VectorType)
    @lower_builtin(operation, types.Float, _VectorType)
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (left, right), kind = values, signature.args[0]
        if kind != _vector:
            number = context.cast(builder, left, kind, types.float32)
            first = builder.insert_element(ir.Constant(_VECTOR, None), number, ir.IntType(32)(0))
            everywhere = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
            left = builder.shuffle_vector(first, first, everywhere)
        return getattr(builder, opcode)(left, right, flags=_FLAGS)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
