"""Deals records to blocks by the hash of their user, and groups a block's records by user."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.users.rows import Rows

ROWS_A_BLOCK = 650_000
"""With ids of 32 letters, the largest field of such a block is below 32 MB."""
_SMALLEST_BLOCK = 50_000
_BLOCKS_FOR_SMALL_LOGS = 8
_ROWS_DEALT_AT_ONCE = 2**21


@dataclass(frozen=True)
class Part:
    """One table's rows for the users of a block. Items are numbered within the part."""

    item_ids: pa.StringArray
    """In text order."""
    rows: Rows

    def numbered_as(self, item_ids: pa.StringArray) -> Rows:
        """The rows under another numbering in text order. Items that it lacks are dropped."""
        return self.rows.renumbered(numbers_of(self.item_ids, item_ids))


def numbers_of(ids: pa.StringArray, among: pa.StringArray) -> Array:
    """Each id's place in `among`, or -1."""
    return pc.index_in(ids, among).fill_null(-1).to_numpy().copy()


def block_count(rows: int) -> int:
    """A power of two. A small log still gets a few blocks, so that it uses a few cores."""
    wanted = max(rows / ROWS_A_BLOCK, min(rows / _SMALLEST_BLOCK, _BLOCKS_FOR_SMALL_LOGS), 1)
    return 2 ** int(np.ceil(np.log2(wanted)))


def homes_of(keys: Array, blocks: int) -> Array:
    """Each user's block. The top bits of their key decide."""
    return ((keys >> np.uint64(48)) * np.uint64(blocks) >> np.uint64(16)).astype(np.uint16)


def deal(tables: Iterable[pa.Table], blocks: int) -> Iterator[tuple[int, pa.Table]]:
    """Pieces of each block's share of the records.

    Each batch is sorted by block as it arrives, while it is still in the processor's cache.
    """
    shares, waiting = defaultdict(list), 0
    for batch in (batch for table in tables for batch in table.to_batches()):
        homes = homes_of(hash_ids(batch["user"]), blocks)
        by_home, starts = (
            batch.take(np.argsort(homes, kind="stable")),
            starts_of(np.bincount(homes)),
        )
        for number in np.flatnonzero(np.diff(starts)).tolist():
            shares[number].append(by_home[starts[number] : starts[number + 1]])
        if (waiting := waiting + len(batch)) >= _ROWS_DEALT_AT_ONCE:
            yield from _pieces(shares)
            shares, waiting = defaultdict(list), 0
    yield from _pieces(shares)


def group(tables: Mapping[str, pa.Table]) -> tuple[pa.StringArray, Array, dict[str, Part]]:
    """The ids and keys of all users of the dealt tables, in key order, and each table's part."""
    chunks = [chunk for table in tables.values() for chunk in table["user"].chunks]
    distinct, users = _codes(chunks)
    keys = hash_ids(distinct)
    order = pc.sort_indices(
        pa.table({"key": keys, "id": distinct}), [("key", "ascending"), ("id", "ascending")]
    ).to_numpy()
    users = _inverse(order).take(users)
    bounds = starts_of(np.array([len(table) for table in tables.values()]))
    parts = {
        name: _part(table, users[first:last], len(distinct))
        for (name, table), first, last in zip(tables.items(), bounds, bounds[1:], strict=False)
    }
    return distinct.take(order), keys[order], parts


def empty_part(users: int) -> Part:
    return Part(pa.array([], pa.string()), Rows.empty(users))


def _pieces(shares: Mapping[int, list[pa.RecordBatch]]) -> Iterator[tuple[int, pa.Table]]:
    """One table a block, with every id stored once."""
    for number, batches in shares.items():
        share = pa.concat_batches(batches)
        columns = {
            name: share[name].dictionary_encode() if name in ("user", "item") else share[name]
            for name in share.column_names
        }
        yield number, pa.table(columns)


def _part(records: pa.Table, users: Array, count: int) -> Part:
    def column(name: str, default: Any) -> Any:
        return records[name].to_numpy() if name in records.column_names else default

    item_ids, items = pa.array([""]), np.zeros(len(records), np.int32)  # for a table of users alone
    if "item" in records.column_names:
        item_ids, items = _codes(records["item"].chunks)
        by_text = pc.sort_indices(item_ids).to_numpy()
        item_ids, items = item_ids.take(by_text), _inverse(by_text).take(items)
    values, positive = (
        column("value", np.ones(len(items), np.float32)),
        column("positive", items >= 0),
    )
    starts = starts_of(np.bincount(users, minlength=count))
    order = np.argsort(users.astype(np.int64) * len(item_ids) + items)
    disliked = column("disliked", np.zeros(0, bool))
    rows = Rows(
        starts, items, values, positive, column("time", None), disliked if disliked.any() else None
    )
    return Part(item_ids, rows.gather(starts, order))


def _codes(chunks: list[pa.DictionaryArray]) -> tuple[pa.StringArray, Array]:
    merged = (
        pa.chunked_array(chunks, pa.dictionary(pa.int32(), pa.string()))
        .unify_dictionaries()
        .combine_chunks()
    )
    return merged.dictionary, merged.indices.to_numpy()


def _inverse(order: Array) -> Array:
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places
