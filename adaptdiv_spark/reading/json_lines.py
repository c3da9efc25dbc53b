"""JSON Lines as Arrow tables. Numbers and flags come as text, so that no id is rounded."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading.columns import folded
from adaptdiv_spark.reading.tally import Tally

_PROBLEM = "Each line must hold whole JSON objects, in UTF-8"
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_TYPED = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_SAMPLE_OBJECTS = 200
_SAMPLE_BYTES = 2**16
_BLANKS = re.compile(r"[\s\ufeff]*")


def schema_of(heads: Iterable[bytes], file: str, wanted: Sequence[str]) -> pa.Schema:
    """From whole lines of some files: the first of each, and the first with a wanted key."""
    lines = []
    for head in heads:
        lines += head.split(b"\n", _SAMPLE_OBJECTS)[:_SAMPLE_OBJECTS]
        lowered = head.lower()
        for name in {folded(name).encode() for name in wanted}:
            found = re.search(rb'"%s"\s*:\s*(?!null|\[\])\S' % re.escape(name), lowered)
            if found:
                start = head.rfind(b"\n", 0, found.start()) + 1
                lines.append(head[start : head.find(b"\n", start) + 1 or None])
    if not (objects := _objects(lines, Tally())):
        raise InputError(f"{file} is not JSON Lines. Write one UTF-8 JSON object a line.")
    return pa.schema(_type_of(objects))


def parse(
    chunks: Iterable[bytes], schema: pa.Schema, columns: Sequence[str], tally: Tally
) -> Iterator[pa.Table]:
    """Parse chunks of whole lines. A key that an object lacks is null."""
    wanted = pa.schema([schema.field(name) for name in columns])
    for chunk in chunks:
        rows = _by_arrow(chunk, wanted)
        yield _by_python(chunk, wanted, tally) if rows is None else rows


def _by_arrow(chunk: bytes, wanted: pa.Schema) -> pa.Table | None:
    """The quick way, for flat columns whose cells are all of one type. Else None."""
    try:
        first = [json.loads(line) for line in chunk[:_SAMPLE_BYTES].splitlines()[:-1][:20]]
        kinds = ({type(found.get(name)) for found in first} - {type(None)} for name in wanted.names)
        typed = pa.schema(
            (name, _TYPED[float if float in own else own.pop()])
            for name, own in zip(wanted.names, kinds, strict=True)
        )
        rows = pyarrow.json.read_json(
            pa.BufferReader(chunk),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk) + 1),
            pyarrow.json.ParseOptions(typed, unexpected_field_behavior="ignore"),
        )
        rows.validate(full=True)
    except (ValueError, KeyError, AttributeError, RecursionError, pa.ArrowException):
        return None
    lines = np.count_nonzero(np.frombuffer(chunk, np.uint8)[:-1] == ord("\n")) + 1
    if len(rows) != lines or any(map(pa.types.is_nested, wanted.types)):
        return None
    if all(column.null_count for column in rows.columns) and re.search(rb"(?m)^\s*null", chunk):
        return None  # some versions of Arrow take such a line for a row
    for place, (name, column) in enumerate(zip(wanted.names, rows.columns, strict=True)):
        key = f'"{name}"'.encode()
        if column.null_count and chunk.lower().count(key.lower()) != chunk.count(key):
            return None  # some objects have the key in another case
        # A whole float may be an id, which must stay as it is written.
        if column.type == pa.float64() and pc.any(pc.equal(pc.floor(column), column)).as_py():
            written = re.findall(re.escape(key) + rb"\s*:\s*([-\d.eE+]+)", chunk)
            if column.null_count or len(written) != len(rows):
                return None
            rows = rows.set_column(place, name, pa.array(written, pa.string()))
    return rows.cast(wanted)


def _by_python(chunk: bytes, wanted: pa.Schema, tally: Tally) -> pa.Table:
    objects, columns = _objects(chunk.splitlines(), tally), {}
    spellings = {key for found in objects for key in found}
    for field in wanted:
        values = [found.get(field.name) for found in objects]
        for key in spellings - {field.name}:
            if folded(key) == folded(field.name) and key not in wanted.names:
                values = [found.get(key, own) for found, own in zip(objects, values, strict=True)]
        columns[field.name] = values
    misfits = {
        row
        for field in wanted
        if field.type == pa.string()
        for row, value in enumerate(columns[field.name])
        if value and isinstance(value, list | dict)
    }
    problem = "A key must not hold an array or object where other lines have a plain value"
    tally.malformed(
        problem, len(misfits), [json.dumps(objects[row]) for row in sorted(misfits)[:3]]
    )
    fitting = [row for row in range(len(objects)) if row not in misfits]
    arrays = [[_as(field.type, columns[field.name][row]) for row in fitting] for field in wanted]
    try:
        return pa.table(arrays, schema=wanted)
    except UnicodeError as error:
        raise InputError(f"A JSON text holds half of a character: {error}. Mend it.") from None


def _objects(lines: Iterable[bytes], tally: Tally) -> list[dict[str, Any]]:
    """Files that were joined end to end have two objects on a line."""
    objects, malformed = [], []
    for line in lines:
        try:
            text, place, found = line.decode(), 0, []
            while (blanks := _BLANKS.match(text, place)) and blanks.end() < len(text):
                one, place = _DECODER.raw_decode(text, blanks.end())
                if not isinstance(one, dict):
                    raise ValueError
                found.append(one)
            objects += found
        except (ValueError, RecursionError):
            # Each object counts, or one line that is allowed could hide many.
            malformed += [line[:200].decode(errors="replace")] * (1 + line.count(b"}{"))
    tally.malformed(_PROBLEM, len(malformed), malformed)
    return objects


def _type_of(values: list[Any]) -> pa.DataType:
    if lists := [value for value in values if isinstance(value, list)]:
        return pa.list_(_type_of([element for value in lists for element in value]))
    if objects := [value for value in values if value and isinstance(value, dict)]:
        keys = dict.fromkeys(key for value in objects for key in value)
        return pa.struct([(key, _type_of([value.get(key) for value in objects])) for key in keys])
    return pa.string()


def _as(kind: pa.DataType, value: Any) -> Any:
    if value is None or value in ([], {}) and kind == pa.string():
        return None
    if pa.types.is_list(kind):
        return [
            _as(kind.value_type, one) for one in (value if isinstance(value, list) else [value])
        ]
    if pa.types.is_struct(kind):
        fields = value if isinstance(value, dict) else {}
        return {field.name: _as(field.type, fields.get(field.name)) for field in kind}
    return value if isinstance(value, str) else json.dumps(value)
