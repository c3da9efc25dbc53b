"""JSON Lines as Arrow tables. Numbers and flags come as text, so that no id is rounded."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading.tally import Tally

_PROBLEM = "Each line must be one JSON object, in UTF-8"
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def schema_of(heads: Iterable[bytes], file: str) -> pa.Schema:
    """From the first whole lines of some files."""
    objects = [found for head in heads for found in _objects(head, Tally())]
    if not objects:
        raise InputError(f"{file} is not JSON Lines. Write one UTF-8 JSON object a line.")
    return pa.schema(_type_of(objects))


def parse(
    chunks: Iterable[bytes], schema: pa.Schema, columns: Sequence[str], tally: Tally
) -> Iterator[pa.Table]:
    """Parse chunks of whole lines. A key that an object lacks is null."""
    for chunk in chunks:
        objects, arrays = _objects(chunk, tally), {}
        for name in columns:
            kind = schema.field(name).type
            arrays[name] = pa.array([_as(kind, found.get(name)) for found in objects], kind)
        yield pa.table(arrays)


def _objects(chunk: bytes, tally: Tally) -> list[dict[str, Any]]:
    objects, malformed = [], []
    for line in filter(bytes.strip, chunk.splitlines()):
        try:
            found = _DECODER.decode(line.decode("utf-8-sig"))
        except ValueError:
            found = None
        if isinstance(found, dict):
            objects.append(found)
        else:
            malformed.append(line.decode(errors="replace"))
    tally.malformed(_PROBLEM, len(malformed), malformed)
    return objects


def _type_of(values: list[Any]) -> pa.DataType:
    values = [value for value in values if value is not None]
    if values and all(isinstance(value, list) for value in values):
        return pa.list_(_type_of([element for value in values for element in value]))
    if any(values) and all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return pa.struct([(key, _type_of([value.get(key) for value in values])) for key in keys])
    return pa.string()


def _as(kind: pa.DataType, value: Any) -> Any:
    if value is None:
        return None
    if pa.types.is_list(kind):
        return [
            _as(kind.value_type, one) for one in (value if isinstance(value, list) else [value])
        ]
    if pa.types.is_struct(kind):
        fields = value if isinstance(value, dict) else {}
        return {field.name: _as(field.type, fields.get(field.name)) for field in kind}
    return value if isinstance(value, str) else json.dumps(value)
