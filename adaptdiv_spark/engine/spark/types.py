"""Names, paths and column types, as Spark must be given them."""

from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from pyspark.sql.types import StructField, StructType

_TO_ARROW_KEYWORDS = to_arrow_type.__kwdefaults__ or {}


def quoted(name: str) -> str:
    """So that a dot or a space stays part of the name."""
    return "`" + name.replace("`", "``") + "`"


def literal(path: str) -> str:
    """So that no character of the path is read as a glob."""
    return "".join("\\" + letter if letter in "\\*?[]{}" else letter for letter in path)


def arrow_schema(schema: StructType) -> pa.Schema:
    """Without any column that Arrow cannot hold."""
    columns = []
    for column in schema:
        with suppress(TypeError):
            # From Spark 4.2 on, a timestamp has no Arrow type until it is told its zone.
            zone: Any = {"timezone": "UTC"} if "timezone" in _TO_ARROW_KEYWORDS else {}
            columns.append((column.name, to_arrow_type(column.dataType, **zone)))
    return pa.schema(columns)


def spark_schema(schema: pa.Schema) -> StructType:
    return StructType([StructField(column.name, from_arrow_type(column.type)) for column in schema])


def carried_schema(schema: pa.Schema) -> pa.Schema:
    """The nearest schema that every Spark takes from Arrow."""
    return pa.schema([(column.name, _carried_type(column.type)) for column in schema])


def carried(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with its `carried_schema`. Nanoseconds are cut to microseconds."""
    return table.select(schema.names).cast(schema, safe=False)


def _carried_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _carried_type(kind.value_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC")
    if pa.types.is_unsigned_integer(kind):
        return pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    if pa.types.is_map(kind):
        return pa.map_(_carried_type(kind.key_type), _carried_type(kind.item_type))
    if hasattr(kind, "value_field"):
        return pa.list_(_carried_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _carried_type(field.type)) for field in kind])
    if pa.types.is_time(kind) or kind in (pa.large_string(), pa.string_view(), pa.null()):
        return pa.string()
    if pa.types.is_fixed_size_binary(kind) or kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    if pa.types.is_duration(kind):
        return pa.duration("us")
    return {pa.float16(): pa.float32(), pa.date64(): pa.date32()}.get(kind, kind)
