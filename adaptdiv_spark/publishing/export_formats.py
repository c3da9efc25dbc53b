"""Lists with one row a user, as JSON lines, CSV or Parquet. Each works on whole columns."""

from collections.abc import Callable, Iterable
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.reading import cells

Writer = Callable[[IO[bytes], Iterable[pa.RecordBatch], pa.Schema, int], None]
"""Takes the file, the rows, their schema, and the length of the longest list."""

_JSON_ESCAPES = {"\\": "\\\\", '"': '\\"'} | {chr(code): f"\\u{code:04x}" for code in range(32)}
_FORMULA = r"^([\s\pZ]*[-=+@－＝＋＠]|['\t\r\n])"  # noqa: RUF001
"""Text that a spreadsheet may compute, or that starts with the mark which stops it doing so."""


def write_jsonl(file: IO[bytes], batches: Iterable[pa.RecordBatch], _: pa.Schema, __: int) -> None:
    for rows in batches:
        parts: list[str | pa.Array] = []
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            parts.append(f'{"," if parts else "{"}"{name}":')
            if pa.types.is_list(column.type):
                values = pa.ListArray.from_arrays(column.offsets, _each(_json, column.values))
                parts += ["[", pc.binary_join(values, ","), "]"]
            else:
                parts.append(_each(_json, column))
        _write_lines(file, _joined(*parts, "}\n"))


def write_csv(
    file: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema, longest: int
) -> None:
    """A list has a column for each rank: `items` becomes `item_1`, `item_2` and so on."""
    header: list[str] = []
    for field in schema:
        ranked = (f"{field.name.removesuffix('s')}_{rank}" for rank in range(1, longest + 1))
        header += ranked if pa.types.is_list(field.type) else [field.name]
    file.write(f"{','.join(header)}\n".encode())
    for rows in batches:
        parts: list[str | pa.Array] = []
        for column in rows.columns:
            if pa.types.is_list(column.type):
                values = pa.ListArray.from_arrays(column.offsets, _each(_csv, column.values))
                padding = pc.binary_repeat(",", longest - np.diff(column.offsets))
                parts += [pc.binary_join(values, ","), padding, ","]
            else:
                parts += [_each(_csv, column), ","]
        _write_lines(file, _joined(*parts[:-1], "\n"))


def write_parquet(
    file: IO[bytes], batches: Iterable[pa.RecordBatch], schema: pa.Schema, _: int
) -> None:
    from pyarrow.parquet import ParquetWriter

    repeating = [
        f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name
        for field in list(schema)[1:]
    ]
    with ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for rows in batches:
            writer.write_batch(rows.cast(schema))


WRITERS: dict[str, Writer] = {".jsonl": write_jsonl, ".parquet": write_parquet, ".csv": write_csv}


def _each(spell: Callable[[pa.Array], pa.Array], values: pa.Array) -> pa.Array:
    """The values as they are written. Text that repeats is spelled once."""
    if pa.types.is_dictionary(values.type):
        return _each(spell, values.dictionary).take(values.indices)
    return spell(values) if cells.is_text(values.type) else values.cast(pa.string())


def _json(texts: pa.Array) -> pa.Array:
    met = set(np.flatnonzero(np.bincount(cells.bytes_of(texts)[1])))
    for letter, escape in _JSON_ESCAPES.items():
        if ord(letter) in met:
            texts = pc.replace_substring(texts, letter, escape)
    return _joined('"', texts, '"').fill_null("null")


def _csv(texts: pa.Array) -> pa.Array:
    """Always in quotes, so that no spreadsheet starts a cell at a semicolon or a tab within."""
    marks = pc.if_else(pc.match_substring_regex(texts, _FORMULA), "\"'", '"')
    return _joined(marks, pc.replace_substring(texts, '"', '""'), '"').fill_null("")


def _joined(*parts: str | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _write_lines(file: IO[bytes], lines: pa.Array) -> None:
    bounds, letters = cells.bytes_of(lines)
    file.write(letters[bounds[0] :].data)
