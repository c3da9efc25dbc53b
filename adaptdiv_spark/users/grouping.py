"""Deals records to blocks by the hash of their user, and groups a block's records by user."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.rows import Rows

ROWS_A_BLOCK = 650_000
"""With ids of 32 letters, the largest field of such a block is below 32 MB."""
_SMALLEST_BLOCK = 50_000
_BLOCKS_FOR_SMALL_LOGS = 8
_ROWS_DEALT_AT_ONCE = 2**21
_SHORTEST_RUNS = 4
_ROWS_LOOKED_AT = 256


@dataclass(frozen=True)
class Part:
    """One table's part of a block: its rows, with the ids of their items.

    Each part numbers its own items, as blocks are built before all items are known. `numbered_as`
    gives plain `Rows` under the numbers of the whole dataset.
    """

    item_ids: pa.StringArray
    """In text order."""
    rows: Rows

    def numbered_as(self, item_ids: pa.StringArray) -> Rows:
        """The rows under another numbering in text order. Items that it lacks are dropped."""
        return self.rows.renumbered(numbers_of(self.item_ids, item_ids))


class Products(NamedTuple):
    """`items.product`: the product of each size or colour."""

    variants: pa.StringArray
    products: pa.StringArray

    def of(self, ids: pa.StringArray) -> pa.StringArray:
        """Any id that is no variant's stays as it is, so a table may name products too."""
        return pc.coalesce(self.products.take(pc.index_in(ids, self.variants)), ids)

    def of_part(self, part: Part) -> Part:
        """The same rows, with products for items."""
        products = self.of(part.item_ids)
        distinct = products.unique().sort()
        rows = part.rows.renumbered(numbers_of(products, distinct))
        return Part(distinct, rows.sorted_by(rows.items))


def numbers_of(ids: pa.StringArray, among: pa.StringArray) -> Array:
    """Each id's place in `among`, or -1."""
    return pc.index_in(ids, among).fill_null(-1).to_numpy().copy()


def block_count(rows: int) -> int:
    """A power of two. A small log still gets a few blocks, so that it uses a few cores."""
    wanted = max(rows / ROWS_A_BLOCK, min(rows / _SMALLEST_BLOCK, _BLOCKS_FOR_SMALL_LOGS), 1)
    return 2 ** int(np.ceil(np.log2(wanted)))


def block_numbers(keys: Array, blocks: int) -> Array:
    """Each user's block. The top bits of their key decide."""
    return ((keys >> np.uint64(48)) * np.uint64(blocks) >> np.uint64(16)).astype(np.uint16)


def deal(tables: Iterable[pa.Table], blocks: int) -> Iterator[tuple[int, pa.Table]]:
    """The records in tables that each belong to one block, with that block's number.

    Ids are text or integers. Each batch is sorted by block as it arrives, while it is still in the
    processor's cache.
    """
    shares, waiting = defaultdict(list), 0
    for batch in (batch for table in tables for batch in table.to_batches() if len(batch)):
        for number, share in _shares(batch, blocks):
            shares[number].append(share)
        if (waiting := waiting + len(batch)) >= _ROWS_DEALT_AT_ONCE:
            yield from _joined(shares)
            shares, waiting = defaultdict(list), 0
    yield from _joined(shares)


def group(tables: Mapping[str, pa.Table]) -> tuple[pa.StringArray, Array, dict[str, Part]]:
    """The ids and keys of all users of the dealt tables, in key order, and each table's part."""
    distinct, users = _codes([_encoded(one) for t in tables.values() for one in t["user"].chunks])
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


class _Share(NamedTuple):
    """One block's rows of one batch."""

    users: pa.Array
    lengths: Array | None
    """Where a user's rows follow one another, their id is hashed and moved once for so many."""
    others: pa.RecordBatch


def _shares(batch: pa.RecordBatch, blocks: int) -> Iterator[tuple[int, _Share]]:
    users, runs = batch["user"], _runs(batch["user"])
    users = users if runs is None else users.take(runs[:-1])
    numbers = block_numbers(hash_ids(users.cast(pa.string())), blocks)
    order, starts = _sorted_by(numbers.astype(np.int32), blocks)
    users, lengths, bounds = users.take(order), None, starts
    if runs is not None:
        lengths = np.diff(runs)[order]
        placed = starts_of(lengths)
        order = np.repeat(runs[order] - placed[:-1], lengths) + np.arange(placed[-1])
        bounds = placed[starts]
    others = batch.drop_columns("user").take(order)
    for number in np.flatnonzero(np.diff(starts)).tolist():
        own, rows = (slice(*edges[number : number + 2].tolist()) for edges in (starts, bounds))
        yield number, _Share(users[own], None if lengths is None else lengths[own], others[rows])


def _runs(ids: pa.Array) -> Array | None:
    """Where each run of one id starts, and where the last ends. None if the first are short."""

    def starts(some: pa.Array) -> Array:
        changes = pc.indices_nonzero(pc.not_equal(some[1:], some[:-1])).to_numpy()
        return np.concatenate([[0], changes.astype(np.int64) + 1, [len(some)]])

    first = ids[:_ROWS_LOOKED_AT]
    return starts(ids) if (len(starts(first)) - 1) * _SHORTEST_RUNS <= len(first) else None


def _joined(shares: Mapping[int, list[_Share]]) -> Iterator[tuple[int, pa.Table]]:
    """One table a block, whose ids are dictionaries of text."""
    for number, own in shares.items():
        users = _encoded(pa.concat_arrays([share.users for share in own]))
        if any(share.lengths is not None for share in own):
            lengths = [np.ones(len(ids), int) if n is None else n for ids, n, _ in own]
            codes = users.indices.to_numpy().repeat(np.concatenate(lengths))
            users = pa.DictionaryArray.from_arrays(codes, users.dictionary, safe=False)
        columns = {"user": users}
        for name in sorted(own[0].others.column_names):
            joined = pa.concat_arrays([share.others[name] for share in own])
            columns[name] = _encoded(joined) if name == "item" else joined
        yield number, pa.table(columns)


def _part(records: pa.Table, users: Array, count: int) -> Part:
    def column(name: str) -> Any:
        if name not in records.column_names:
            return None
        return records[name].to_numpy().take(order)

    item_ids, items = pa.array([""]), np.zeros(len(records), np.int32)  # for a table of users alone
    if "item" in records.column_names:
        item_ids, items = _codes(records["item"].chunks, in_text_order=True)
    order, starts = _sorted_by(users, count, _sorted_by(items, len(item_ids))[0])
    order = order.astype(np.intp)  # else each `take` would convert it
    if (values := column("value")) is None:
        values = np.ones(len(items), np.float32)
    if (positive := column("positive")) is None:
        positive = np.ones(len(items), bool)
    has_dislikes = "disliked" in records.column_names and pc.any(records["disliked"]).as_py()
    disliked = column("disliked") if has_dislikes else None
    return Part(
        item_ids, Rows(starts, items.take(order), values, positive, column("time"), disliked)
    )


def _encoded(ids: pa.Array) -> pa.DictionaryArray:
    """Integers become text once each."""
    found = ids.dictionary_encode()
    texts = found.dictionary.cast(pa.string())
    return pa.DictionaryArray.from_arrays(found.indices, texts, safe=False)


def _codes(
    chunks: list[pa.DictionaryArray], in_text_order: bool = False
) -> tuple[pa.StringArray, Array]:
    """The distinct ids of all chunks, and each row's place among them."""
    entries = [chunk.dictionary for chunk in chunks] or [pa.array([], pa.string())]
    merged = pa.concat_arrays(entries).dictionary_encode()
    distinct, places = merged.dictionary, merged.indices.to_numpy()
    if in_text_order:
        by_text = pc.sort_indices(distinct).to_numpy()
        distinct, places = distinct.take(by_text), _inverse(by_text).take(places)
    codes, entry, row = np.empty(sum(map(len, chunks)), np.int32), 0, 0
    for chunk in chunks:
        places[entry:].take(
            chunk.indices.to_numpy(), out=codes[row : row + len(chunk)], mode="clip"
        )
        entry, row = entry + len(chunk.dictionary), row + len(chunk)
    return distinct, codes


def _sorted_by(keys: Array, count: int, rows: Array | None = None) -> tuple[Array, Array]:
    """The rows in order of their int32 keys, which are below `count`, and where each key starts.

    Rows of one key keep the order that they have in `rows`.
    """
    order, starts = np.empty(len(keys), np.int32), np.zeros(count + 2, np.int64)
    rows = np.arange(len(keys), dtype=np.int32) if rows is None else rows
    _counting_sort(keys, rows, starts, order)
    return order, starts[:-1]


@kernel
def _counting_sort(keys: Array, rows: Array, starts: Array, order: Array) -> None:
    for key in keys:
        starts[key + 2] += 1
    for key in range(2, len(starts)):
        starts[key] += starts[key - 1]
    for row in rows:
        order[starts[keys[row] + 1]] = row
        starts[keys[row] + 1] += 1


def _inverse(order: Array) -> Array:
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places
