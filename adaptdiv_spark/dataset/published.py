"""Reads the lists of published runs, for fatigue and `readout`.

A run has many rows for each user, and they lie together. So only the first of them is hashed, and
the rows are joined to their block by that hash, with no sort.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.engine.interface import Engine, Feed
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.opening import open_table
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.users.grouping import Part, block_numbers, numbers_of
from adaptdiv_spark.users.rows import Rows

Dealt = tuple[int, tuple[str, Any]]
"""A block's number, and something for it under a name."""


class Published(NamedTuple):
    """The lists of a run."""

    folder: str
    seconds: float
    """When they count as shown."""


class Showings(NamedTuple):
    """Some users' lists of one run."""

    run: int
    seconds: float
    keys: Array
    lengths: Array
    item_ids: pa.StringArray
    items: Array
    """(rows,) places in `item_ids`."""


def read_lists(
    engine: Engine,
    folder: str,
    columns: Sequence[str],
    deal: Callable[[Array, Array, pa.RecordBatch], Iterator[Dealt]],
) -> list[Feed]:
    """For a shuffle. `deal` gets some users' keys, their numbers of rows, and those rows."""

    def work(tables: Iterator[pa.Table], _: Any) -> Iterator[Dealt]:
        try:
            for rows in (rows for table in tables for rows in table.to_batches() if len(rows)):
                users = rows["user"]
                changes = pc.not_equal(users[1:], users[:-1]).to_numpy(zero_copy_only=False)
                bounds = np.r_[0, np.flatnonzero(changes) + 1, len(users)]
                yield from deal(hash_ids(as_text(users.take(bounds[:-1]))), np.diff(bounds), rows)
        except AdaptdivError as error:  # raising would make Spark try again, and log a trace
            yield 0, ("errors", error)

    scan = open_table(engine, "output", Table(path=folder, format="parquet")).scan
    return [reading.feed(work) for reading in scan.start(engine, ["user", *columns])]


def feeds_of(engine: Engine, runs: Sequence[Published], blocks: int) -> list[Feed]:
    """Work that yields the runs' `Showings`, for the blocks' field `shown`."""
    return [
        feed
        for number, (folder, seconds) in enumerate(runs)
        for feed in read_lists(engine, folder, ["item"], partial(_deal, number, seconds, blocks))
    ]


def joined(found: Sequence[Showings], keys: Array) -> Part:
    """The rows of the users with these keys, in no order of items. A row's value is its run."""
    item_ids = pa.concat_arrays([one.item_ids for one in found]).unique().sort()
    items = np.concatenate([numbers_of(one.item_ids, item_ids).take(one.items) for one in found])
    theirs = np.concatenate([one.keys for one in found])
    lengths = np.concatenate([one.lengths for one in found])
    sizes = [len(one.keys) for one in found]
    runs = np.repeat([one.run for one in found], sizes).astype(np.int16)
    seconds = np.repeat([one.seconds for one in found], sizes)

    owners = np.searchsorted(keys, theirs)
    known = np.flatnonzero(np.searchsorted(keys, theirs, "right") > owners)
    order = known[np.argsort(owners[known], kind="stable")]
    firsts, lengths = starts_of(lengths)[order], lengths[order]
    bounds = starts_of(lengths)
    items = items.take(np.repeat(firsts - bounds[:-1], lengths) + np.arange(bounds[-1]))
    starts = bounds[np.searchsorted(owners[order], np.arange(len(keys) + 1))]
    values, times = (np.repeat(column[order], lengths) for column in (runs, seconds))
    return Part(item_ids, Rows(starts, items, values, np.zeros(len(items), bool), times))


def as_text(ids: pa.Array) -> pa.StringArray:
    return cells.ids(pa.chunked_array([ids]))


def _deal(
    run: int, seconds: float, blocks: int, keys: Array, lengths: Array, rows: pa.RecordBatch
) -> Iterator[Dealt]:
    numbers = block_numbers(keys, blocks)
    for number in np.unique(numbers).tolist():
        own = numbers == number
        items = rows["item"] if own.all() else rows["item"].filter(np.repeat(own, lengths))
        items = items.dictionary_encode()
        places = items.indices.to_numpy().astype(np.min_scalar_type(len(items.dictionary)))
        found = Showings(run, seconds, keys[own], lengths[own], as_text(items.dictionary), places)
        yield number, ("shown", found)
