"""Streams a run's lists into one file, with one row a user."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.engine.storage import Entry, Storage
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.publishing.export_formats import Writer
from adaptdiv_spark.publishing.records import Run, open_part, whole_parts
from adaptdiv_spark.publishing.whole_file import whole_file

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
