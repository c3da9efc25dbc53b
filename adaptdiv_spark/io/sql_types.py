"""Spark's rules for mixing and converting types, on Arrow arrays."""

import functools

import pyarrow as pa
import pyarrow.compute as pc

_MOST_DIGITS = 38
_DIGITS_OF_INTEGERS = {8: 3, 16: 5, 32: 10, 64: 20}


class Unsupported(Exception):
    """Only Spark can say what the expression gives for these columns."""


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """As Spark's CAST. Where the two could differ, it raises `Unsupported` or an Arrow error."""
    own = values.type
    if own == kind or own == pa.null():
        return values.cast(kind)
    if pa.types.is_decimal(own) and pa.types.is_floating(kind):
        return values.cast(pa.string()).cast(kind)  # Arrow's direct cast can miss the last bit
    if is_number(own) and pa.types.is_integer(kind):
        return (values if pa.types.is_integer(own) else pc.trunc(values)).cast(kind)
    if pa.types.is_floating(own) and kind == pa.string():
        raise Unsupported("It writes a fraction as text")
    if pa.types.is_timestamp(own) and kind == pa.string():
        raise Unsupported("It writes a time as text")
    if own == pa.string() and kind == pa.date32():
        values = values.cast(pa.timestamp("us"))
    if pa.types.is_temporal(values.type) != pa.types.is_temporal(kind) and pa.string() not in (
        own,
        kind,
    ):
        raise Unsupported(f"It turns {own} into {kind}")
    return values.cast(kind, safe=not (is_number(own) or pa.types.is_temporal(values.type)))


def unify(*arrays: pa.Array) -> list[pa.Array]:
    """The arrays in the type in which Spark compares them, or chooses among them."""
    kind = functools.reduce(_wider, (array.type for array in arrays))
    # Arrow has few functions for its null type, and any other serves where all cells are null.
    return [cast(array, pa.bool_() if kind == pa.null() else kind) for array in arrays]


def decimal_arithmetic(operation: str, left: pa.Array, right: pa.Array) -> pa.Array:
    """`add`, `subtract`, `multiply` or `divide`, rounded to the digits that Spark keeps."""
    (whole, scale), (other_whole, other_scale) = _digits(left.type), _digits(right.type)
    working_scale = scale
    if operation == "divide":
        kept = whole + other_scale, max(6, scale + other_whole + other_scale + 1)
        working_scale = max(scale, 6)  # so that Arrow's quotient has a digit to round on
        working_scale += other_scale
    elif operation == "multiply":
        kept = whole + other_whole + 1, scale + other_scale
    else:
        kept = max(whole, other_whole) + 1, max(scale, other_scale)
    if sum(kept) > _MOST_DIGITS:
        fewer = max(_MOST_DIGITS - kept[0], min(kept[1], 6))
        kept = _MOST_DIGITS - fewer, fewer
    exact = getattr(pc, operation)(
        left.cast(pa.decimal256(whole + working_scale, working_scale)),
        right.cast(pa.decimal256(other_whole + other_scale, other_scale)),
    )
    rounded = pc.round(exact, kept[1], "half_towards_infinity")
    return rounded.cast(pa.decimal128(sum(kept), kept[1]))


def _wider(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if left == right or right == pa.null():
        return left
    if left == pa.null():
        return right
    if pa.string() in (left, right):
        other = right if left == pa.string() else left
        if not is_number(other):
            return other
        return pa.int64() if pa.types.is_integer(other) else pa.float64()
    if pa.types.is_temporal(left) and pa.types.is_temporal(right):
        return pa.timestamp("us")
    if not (is_number(left) and is_number(right)):
        raise Unsupported(f"It mixes {left} with {right}")
    if pa.types.is_floating(left) or pa.types.is_floating(right):
        return pa.float64()
    if pa.types.is_integer(left) and pa.types.is_integer(right):
        return left if left.bit_width > right.bit_width else right
    whole, scale = map(max, _digits(left), _digits(right))
    scale = min(scale, _MOST_DIGITS - whole)
    return pa.decimal128(whole + scale, scale)


def _digits(kind: pa.DataType) -> tuple[int, int]:
    """How many a decimal or an integer has before the point, and after it."""
    if pa.types.is_integer(kind):
        return _DIGITS_OF_INTEGERS[kind.bit_width], 0
    return kind.precision - kind.scale, kind.scale
