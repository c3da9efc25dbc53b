"""Spark SQL expressions on a table's rows, such as `rules.eligible`.

Text is first read as the expression uses it: as a number in `price < 100`, as a flag in
`NOT sold_out`, as a date in `added > '2024-01-31'`, and else as text. DuckDB then computes what
`sql` translates, and Spark the rest.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, sql, times
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.sql import Node

Result = Literal["flag", "number"]

_QUOTED_OR_PRESENT = re.compile(
    r"""(?i)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|--.*"""
    r"|\b(?P<name>current_(?:date|timestamp)\b(?:\s*\(\s*\))?"
    r"|(?:curdate|now|localtimestamp|unix_timestamp)\s*\(\s*\))"
)
_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ](\d\d){1,2}"
    r"|\pL{3,9} \d\d?, \d{4})(T|\b)"
)
_EARLIEST_EPOCH = 1e8
"""A smaller number is a year, or a spreadsheet's count of days, and not a time before 1973."""
_NEEDS = {
    "flag": ("true or false", "compare with text in quotes"),
    "number": ("a number", "compare with text in quotes"),
    **dict.fromkeys(
        ["date", "time"],
        ("an ISO 8601 date", "say how dates are written, as in to_date(column, 'M/d/yyyy')"),
    ),
}


def needs_spark(text: str) -> bool:
    """Whether only Spark can compute this expression, or this `query`."""
    return not sql.translates(with_times(text, None, "UTC"))


def columns_in(expression: str, present: Sequence[str]) -> list[str]:
    """The columns whose names are words of the expression: all that it can refer to."""
    return [
        name for name in present if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", expression)
    ]


def names_in(text: str) -> list[str]:
    """The columns that an expression or a query reads, as far as its text tells."""
    if (tree := sql.parse(text)) is None:
        return re.findall(r"\w+", text)
    read = [node.name for node in tree.walk() if node.key == "column"]
    made = {one.name for node in tree.walk() if node.key == "tablealias" for one in node.columns}
    return [name for name in read if name not in made]


def evaluate(
    expression: str,
    rows: pa.Table,
    result: Result,
    on_spark: Callable[[pa.Table, str], pa.Array] | None = None,
    *,
    now: datetime | None = None,
    zone: str = "UTC",
    decimal: str | None = None,
    table: str = "the catalogue",
    key: str = "items",
) -> pa.Array:
    """A bool or a float64 for each row, or null. A number is true only above 0.

    `on_spark` computes what does not translate. `now` is the instant of `current_date()`, and
    `zone` the one whose clock times are read on. `decimal` is the decimal mark of numbers in text.
    `table` and `key` are the table's name and config key, for messages.
    """
    expression = with_times(expression, now, zone, sql.COMPARISONS)
    translates = sql.translates(expression)
    columns = {name: _plain(rows[name], zone) for name in columns_in(expression, rows.column_names)}
    edits = []
    for node, name in _columns_named(sql.parse(expression), columns, table if translates else None):
        use = _use(node, result, columns[name])
        if use == "text" or use == sql.kind_of(node):
            continue
        if (alias := f"{name} as {use}") not in columns:
            what = f"{table}, column {name!r},"
            columns[alias] = _read_as(use, columns[name], decimal, zone, what, key)
        edits.append((node.this, f"`{alias.replace('`', '``')}`"))
    expression = _edited(expression, edits)

    typed = pa.table({"__row": np.arange(len(rows)), **columns})
    if translates:
        values = _on_duckdb(expression, typed, on_spark)
    elif on_spark:
        values = on_spark(typed, expression)
    else:
        raise InputError("It has SQL that only Spark computes, which cannot be used here.")
    if not cells.is_number(values.type):
        raise InputError(f"It gives {values.type}, and must give a {result}.")
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # Arrow's direct cast to a double can miss the last bit
    numbers = values.cast(pa.float64(), safe=False)
    return pc.greater(numbers, 0) if result == "flag" else numbers


def with_times(
    text: str, now: datetime | None, zone: str, comparisons: Collection[str] = sql.ORDERINGS
) -> str:
    """The SQL with constants for the present, and with timestamps for the dates in quotes that
    these kinds of comparison have. Text that is compared with one is then read as a time."""
    present = now or datetime.now(UTC)

    def on_the_clock(instant: datetime) -> str:
        local = instant.astimezone(ZoneInfo(zone)) if instant.tzinfo else instant
        return f"'{local.replace(tzinfo=None)}'"

    def constant(found: re.Match[str]) -> str:
        if not (name := (found["name"] or "").lower()):
            return found[0]
        if "unix" in name:
            return f"{int(present.timestamp())}L"
        return f"CAST({on_the_clock(present)} AS {'DATE' if 'date' in name else 'TIMESTAMP'})"

    tree, edits = sql.parse(text := _QUOTED_OR_PRESENT.sub(constant, text)), []
    for node in tree.walk() if tree else ():
        written = [part for part in node.iter_expressions() if part.is_string]
        if all(re.match(r"\d{4}-\d\d-\d\d", part.name) for part in written):
            with contextlib.suppress(ValueError):
                instants = [
                    (one, on_the_clock(datetime.fromisoformat(one.name))) for one in written
                ]
                if node.key in comparisons:
                    edits += [(part, f"CAST({own} AS TIMESTAMP)") for part, own in instants]
                elif node.key == "cast" and sql.kind_of(node) == "time":
                    edits += instants
    return _edited(text, edits)


def _edited(text: str, edits: list[tuple[Node, str]]) -> str:
    """From the right, so that the places of the remaining nodes in the text stay true."""
    for node, new in sorted(edits, key=lambda edit: -edit[0].meta["start"]):
        text = text[: node.meta["start"]] + new + text[node.meta["end"] + 1 :]
    return text


def _on_duckdb(
    expression: str, rows: pa.Table, on_spark: Callable[[pa.Table, str], pa.Array] | None
) -> pa.Array:
    try:
        query = sql.parse(f"SELECT ({expression}\n) AS value FROM source")
        if query is None or not sql.is_row_by_row(expression):
            raise sql.Failure("It must give a value from each row by itself.")
        for node in list(query.walk()):  # Spark would take -3 for true
            if sql.is_cast(node) and (sql.kind_of(node.this), sql.kind_of(node)) == (
                "number",
                "flag",
            ):
                node.set("this", node.this > 0)
        with sql.connected(rows) as duck:
            values = duck.sql(sql.translate(query, duck)).to_arrow_table()["value"]
    except sql.Untranslatable:
        with contextlib.suppress(InputError):
            if on_spark:
                return on_spark(rows, expression)
        raise
    return values.combine_chunks()


def _columns_named(
    tree: Node | None, columns: dict[str, pa.Array], table: str | None
) -> list[tuple[Node, str]]:
    """The nodes that are columns, given their types. Without `table`, an unknown name is no error,
    as it may be the argument of a lambda."""
    from sqlglot import exp

    named = []
    for node in tree.find_all(exp.Column) if tree else ():
        names = [name for name in columns if folded(name) == folded(node.name)]
        if len(names) == 1 and not node.table:
            kind = columns[names[0]].type
            plain = {pa.string(): "text", pa.bool_(): "boolean", pa.date32(): "date"}
            other = "timestamp" if pa.types.is_timestamp(kind) else "unknown"
            node.type = plain.get(kind, "double" if cells.is_number(kind) else other)
            named.append((node, names[0]))
        elif table and not node.table:
            raise InputError(
                f"{table} has {len(names) or 'no'} columns named {node.name!r}. Text needs quotes, "
                "and a name with a space needs `backticks`."
            )
    return named


def _plain(column: pa.ChunkedArray, zone: str) -> pa.Array:
    """In a type that Spark and DuckDB both have. Times are what the zone's clock shows."""
    kind = cells.plain_type(column.type)
    if pa.types.is_timestamp(kind):
        return times.on_the_clock(times.seconds(column, None, "", "", zone), zone)
    if cells.is_text(kind) or kind == pa.null():
        kind = pa.string()
    elif pa.types.is_unsigned_integer(kind):
        kind = pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    return cells.plain(column).cast(kind).combine_chunks()


def _use(node: Node, result: Result, column: pa.Array) -> str:
    """The kind of value that the expression takes a column for, going by what it meets there."""
    own = sql.kind_of(node)
    while sql.wanted_kind(node) == "text" and sql.is_chosen(node):
        node = node.parent
    use = sql.wanted_kind(node).removeprefix("long ") if node.parent else result
    if own != "text":
        return use if own == "number" and use in ("date", "time", "flag") else own
    if use == "text" and node.parent.key in sql.ORDERINGS:
        if pc.match_substring_regex(column, _LIKE_A_DATE).true_count * 2 > pc.count(column).as_py():
            return "time"
        has_constant = any(peer.is_string for peer in sql.compared_with(node))
        return "text" if has_constant else "number or text"
    return use if use in ("flag", "number", "date", "time") else "text"


def _read_as(
    use: str, column: pa.Array, decimal: str | None, zone: str, what: str, key: str
) -> pa.Array:
    if column.type == pa.string():
        column = pc.utf8_trim_whitespace(column)
        column = pc.if_else(pc.equal(column, ""), None, column)
    if use in ("date", "time"):
        values = times.seconds(pa.chunked_array([column]), None, what, key, zone)
        early = np.flatnonzero((values > 0) & (values < _EARLIEST_EPOCH))
        counted = cells.numbers(pa.chunked_array([column.take(early)]), ".", what, key)
        values = values.copy()
        values[early[~np.isnan(counted)]] = np.nan
    else:
        values = cells.numbers(pa.chunked_array([column]), decimal, what, key)
    absent = np.isnan(values)
    if use == "number or text" and absent.all():
        return column
    if len(unread := column.filter(absent & ~np.asarray(column.is_null(nan_is_null=True)))):
        needed, fix = _NEEDS[use.split()[0]]
        raise InputError(
            f"{what} holds {str(unread[0].as_py())[:40]!r}, which is not {needed}. Mend or empty "
            f"such cells, list it in {key}.missing, or {fix}."
        )
    if use in ("date", "time"):
        clock = times.on_the_clock(values, zone)
        return clock.cast(pa.date32()) if use == "date" else clock
    if use == "flag":
        return pa.array(values > 0, mask=absent)
    # Doubles would make neighbours equal among long codes.
    is_long = np.abs(values[~absent]).max(initial=0) > 2**53
    if is_long and pc.all(pc.match_substring_regex(column, r"^-?\d{1,38}$")).as_py():
        return column.cast(pa.decimal128(38))
    return pa.array(values, mask=absent)
