"""Spark SQL without Spark: sqlglot parses it, and DuckDB computes it.

Only what is listed here is translated, and a test compares it with Spark in ANSI mode. Where the
two engines differ, the DuckDB text is written so that it gives Spark's result. Nodes are sqlglot's,
and are listed by their `key`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from string import Formatter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.errors import InputError

Node = Any

_FUNCTIONS: dict[str, dict[str, str]] = {
    "flag": {
        "like": r"{this:text} LIKE {expression:text} ESCAPE '\'",
        "ilike": r"spark_lower({this:text}) LIKE spark_lower({expression:text}) ESCAPE '\'",
        "regexplike": "regexp_matches({this:text}, {expression:regex})",
        "startswith": "starts_with({this:text}, {expression:text})",
        "endswith": "ends_with({this:text}, {expression:text})",
        "contains": "contains({this:text}, {expression:text})",
        "arraycontains": "spark_array_contains({this}, {expression})",
        "isnan": "coalesce(isnan({this:number}), false)",
        "not": "NOT {this:flag}",
    },
    "number": {
        "mul": "{this:number} * {expression:number}",
        "div": "{this:number} / divisor({this:number}, {expression:number})",
        "mod": "{this:number} % divisor({this:number}, {expression:number})",
        "neg": "- {this:number}",
        "abs": "abs({this:number})",
        "exp": "exp({this:number})",
        "pow": "pow({this:number}, {expression:number})",
        "sqrt": "CASE WHEN {this:number} < 0 THEN 'NaN'::DOUBLE ELSE sqrt({this:number}) END",
        "ln": "spark_ln({this:number})",
        "log": "spark_ln({expression:number}) / spark_ln({this:number})",
        "floor": "floor({this:number})::BIGINT",
        "ceil": "ceil({this:number})::BIGINT",
        "round": "round({this:number}) | round(as_written({this:number}), {decimals})::DOUBLE",
        "length": "length({this:text})",
        "strposition": "instr({this:text}, {substr:text})",
        "arraysize": "array_length({this})",
        "datediff": "{this:date} - {expression:date}",
        **{part: f"{part}({{this:time}})" for part in ("year", "month", "day", "hour")},
        "dayofweek": "dayofweek({this:time}) + 1",
    },
    "text": {
        "lower": "spark_lower({this:text})",
        "upper": "spark_upper({this:text})",
        "trim": "trim({this:text}, ' ') | trim({this:text}, {expression:text})",
        "trim leading": "ltrim({this:text}, ' ') | ltrim({this:text}, {expression:text})",
        "trim trailing": "rtrim({this:text}, ' ') | rtrim({this:text}, {expression:text})",
        "substring": "spark_substring({this:text}, {start:number}, 1000000000) | "
        "spark_substring({this:text}, {start:number}, {length:number})",
        "left": "spark_substring({this:text}, 1, {expression:number})",
        "replace": "replace({this:text}, {expression:text}, {replacement:text})",
        "splitpart": "split_part({this:text}, {delimiter:text}, {part_index})",
        "regexpextract": "regexp_extract({this:text}, {expression:regex}, {group})",
        "hex": "hex({this})",
    },
    "date": {
        "tsordstodate": "{this:date} | parsed({this:text}, {format:format})::DATE",
        "tsordsadd day": "{this:date} + {expression:number}::INT",
    },
    "time": {
        "strtotime": "parsed({this:text}, {format:format})::TIMESTAMPTZ",
        "timestamp_seconds": "to_timestamp({expressions:number})",
        "timestamp_millis": "to_timestamp({expressions:number} / 1000)",
    },
    "array": {"regexpsplit": "string_split_regex({this:text}, {expression:regex})"},
    "": {"bracket": "list_extract({this}, {expressions:place} + 1)"},
}
"""By the kind of its result, each function's DuckDB text: one for each number of arguments.

`{this:text}` stands for the argument that sqlglot calls `this`, converted to text. Names that
DuckDB lacks are those of `_MACROS`. To add a function, add it here and to the test's grammar.
"""

_MACROS = {
    "divisor(x, y)": "CASE WHEN y = 0 AND x IS NOT NULL THEN error('It divides by 0. Write "
    "x / nullif(y, 0) to get null there') ELSE y END",
    "spark_ln(x)": "ln(CASE WHEN x > 0 THEN x END)",
    "spark_lower(x)": "CASE WHEN strlen(x) = length(x) THEN lower(x) ELSE python_lower(x) END",
    "spark_upper(x)": "CASE WHEN strlen(x) = length(x) THEN upper(x) ELSE python_upper(x) END",
    "spark_array_contains(xs, x)": "list_contains(xs, x) OR "
    "CASE WHEN list_count(xs) = len(xs) AND x IS NOT NULL THEN false END",
    "skipped(x, start)": "CASE WHEN start < 0 THEN length(x) + start ELSE start - sign(start) END",
    "spark_substring(x, start, count)": "CASE WHEN start + count IS NOT NULL THEN substring("
    "left(x, greatest(skipped(x, start) + count, 0)), greatest(skipped(x, start), 0) + 1) END",
    # Spark rounds the digits that a double is written with, so 1.005 becomes 1.01.
    "as_written(x)": "x::VARCHAR::DECIMAL(38, 18)",
    "filled(x)": "nullif(trim(x), '')",
    # DuckDB would read 4.5 as the integer 5, and 01/02/03 as a day of the year 1.
    "whole(x)": "CASE WHEN regexp_matches(x, '[^-+0-9 ]') THEN x || ', not whole,' ELSE x END",
    "iso(x)": r"CASE WHEN regexp_matches(x, '^\d{4}-\d\d?-') THEN x WHEN regexp_matches(x, "
    r"'^\d{4}(-\d\d)?$') THEN left(x || '-01-01', 10) ELSE 'not ISO 8601: ' || x END",
    "parsed(x, form)": "CASE WHEN year(strptime(x, form)) < 1000 THEN error('The year of ' || x "
    "|| ' needs four digits') ELSE strptime(x, form) END",
    "digits(x)": "CASE WHEN typeof(x) IN ('FLOAT', 'DOUBLE') AND x <> 0 AND abs(x::DOUBLE) NOT "
    "BETWEEN 0.001 AND 9999999 THEN error('It writes the fraction ' || x || ' as text. Cast it "
    "to DECIMAL or BIGINT first') ELSE x::VARCHAR END",
}

_CONVERSIONS = {
    ("text", "number"): "filled({})::DOUBLE",
    ("text", "long number"): "as_written(filled({}))",
    ("text", "flag"): "filled({})::BOOLEAN",
    ("text", "date"): "iso(filled({}))::DATE",
    ("text", "time"): "iso(filled({}))::TIMESTAMPTZ",
    ("number", "text"): "digits({})",
    ("number", "flag"): "{} > 0",
    ("number", "time"): "to_timestamp({})",
    ("flag", "number"): "{}::INT",
    ("flag", "text"): "{}::VARCHAR",
    ("date", "text"): "{}::VARCHAR",
    ("time", "text"): "{}::TIMESTAMP::VARCHAR",
    ("time", "date"): "{}::DATE",
}
"""From the kind that a value has to the kind that is wanted of it."""
_TYPES = {
    "flag": ("BOOLEAN",),
    "number": ("TINYINT", "SMALLINT", "INT", "BIGINT", "DECIMAL", "FLOAT", "DOUBLE"),
    "text": ("TEXT", "VARCHAR"),
    "date": ("DATE",),
    "time": ("TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMPLTZ", "TIMESTAMPNTZ"),
    "array": ("ARRAY",),
}
_KIND_OF_TYPE = {name: kind for kind, names in _TYPES.items() for name in names}

ORDERINGS = {"lt", "lte", "gt", "gte", "between"}
COMPARISONS = {*ORDERINGS, "eq", "neq", "nullsafeeq", "nullsafeneq", "in", "is"}
_CHOICES = {"paren", "coalesce", "least", "greatest", "nullif", "if", "case", "min", "max"}
"""Nodes whose value is that of one of their parts."""
_WANTS = {
    **dict.fromkeys(["and", "or", "where", "having"], "flag"),
    **dict.fromkeys(["concat", "dpipe"], "text"),
    **dict.fromkeys(["sum", "avg"], "number"),
}
"""Nodes whose result is of the kind that they want their parts to be."""
_ROW_BY_ROW = {
    *("literal", "boolean", "null", "column", "identifier", "dot", "add", "sub", "interval", "var"),
    *("cast", "trycast", "datatype", "datatypeparam", "select", "star", "alias", "from", "table"),
    *("tablealias", "where", "lateral", "explode", "and", "or", "concat", "dpipe"),
    *COMPARISONS,
    *_CHOICES - {"min", "max"},
}
_ACROSS_ROWS = {
    *("distinct", "group", "having", "count", "sum", "avg", "min", "max", "order", "ordered"),
    *("window", "rownumber", "rank", "denserank", "subquery", "with", "cte", "union", "join"),
}
"""These and `_ROW_BY_ROW` are left to sqlglot's own translation."""
_SETTINGS = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # so that sums are rounded in one order
    "disabled_optimizers": "filter_pushdown",  # it would test rows that an earlier filter drops
}


class Failure(InputError):
    """The SQL cannot be computed. The message lacks the config key, which the caller knows."""


class Untranslatable(Failure):
    """DuckDB does not take the names or the types in the SQL. Spark may."""


def parse(text: str) -> Node:
    """None unless the text is one statement or expression."""
    import sqlglot

    try:
        trees = sqlglot.parse(text, read="spark")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return None
    return trees[0] if len(trees) == 1 else None


def translates(text: str) -> bool:
    """Whether DuckDB can compute this query or expression as Spark would."""
    # Spark and sqlglot may read other escapes differently. And try_to_date looks like to_date.
    if re.search(r"(?i)\\|\btry_(?!cast)", re.sub(r"\\[\\_%'tn]", "", text)):
        return False
    if (tree := parse(text)) is None:
        return False
    tables = {"source", *(node.alias.lower() for node in tree.walk() if node.key == "cte")}
    return all(_is_known(node, tables) for node in tree.walk())


def is_row_by_row(text: str) -> bool:
    """Whether a query that translates can be run on each part of a table by itself."""
    return not any(node.key in _ACROSS_ROWS for node in parse(text).walk())


def translate(query: Node, duck: Any) -> str:
    """DuckDB's text for a query on the connection's `source`."""
    from sqlglot import errors, exp
    from sqlglot.optimizer import annotate_types, qualify

    source = duck.table("source")
    kinds = [exp.DataType.build(str(kind).lower(), "duckdb", udt=True) for kind in source.types]
    tables: Any = {"source": dict(zip(source.columns, kinds, strict=True))}
    written = [node.name for node in query.find_all(exp.Identifier)]
    spellings = {name.lower(): name for name in [*written, *source.columns]}
    if not isinstance(query, exp.Query):
        raise Failure("It must be a SELECT.")
    try:
        tree = qualify.qualify(query, "spark", schema=tables)
    except errors.OptimizeError as error:
        raise Untranslatable(f"{str(error).rstrip('.')}.") from None
    tree = annotate_types.annotate_types(tree, tables, dialect="spark")
    # Kinds are noted first, as the parts of a node are replaced before the node itself.
    noted = [(node, kind_of(node), wanted_kind(node)) for node in tree.walk()]
    for node, kind, _ in noted:
        node.meta["kind"] = kind
        if node.key == "identifier":  # sqlglot has put it in lower case
            node.set("this", spellings.get(node.name, node.name))
    for node, kind, wanted in reversed(noted[1:]):
        text = _own_text(node)
        if "number" in wanted and node.is_type("float", "tinyint", "smallint"):  # Spark widens them
            text = f"({text or node.sql('duckdb')})::{'DOUBLE' if node.is_type('float') else 'INT'}"
        elif (conversion := _CONVERSIONS.get((kind, wanted))) and not is_cast(node.parent):
            text = conversion.format(f"({text or node.sql('duckdb')})")
        if text:
            node.replace(exp.Var(this=f"({text})")).meta["kind"] = kind
    return tree.sql("duckdb")


@contextmanager
def connected(source: pa.Table | pa.RecordBatchReader, zone: str = "UTC") -> Iterator[Any]:
    """A DuckDB that touches no file and fetches no extension. Its errors become ours."""
    import duckdb

    try:
        with duckdb.connect(config=_SETTINGS) as duck:  # type: ignore[arg-type]
            duck.execute("SET TimeZone = ?", [zone])
            # Python, like Java and unlike DuckDB, knows that "ß" in upper case is "SS".
            recasings: dict[str, Callable[[str], str]] = {
                "python_lower": lambda text: text.lower(),
                "python_upper": lambda text: text.upper(),
            }
            for name, recase in recasings.items():
                duck.create_function(name, recase, ["VARCHAR"], "VARCHAR")
            duck.execute("".join(f"CREATE MACRO {key} AS {own};" for key, own in _MACROS.items()))
            yield duck.register("source", source)
    except duckdb.Error as error:
        is_static = isinstance(error, duckdb.BinderException | duckdb.ParserException)
        cause = str(error).partition("Error: ")[2].partition("\n")[0].rstrip(".")
        raise (Untranslatable if is_static else Failure)(f"{cause}.") from None


def kind_of(node: Node) -> str:
    """The kind of the node's value: one of `_TYPES`, or "" where that is not known."""
    if node.key in _CHOICES:
        return _common_kind([part for part in node.iter_expressions() if is_chosen(part)])
    if node.key == "literal":
        return "text" if node.is_string else "number"
    if node.key in ("add", "sub"):
        left, right = map(kind_of, (node.this, node.expression))
        if "interval" in (node.this.key, node.expression.key):
            return "time"
        dated = [kind for kind in (left, right) if kind in ("date", "time")]
        return dated[0] if len(dated) == 1 and "number" in (left, right) else "number"
    if node.key in (*COMPARISONS, "boolean"):
        return "flag"
    if function := _function_of(node):
        if function[0]:
            return function[0]
    elif node.key in ("where", "having"):
        return ""
    elif node.key in _WANTS:
        return _WANTS[node.key]
    own = node.args["to"] if is_cast(node) else node.type
    is_value = node.key not in ("alias", "identifier", "datatype", "select", "ordered", "distinct")
    return _KIND_OF_TYPE.get(getattr(own.this, "name", ""), "") if own and is_value else ""


def wanted_kind(node: Node) -> str:
    """The kind that the node above takes this one for, or "" if any will do."""
    if (parent := node.parent) is None:
        return ""
    if parent.key in _WANTS:
        return _WANTS[parent.key]
    if is_chosen(node):
        return kind_of(parent)
    if parent.key in ("add", "sub"):
        [other] = [part for part in parent.iter_expressions() if part is not node]
        if kind_of(node) != "text":
            return "number" if kind_of(node) in ("number", "flag") else ""
        dated = "time" if other.key == "interval" else kind_of(other)
        return dated if dated in ("date", "time") else "number"
    if "compared as" not in parent.meta or parent.key != "in":  # an IN may have thousands of parts
        parent.meta["compared as"] = _compared_as(compared_with(node))
    if kind := parent.meta["compared as"]:
        return kind
    if parent.key == "if" and not compared_with(node):
        return "flag"
    if is_cast(parent):
        return "" if parent.args.get("safe") or node is not parent.this else kind_of(parent)
    function = _function_of(parent)
    return _arguments(function[1]).get(node.arg_key, "") if function else ""


def compared_with(node: Node) -> list[Node]:
    """All sides of the comparison that the node is a side of. `CASE x WHEN y` is one too."""
    parent = node.parent
    if parent.key in COMPARISONS:
        return list(parent.iter_expressions())
    case = parent.parent if parent.arg_key == "ifs" else parent
    if case.key == "case" and case.this and node.arg_key == "this":
        return [case.this, *(branch.this for branch in case.args["ifs"])]
    return []


def is_chosen(node: Node) -> bool:
    """Whether the node above may take its value from this one."""
    above = node.parent.key if node.parent else ""
    return above in _CHOICES and not (above in ("if", "case") and node.arg_key == "this")


def _common_kind(nodes: list[Node]) -> str:
    """Text gives way to any other kind. Beside `true` or `false`, so does a number."""
    kinds = set(map(kind_of, nodes))
    if any(node.key == "boolean" for node in nodes):
        return "flag"
    return next((one for one in ("time", "date", "number", "flag", "text") if one in kinds), "")


def _compared_as(sides: list[Node]) -> str:
    """A long number is one that a double may not hold, such as an id."""
    is_long = any(one.is_type("bigint") or one.is_int and len(one.name) > 15 for one in sides)
    kind = _common_kind(sides)
    return "long number" if kind == "number" and is_long else kind


def is_cast(node: Node) -> bool:
    return node.key in ("cast", "trycast")


def _arguments(text: str) -> dict[str, str]:
    return {name: kind or "" for _, name, kind, _ in Formatter().parse(text) if name}


def _function_of(node: Node) -> tuple[str, str] | None:
    """The kind of the result, and the DuckDB text that has just the node's arguments."""
    given = {name for name, part in node.args.items() if part and not isinstance(part, bool)}
    name = node.key
    if name == "anonymous":
        name, given = node.name.lower(), given - {"this"}
    for variant in given & {"position", "unit"}:
        name, given = (
            f"{name} {node.args[variant]}".lower().removesuffix(" both"),
            given - {variant},
        )
    for kind, functions in _FUNCTIONS.items():
        for text in functions[name].split(" | ") if name in functions else ():
            if given == set(_arguments(text)):
                return kind, text
    return None


def _is_known(node: Node, tables: set[str]) -> bool:
    if function := _function_of(node):
        return all(_fits(node.args[name], kind) for name, kind in _arguments(function[1]).items())
    if node.key == "table":
        return node.name.lower() in tables and not node.db
    if node.key == "datatype":
        return node.this.name in _KIND_OF_TYPE and node.this.name not in ("ARRAY", "VARCHAR")
    if node.key == "interval":
        return node.name.isdecimal()
    if node.key == "join":  # SEMI and ANTI joins are not tested
        return node.kind in ("", "INNER", "OUTER") and any(map(node.args.get, ("on", "using")))
    if node.key == "concat":  # sqlglot takes 'it''s' for two texts
        return not all(part.is_string for part in node.expressions)
    return node.key in _ROW_BY_ROW or node.key in _ACROSS_ROWS


def _fits(argument: Node, kind: str) -> bool:
    """Whether a pattern, a format or a place is a constant that Spark and DuckDB read alike."""
    if kind == "place":
        return [part.is_int for part in argument] == [True]
    if kind not in ("regex", "format"):
        return not isinstance(argument, list) or len(argument) == 1
    if kind == "format" or not argument.is_string:
        return bool(re.fullmatch(r"(%-?[YmdHMS](strict)?|[-/.: ])+", argument.name))
    try:
        matches_nothing = pc.match_substring_regex([""], argument.name)[0].as_py()
    except pa.ArrowInvalid:
        return False
    return not (matches_nothing or re.search(r"&&|\[[^]]*\[|\\[bBp]|\(\?[^:]", argument.name))


def _own_text(node: Node) -> str | None:
    """None where sqlglot's translation will do. The node's parts are translated already."""
    if is_cast(node):
        return _cast(node)
    if node.key in ("add", "sub") and node.meta["kind"] == "date":  # DuckDB adds no BIGINT to it
        left, right = (
            f"({part.sql('duckdb')}){'::INT' * (part.meta['kind'] == 'number')}"
            for part in (node.this, node.expression)
        )
        return f"{left} {'+' if node.key == 'add' else '-'} {right}"
    if node.key in ("and", "or") and node.parent.key not in (node.key, "join"):
        # As in Spark, `n > 0 AND 1 / n > 2` does not divide where its first part is false.
        parts = [f"({part.sql('duckdb')})" for part in node.flatten()]
        settled = node.key == "or"
        tests = " ".join(f"WHEN {part} = {settled} THEN {settled}" for part in parts)
        has_no_null = f"list_count([{', '.join(parts)}]) = {len(parts)}"
        return f"CASE {tests} WHEN {has_no_null} THEN {not settled} END"
    if not (function := _function_of(node)):
        return None
    given = {part.arg_key: f"({part.sql('duckdb')})" for part in node.iter_expressions()}
    if "format" in given:  # sqlglot marks the fields that Spark wants padded with zeros
        given["format"] = given["format"].replace("strict", "")
    text = re.sub(r"\{(\w+):?\w*\}", lambda found: given[found[1]], function[1])
    return f"NOT ({text})" if node.args.get("negate") else text


def _cast(node: Node) -> str:
    value, own, to = f"({node.this.sql('duckdb')})", node.this.meta["kind"], node.args["to"]
    kinds = own, node.meta["kind"]
    if to.this.name.endswith("INT"):
        value = {"text": "whole({})", "number": "trunc({})"}.get(own, "{}").format(value)
    elif kinds[1] not in ("number", "flag"):
        value = _CONVERSIONS.get(kinds, "{}").format(value)
    name = "TIMESTAMPTZ" if kinds[1] == "time" else to.sql("duckdb")
    text = f"CAST({value} AS {'DECIMAL(10, 0)' if name == 'DECIMAL' else name})"
    return f"TRY({text})" if node.args.get("safe") else text
