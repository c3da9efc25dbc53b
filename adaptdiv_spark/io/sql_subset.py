"""The everyday part of Spark SQL, computed with Arrow. It means what it does in Spark's ANSI mode.

Nodes are sqlglot's, and the tables at the end list them by their `key`.
"""

import functools
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.io.sql_types import Unsupported, cast, decimal_arithmetic, is_number, unify

Node = Any

COMPARISONS = {"eq", "neq", "nullsafeeq", "lt", "lte", "gt", "gte", "in", "between"}
CASTS = {
    "BOOLEAN": pa.bool_(),
    "INT": pa.int32(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "TEXT": pa.string(),
    "DATE": pa.date32(),
}
_OPERANDS = ("this", "expression", "expressions", "low", "high")
_OTHER_PARTS = {"true", "false", "ifs", "default", "to", "negate", "safe", "ignore_nulls"}


def covers(node: Node) -> bool:
    """Whether the node and all below it are in the subset."""
    if node.key == "literal":
        return True
    if node.key in ("and", "or"):  # a chain of hundreds is too deep to recurse into
        return all(map(covers, node.flatten()))
    if node.key == "column":
        return not node.table and node.this.key == "identifier"
    if node.key == "datatype":
        return node.this.name in CASTS and not node.expressions
    parts = {name for name, part in node.args.items() if part}
    known = node.key in _FUNCTIONS or node.key in _FORMS
    if not known or not parts <= {*_OPERANDS, *_OTHER_PARTS}:
        return False
    if node.key in ("trycast", "tsordstodate") and "safe" in parts:  # try_cast, to_date
        return False
    if node.key == "in" and (not node.expressions or any(map(_has_column, node.expressions))):
        return False
    if node.key in ("like", "ilike", "startswith", "endswith", "contains"):
        return node.expression.is_string and all(map(covers, node.iter_expressions()))
    # Some versions of sqlglot bind `a = b < c` and `a + b % c` otherwise than Spark does.
    tests = {*COMPARISONS, "is", "like", "ilike", "not"}
    doubtful = {"add", "sub", "mul", "div"} if node.key == "mod" else set()
    doubtful |= tests if node.key in tests - {"not"} else set()
    return all(part.key not in doubtful and covers(part) for part in node.iter_expressions())


def compute(node: Node, rows: pa.Table) -> pa.Array:
    """One value a row. Raises `ZeroDivisionError`, `Unsupported` or an error of Arrow's."""
    if node.key in _FORMS:
        values = _FORMS[node.key](node, rows)
    else:
        values = _FUNCTIONS[node.key](*(compute(part, rows) for part in operands(node)))
    return pc.invert(values) if node.args.get("negate") else values


def operands(node: Node) -> list[Node]:
    parts = [node.args.get(name) or [] for name in _OPERANDS]
    return [one for part in parts for one in (part if isinstance(part, list) else [part])]


def _has_column(node: Node) -> bool:
    return any(part.key == "column" for part in node.walk())


def _only(node: Node, rows: pa.Table, wanted: pa.Array) -> pa.Array:
    """Computed for the wanted rows alone, so that `IF(n > 0, 1 / n, 0)` divides by no zero."""
    mask = wanted.to_numpy(zero_copy_only=False)
    return compute(node, rows.filter(mask)).take(pa.array(np.cumsum(mask) - 1, mask=~mask))


def _literal(node: Node, rows: pa.Table) -> pa.Array:
    value = text = node.this
    if not node.is_string:
        value = int(text) if text.isdigit() and int(text) < 2**63 else Decimal(text)
        value = float(text) if "e" in text.lower() else value
    small = isinstance(value, int) and value < 2**31
    return pa.repeat(pa.scalar(value, pa.int32() if small else None), len(rows))


def _flags(values: pa.Array) -> pa.Array:
    return unify(values, pa.array([], pa.bool_()))[0]


def _texts(values: pa.Array) -> pa.Array:
    return cast(values, pa.string())


def _doubles(values: pa.Array) -> pa.Array:
    return cast(_numbers(values), pa.float64())


def _numbers(values: pa.Array) -> pa.Array:
    if values.type in (pa.null(), pa.string()):
        return cast(values, pa.float64())
    if not is_number(values.type):
        raise Unsupported(f"It calculates with {values.type}")
    return values


def _logic(node: Node, rows: pa.Table) -> pa.Array:
    settled_by = node.key == "or"
    result = pa.repeat(not settled_by, len(rows))
    for part in node.flatten():
        values = _only(part, rows, pc.not_equal(result, settled_by).fill_null(True))
        result = (pc.or_kleene if settled_by else pc.and_kleene)(result, _flags(values))
    return result


def _case(node: Node, rows: pa.Table) -> pa.Array:
    branches = node.args.get("ifs") or [node]
    otherwise = node.args.get("default") or node.args.get("false")
    subject = compute(node.this, rows) if node.key == "case" and node.this else None
    undecided, results = pa.repeat(True, len(rows)), []
    for branch in branches:
        test = _only(branch.this, rows, undecided)
        met = (_flags(test) if subject is None else _equal(subject, test)).fill_null(False)
        results.append(_only(branch.args["true"], rows, met))
        undecided = pc.and_not(undecided, met)
    results += [_only(otherwise, rows, undecided)] if otherwise else []
    return pc.coalesce(*unify(*results))


def _coalesce(node: Node, rows: pa.Table) -> pa.Array:
    undecided, results = pa.repeat(True, len(rows)), []
    for part in operands(node):
        results.append(_only(part, rows, undecided))
        undecided = pc.and_(undecided, results[-1].is_null())
    return pc.coalesce(*unify(*results))


def _in(node: Node, rows: pa.Table) -> pa.Array:
    one_row = pa.table({"": [0]})
    options = [compute(option, one_row) for option in node.expressions]
    # Adding 0 turns -0.0 into 0.0, which Arrow's sets tell apart.
    values, *options = (
        pc.add(array, 0.0) if pa.types.is_floating(array.type) else array
        for array in unify(compute(node.this, rows), *options)
    )
    listed = pa.concat_arrays(options)
    found = pc.is_in(values, listed, skip_nulls=True)
    return _null_where(pc.invert(found) if listed.null_count else values.is_null(), found)


def _is(node: Node, rows: pa.Table) -> pa.Array:
    return _same(compute(node.this, rows), compute(node.expression, rows))


def _cast(node: Node, rows: pa.Table) -> pa.Array:
    return cast(compute(node.this, rows), CASTS[node.args["to"].this.name])


def _matching(match: Callable[..., pa.Array], **options: bool) -> Callable[..., pa.Array]:
    return lambda node, rows: match(
        _texts(compute(node.this, rows)), node.expression.this, **options
    )


def _arithmetic(operation: str) -> Callable[..., pa.Array]:
    def calculate(node: Node, rows: pa.Table) -> pa.Array:
        left, right = (_numbers(compute(part, rows)) for part in operands(node))
        if operation in ("divide", "remainder"):
            right = _null_where(left.is_null(), right)
            if pc.any(pc.equal(_doubles(right), 0)).as_py():
                raise ZeroDivisionError
        common = unify(left, right)
        if pa.types.is_decimal(common[0].type):
            if operation == "remainder":
                raise Unsupported("It takes the remainder of a decimal")
            left, right = map(_narrowest, operands(node), (left, right))
            return decimal_arithmetic(operation, left, right)
        if operation == "divide":
            return pc.divide(*map(_doubles, common))
        if operation == "remainder":
            with np.errstate(invalid="ignore"):
                rest = np.fmod(*(array.fill_null(1).to_numpy() for array in common))
            return _null_where(right.is_null(), pa.array(rest))
        return getattr(pc, f"{operation}_checked")(*common)

    return calculate


def _narrowest(node: Node, values: pa.Array) -> pa.Array:
    """Beside a decimal, a whole literal counts with only the digits that it has."""
    if not (node.unnest().is_int and pa.types.is_integer(values.type)):
        return values
    digits = len(str(abs(node.unnest().to_py())))
    return values.cast(pa.decimal128(20)).cast(pa.decimal128(digits))


def _null_where(mask: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(mask.fill_null(False), None, values)


def _nans(values: pa.Array) -> pa.Array:
    return pc.not_equal(values, values)


def _equal(left: pa.Array, right: pa.Array) -> pa.Array:
    """In Spark, NaN equals itself."""
    left, right = unify(left, right)
    return pc.or_(pc.equal(left, right), pc.and_(_nans(left), _nans(right)))


def _less(left: pa.Array, right: pa.Array) -> pa.Array:
    """In Spark, NaN is above every number."""
    left, right = unify(left, right)
    return pc.or_(pc.less(left, right), pc.and_not(_nans(right), _nans(left)))


def _same(left: pa.Array, right: pa.Array) -> pa.Array:
    return pc.coalesce(_equal(left, right), pc.and_(left.is_null(), right.is_null()))


def _extreme(beats: Callable[..., pa.Array], *arrays: pa.Array) -> pa.Array:
    return functools.reduce(
        lambda best, other: pc.coalesce(pc.if_else(beats(other, best), other, best), best, other),
        unify(*arrays),
    )


def _recased(change: Callable[[str], str], values: pa.Array) -> pa.Array:
    """Python, like Java and unlike Arrow, knows that "ß" in upper case is "SS"."""
    distinct = _texts(values).dictionary_encode()
    changed = pa.array(map(change, distinct.dictionary.to_pylist()), pa.string())
    return changed.take(distinct.indices)


def _ln(values: pa.Array) -> pa.Array:
    values = _doubles(values)
    return pc.ln(_null_where(pc.less_equal(values, 0), values))


def _array_contains(lists: pa.Array, wanted: pa.Array) -> pa.Array:
    if not hasattr(lists.type, "value_field"):
        raise Unsupported(f"It looks into {lists.type} as into an array")
    owners, every = pc.list_parent_indices(lists), pa.array(np.arange(len(lists)))
    equal = _equal(lists.flatten(), wanted.take(owners))
    found, open_ = (pc.is_in(every, owners.filter(mask)) for mask in (equal, equal.is_null()))
    missing = pc.or_(lists.is_null(), wanted.is_null())
    return _null_where(pc.or_(missing, pc.and_not(open_, found)), found)


_FORMS: dict[str, Callable[[Node, pa.Table], pa.Array]] = {
    "column": lambda node, rows: rows[node.name].combine_chunks(),
    "literal": _literal,
    "boolean": lambda node, rows: pa.repeat(node.this, len(rows)),
    "null": lambda _, rows: pa.nulls(len(rows)),
    "currentdate": lambda _, rows: pa.repeat(datetime.now(UTC).date(), len(rows)),
    "and": _logic,
    "or": _logic,
    "case": _case,
    "if": _case,
    "coalesce": _coalesce,
    "in": _in,
    "is": _is,
    "cast": _cast,
    "trycast": _cast,
    "add": _arithmetic("add"),
    "sub": _arithmetic("subtract"),
    "mul": _arithmetic("multiply"),
    "div": _arithmetic("divide"),
    "mod": _arithmetic("remainder"),
    "like": _matching(pc.match_like),
    "ilike": _matching(pc.match_like, ignore_case=True),
    "startswith": _matching(pc.starts_with),
    "endswith": _matching(pc.ends_with),
    "contains": _matching(pc.match_substring),
}
"""Nodes that look at their parts themselves, or compute only some of them."""

_FUNCTIONS: dict[str, Callable[..., pa.Array]] = {
    "paren": lambda x: x,
    "not": lambda x: pc.invert(_flags(x)),
    "eq": _equal,
    "neq": lambda x, y: pc.invert(_equal(x, y)),
    "nullsafeeq": _same,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "lte": lambda x, y: pc.invert(_less(y, x)),
    "gte": lambda x, y: pc.invert(_less(x, y)),
    "between": lambda x, low, high: pc.invert(pc.or_kleene(_less(x, low), _less(high, x))),
    "nullif": lambda x, y: _null_where(_equal(x, y), x),
    "least": functools.partial(_extreme, _less),
    "greatest": functools.partial(_extreme, lambda x, y: _less(y, x)),
    "neg": lambda x: pc.negate_checked(_numbers(x)),
    "abs": lambda x: pc.abs_checked(_numbers(x)),
    "ln": _ln,
    "exp": lambda x: pc.exp(_doubles(x)),
    "sqrt": lambda x: pc.sqrt(_doubles(x)),
    "lower": functools.partial(_recased, str.lower),
    "upper": functools.partial(_recased, str.upper),
    "trim": lambda x: pc.utf8_trim(_texts(x), " "),
    "length": lambda x: pc.utf8_length(_texts(x)),
    "arraycontains": _array_contains,
    "tsordstodate": lambda x: cast(x, pa.date32()),
    "datediff": lambda end, start: pc.days_between(start, end).cast(pa.int32()),
}
"""Nodes that are functions of their operands' values."""
