"""Streams a run's lists into one file, with one row a user.

Lists with one row a user, as JSON lines, CSV or Parquet. Each works on whole columns.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.arrow_storage import whole_file
from adaptdiv_spark.io.storage import Entry, Storage
from adaptdiv_spark.publishing.runs import Run, open_part, whole_parts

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


_ROWS_A_BATCH = 2**18


class Titles(NamedTuple):
    """Of the catalogue's items, each once."""

    ids: pa.StringArray
    titles: pa.StringArray

    def of(self, items: pa.Array) -> pa.Array:
        """Null for an item that has none. The few are hashed, and the catalogue looked up."""
        items = items.dictionary_encode()
        places = pc.index_in(self.ids, items.dictionary.cast(pa.string()))
        rows = np.full(len(items.dictionary), -1)
        rows[places.drop_null()] = np.flatnonzero(places.is_valid())
        titles = self.titles.take(pa.array(rows, mask=rows < 0))
        return pa.DictionaryArray.from_arrays(items.indices, titles)


def export_run(storage: Storage, run: Run, path: str, write: Writer, titles: Titles | None) -> int:
    """Returns the number of rows written."""
    parts, longest = whole_parts(storage, run), 0
    if not run.facts.recommendations:
        raise InputError(f"Run {run.id} gave nobody a list, so there is nothing to export.")
    for part in parts:
        with open_part(storage, part) as file:
            stored = file.schema_arrow
            for ranks in file.iter_batches(_ROWS_A_BATCH, columns=["rank"]):
                longest = max(longest, pc.max(ranks[0]).as_py())
    owner, item = list(stored)[:2]
    fields = [owner, ("items" if item.name == "item" else item.name, pa.list_(item.type))]
    fields += [("titles", pa.list_(pa.string()))] if titles else []
    arm = ["arm"] if "arm" in stored.names else []
    schema = pa.schema(fields + [(name, pa.string()) for name in arm])

    def grouped() -> Iterator[pa.RecordBatch]:
        for rows in _whole_lists(storage, parts, [owner.name, item.name, "rank", *arm]):
            yield pa.record_batch(_by_owner(rows, titles, run), schema.names)

    with whole_file(storage, path) as target:
        write(target, grouped(), schema, longest)
    return run.facts.served


def _whole_lists(
    storage: Storage, parts: list[Entry], columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """The rows of the files, in batches that cut no list in two."""
    held: list[pa.RecordBatch] = []
    for part in parts:
        with open_part(storage, part, read_dictionary=columns[1:2] + columns[3:]) as file:
            for rows in file.iter_batches(_ROWS_A_BATCH, columns=columns):
                if len(firsts := np.flatnonzero(rows["rank"].to_numpy() == 1)):
                    if pieces := [piece for piece in (*held, rows[: firsts[-1]]) if len(piece)]:
                        yield pa.concat_batches(pieces)
                    # Compacted, or each batch would inherit the dictionaries of all before it.
                    held, rows = [], _compacted(rows[firsts[-1] :])
                held.append(rows)
    yield pa.concat_batches(held)


def _compacted(rows: pa.RecordBatch) -> pa.RecordBatch:
    columns = [
        column.dictionary_decode().dictionary_encode()
        if pa.types.is_dictionary(column.type)
        else column
        for column in rows.columns
    ]
    return pa.record_batch(columns, rows.schema)


def _by_owner(rows: pa.RecordBatch, titles: Titles | None, run: Run) -> list[pa.Array]:
    owners, items, ranks, *others = rows.columns
    ranks = ranks.to_numpy()
    goes_on = pc.equal(owners[1:], owners[:-1]).to_numpy(zero_copy_only=False)
    if ranks[0] != 1 or (ranks[1:] != np.where(goes_on, ranks[:-1] + 1, 1)).any():
        raise InputError(f"{run.lists} is no longer in the order in which it was published.")
    firsts = np.flatnonzero(ranks == 1)
    bounds = np.append(firsts, len(rows)).astype(np.int32)
    listed = [items, titles.of(items)] if titles else [items]
    lists = [pa.ListArray.from_arrays(bounds, values) for values in listed]
    return [owners.take(firsts), *lists, *(column.take(firsts) for column in others)]
