"""Brings the lists of published runs into the blocks, as showings.

A run has many rows for each user, and they lie together. So only the first of them is hashed, and
the rows are joined to their block by that hash, with no sort.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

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
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.users.grouping import Part, homes_of, numbers_of
from adaptdiv_spark.users.rows import Rows


class Published(NamedTuple):
    """The lists of a run."""

    folder: str
    seconds: float
    """When they count as shown."""
    adds_users: bool = True
    """Whether a user whom no other table has gets a place in the blocks, or is passed over."""


class Showings(NamedTuple):
    """Some users' lists of one run."""

    run: int
    seconds: float
    keys: Array
    lengths: Array
    item_ids: pa.StringArray
    items: Array
    """(rows,) places in `item_ids`."""
    ids: pa.StringArray | None
    """The users' ids, if the run adds users."""


Dealt = tuple[int, tuple[str, Showings | AdaptdivError]]


def feeds_of(engine: Engine, runs: Sequence[Published], blocks: int) -> list[Feed]:
    """Work that yields the runs' `Showings`, as pieces for the blocks' field `shown`."""
    feeds = []
    for number, run in enumerate(runs):
        scan = open_table(engine, "fatigue.runs", Table(path=run.folder, format="parquet")).scan
        deal = partial(_deal, number, run, blocks)
        feeds += [reading.feed(deal) for reading in scan.start(engine, ["user", "item"])]
    return feeds


def added_users(pieces: Sequence[Showings]) -> dict[str, pa.Table]:
    """A table of the users that these showings add, if any, to be grouped with the block's."""
    ids = [piece.ids.dictionary_encode() for piece in pieces if piece.ids is not None]
    return {"added": pa.table({"user": pa.chunked_array(ids)})} if ids else {}


def joined(pieces: Sequence[Showings], keys: Array) -> Part:
    """The rows of the users with these keys, in no order of items. A row's value is its run."""
    item_ids = pa.concat_arrays([piece.item_ids for piece in pieces]).unique().sort()
    items = np.concatenate([numbers_of(one.item_ids, item_ids).take(one.items) for one in pieces])
    theirs = np.concatenate([piece.keys for piece in pieces])
    lengths = np.concatenate([piece.lengths for piece in pieces])
    sizes = [len(piece.keys) for piece in pieces]
    runs = np.repeat([piece.run for piece in pieces], sizes).astype(np.int16)
    seconds = np.repeat([piece.seconds for piece in pieces], sizes)

    owners = np.searchsorted(keys, theirs)
    known = np.flatnonzero(np.searchsorted(keys, theirs, "right") > owners)
    order = known[np.argsort(owners[known], kind="stable")]
    firsts, lengths = starts_of(lengths)[order], lengths[order]
    bounds = starts_of(lengths)
    items = items.take(np.repeat(firsts - bounds[:-1], lengths) + np.arange(bounds[-1]))
    starts = bounds[np.searchsorted(owners[order], np.arange(len(keys) + 1))]
    values, times = (np.repeat(column[order], lengths) for column in (runs, seconds))
    return Part(item_ids, Rows(starts, items, values, np.zeros(len(items), bool), times))


def _deal(
    number: int, run: Published, blocks: int, tables: Iterator[pa.Table], _: Tally
) -> Iterator[Dealt]:
    try:
        for rows in (rows for table in tables for rows in table.to_batches() if len(rows)):
            users = rows["user"]
            changes = pc.not_equal(users[1:], users[:-1]).to_numpy(zero_copy_only=False)
            bounds = np.r_[0, np.flatnonzero(changes) + 1, len(users)]
            ids, lengths = _text(users.take(bounds[:-1])), np.diff(bounds)
            keys = hash_ids(ids)
            homes = homes_of(keys, blocks)
            for home in np.unique(homes).tolist():
                own = homes == home
                items = rows["item"] if own.all() else rows["item"].filter(np.repeat(own, lengths))
                items = items.dictionary_encode()
                numbers = items.indices.to_numpy().astype(np.min_scalar_type(len(items.dictionary)))
                found = (keys[own], lengths[own], _text(items.dictionary), numbers)
                added = ids.filter(own) if run.adds_users else None
                yield home, ("shown", Showings(number, run.seconds, *found, added))
    except AdaptdivError as error:  # raising would make Spark try again, and log a trace
        yield 0, ("shown", error)


def _text(ids: pa.Array) -> pa.StringArray:
    return cells.ids(pa.chunked_array([ids]))
