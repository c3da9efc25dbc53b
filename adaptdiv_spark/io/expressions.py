"""Spark SQL expressions on the catalogue, such as `rules.eligible`.

Those of the everyday subset are computed here, and the others by Spark. Either way, text is first
read as the expression uses it: as a number in `price < 100`, as a flag in `NOT sold_out`, and
else as text.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, sql_subset
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.sql_subset import CASTS, COMPARISONS, Node, operands
from adaptdiv_spark.io.sql_types import Unsupported, cast, is_number

Result = Literal["flag", "number"]

_CHOICES = {"paren", "coalesce", "least", "greatest", "nullif", "if", "case"}
"""Nodes whose value is that of one of their parts."""
_LOGIC = {"and", "or", "not"}
_ARITHMETIC = {"add", "sub", "mul", "div", "mod", "intdiv", "neg", "abs", "ln", "log", "exp"}
_ARITHMETIC |= {"sqrt", "pow", "round", "floor", "ceil"}
_ORDERINGS = {"lt", "lte", "gt", "gte", "between"}
_KINDS = {
    **dict.fromkeys([*_LOGIC, *COMPARISONS, "boolean", "is", "like", "ilike"], "flag"),
    **dict.fromkeys([*_ARITHMETIC, "length", "datediff"], "number"),
    **dict.fromkeys(["lower", "upper", "trim"], "text"),
    **dict.fromkeys(["currentdate", "currenttimestamp", "interval"], "time"),
}


def needs_spark(expression: str) -> bool:
    """Whether the expression is outside the subset that is computed without Spark."""
    return not _is_covered(expression, _parse(expression))


def columns_in(expression: str, present: Sequence[str]) -> list[str]:
    """The columns whose names are words of the expression: all that it can refer to."""
    return [
        name for name in present if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", expression)
    ]


def evaluate(
    expression: str,
    rows: pa.Table,
    result: Result,
    on_spark: Callable[[pa.Table, str], pa.Array],
    *,
    decimal: str | None = None,
    table: str = "the catalogue",
    key: str = "items",
) -> pa.Array:
    """A bool or a float64 for each row, or null.

    `on_spark` computes what the subset does not cover. `decimal` is the decimal mark of numbers in
    text. `table` and `key` are the table's name and config key, for messages.
    """
    tree = _parse(expression)
    columns = {name: _plain(rows[name]) for name in columns_in(expression, rows.column_names)}
    covered = _is_covered(expression, tree)
    found = [node for node in tree.walk() if node.key == "column"] if tree else []
    named = []
    for node in found:
        names = [name for name in columns if folded(name) == folded(node.name)]
        if len(names) == 1 and not node.table:
            node.meta["column"], node.meta["type"] = names[0], columns[names[0]].type
            named.append(node)
        elif covered:  # elsewhere, it may be a struct's field or a lambda's argument
            raise InputError(
                f"{table} has {len(names) or 'no'} columns named {node.name!r}. Text needs quotes, "
                "and a name with a space needs `backticks`."
            )

    # From the right, so that the places of the remaining names in the text stay true.
    for node in sorted(named, key=lambda node: -node.this.meta["start"]):
        name, use = node.meta["column"], _use(node, result)
        read = columns.get(f"{name} as {use}") or _read_as(
            use, columns[name], decimal, f"{table}, column {name!r},", key
        )
        if read is not columns[name]:
            name = f"{name} as {use}"
            columns[name] = read
        first, last = node.this.meta["start"], node.this.meta["end"]
        expression = f"{expression[:first]}`{name.replace('`', '``')}`{expression[last + 1 :]}"
        node.this.set("this", name)

    typed = pa.table({"__row": np.arange(len(rows)), **columns})
    try:
        values = sql_subset.compute(tree, typed) if covered else on_spark(typed, expression)
    except ZeroDivisionError:
        raise InputError("It divides by 0. Write x / nullif(y, 0) to get null there.") from None
    except (Unsupported, pa.ArrowException) as cause:
        try:
            values = on_spark(typed, expression)
        except InputError as error:
            raise InputError(f"{cause}. {error}") from None
    values = _plain(values)
    if not (is_number(values.type) or values.type in (pa.bool_(), pa.null())):
        raise InputError(f"It gives {values.type}, and must give a {result}.")
    return cast(values, pa.bool_() if result == "flag" else pa.float64())


def _parse(expression: str) -> Node | None:
    import sqlglot

    try:
        trees = sqlglot.parse(expression, read="spark")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return None
    return trees[0] if len(trees) == 1 else None


def _is_covered(expression: str, tree: Node | None) -> bool:
    # Of the escapes in text, Spark and sqlglot are sure to read only those of LIKE alike.
    return tree is not None and not re.search(r"\\[^_%]", expression) and sql_subset.covers(tree)


def _plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """In one piece, and in the type that Spark would hold it in. Times are in UTC."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if cells.is_text(kind):
        kind = pa.string()
    elif pa.types.is_unsigned_integer(kind):
        kind = pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    elif pa.types.is_timestamp(kind):
        kind = pa.timestamp("us")
    column = column.cast(kind, safe=False)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _use(node: Node, result: Result) -> str:
    """What the expression takes a column for, going by what it meets there."""
    while (chooser := _chooser(node)) is not None:
        node = chooser
    parent, peers = node.parent, [node]
    if parent is not None and parent.key in {*COMPARISONS, "is", "add", "sub"}:
        peers = operands(parent)
    elif parent is not None and parent.key == "case":  # CASE node WHEN ...
        peers += [branch.this for branch in parent.args["ifs"]]
    elif parent is not None and parent.key == "if":
        subject = parent.parent.this if parent.arg_key == "ifs" else None
        if subject is None:
            return "flag"
        peers.append(subject)
    kinds = {_kind(option) for peer in peers for option in _options(peer)}
    if parent is None:
        return "flag" if result == "flag" and "number" not in kinds else "number"
    if parent.key in _LOGIC:
        return "flag"
    if parent.key in _ARITHMETIC and "time" not in kinds:
        return "number"
    if parent.key in ("cast", "trycast") and not parent.args.get("safe"):
        kinds = {_kind(parent)}
    unknown = "ordered" if parent.key in _ORDERINGS else "text"
    return next((kind for kind in ("time", "number", "flag", "text") if kind in kinds), unknown)


def _chooser(node: Node) -> Node | None:
    """The node above, if it may take its value from this one."""
    parent = node.parent
    if parent is None or parent.key not in _CHOICES:
        return None
    return None if parent.key in ("if", "case") and node.arg_key == "this" else parent


def _options(node: Node) -> list[Node]:
    """The nodes that this one may take its value from."""
    if node.key not in _CHOICES:
        return [node]
    parts = [part for part in node.iter_expressions() if _chooser(part) is node]
    return [option for part in parts for option in _options(part)]


def _kind(node: Node) -> str | None:
    """None for a text column, which has yet to be told, and for what is not known."""
    if node.key == "literal":
        return "text" if node.is_string else "number"
    if node.key in ("add", "sub") and "time" in map(_kind, operands(node)):
        return "time"
    if node.key in ("cast", "trycast"):
        name = node.args["to"].this.name
        kind = pa.float64() if name in ("DECIMAL", "FLOAT") else CASTS.get(name)
        if kind == pa.string():
            return "text"
    else:
        kind = node.meta.get("type")
    if kind is None:
        return _KINDS.get(node.key)
    if pa.types.is_temporal(kind):
        return "time"
    return "number" if is_number(kind) else "flag" if kind == pa.bool_() else None


def _read_as(use: str, column: pa.Array, decimal: str | None, what: str, key: str) -> pa.Array:
    """The column itself, unless its use needs another type."""
    if use == "flag" and is_number(column.type):
        return pc.greater(cast(column, pa.float64()), 0)
    if column.type != pa.string() or use not in ("flag", "number", "ordered"):
        return column
    texts = pc.utf8_trim_whitespace(column)
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    numbers = cells.numbers(pa.chunked_array([texts]), decimal, what, key)
    absent = np.isnan(numbers)
    if use == "ordered" and absent.all():  # such as two columns of dates
        return column
    if len(unread := texts.filter(absent).drop_null()):
        raise InputError(
            f"{what} holds {unread[0].as_py()[:40]!r}, which is not "
            f"{'true or false' if use == 'flag' else 'a number'}. Mend or empty such cells, "
            f"list it in {key}.missing, or compare with text in quotes."
        )
    if use == "flag":
        return pa.array(numbers > 0, mask=absent)
    # Doubles would make neighbours equal among long codes.
    is_long = np.abs(numbers[~absent]).max(initial=0) > 2**53
    if is_long and pc.all(pc.match_substring_regex(texts, r"^-?\d{1,38}$")).as_py():
        return texts.cast(pa.decimal128(38))
    return pa.array(numbers, mask=absent)
