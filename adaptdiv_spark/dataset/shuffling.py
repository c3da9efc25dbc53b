"""The one shuffle: from tables that have a user column to blocks of users.

What can be said of a table only once a user's rows are together. It goes into the tally.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset import published
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.histories import minus_one_dislikes
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Blocks, Engine, Feed, add
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.io import scores
from adaptdiv_spark.io.opening import OpenTable
from adaptdiv_spark.io.records import LogReader, Reader
from adaptdiv_spark.io.scores import check_direction
from adaptdiv_spark.io.tables import CandidateTable, Interactions
from adaptdiv_spark.io.tally import Tally, UserIds, is_placeholder, rounded_id
from adaptdiv_spark.users import grouping
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.history import SECONDS_A_DAY
from adaptdiv_spark.users.profiles import LogStatistics
from adaptdiv_spark.users.rows import Rows

_SERVED = {"log", "test", "candidates", "users"}
_MATCHED_TO = {"test": {"log"}, "blocked": _SERVED, "shown": _SERVED}


def screened(part: Part, ids: pa.StringArray, reader: Reader, tally: Tally) -> Part:
    """The part without masked scores, and with a time for each row if the table has times."""
    rows = part.rows
    for own in (ids.filter(rows.lengths > 0), part.item_ids):
        tally.error = tally.error or rounded_id(own, reader.name)
    if isinstance(reader.table, CandidateTable) and len(rows.items):
        scores.doubt_direction(rows, reader.name, reader.key, reader.table, tally)
        masked = scores.masked(rows)
        tally.take_back("masked score", masked.sum())
        rows = rows.where(~masked)
    if rows.times is not None and (untimed := np.isnan(rows.times)).any():
        rows = replace(rows, times=np.where(untimed, _stand_in_times(rows), rows.times))
    return replace(part, rows=rows)


def user_ids(ids: pa.StringArray, field: str, rows: Rows, present: Mapping[str, Array]) -> UserIds:
    """`present` has, for the block's fields, which users have rows there.

    The odd ids of the log end in `.0`, as another file of it may have them bare. Those of any
    other table are the ones that the tables which it is matched to lack.
    """
    odd, placeholders = present[field].copy(), Counter[str]()
    if field == "log":
        odd &= np.asarray(pc.ends_with(ids, ".0"))
        found = np.flatnonzero(is_placeholder(ids) | np.asarray(pc.equal(ids, "0")))
        placeholders.update({ids[user].as_py(): int(rows.lengths[user]) for user in found})
    else:
        for other in present.keys() & _MATCHED_TO.get(field, {"log", "test"}):
            odd &= ~present[other]
    sample = ids.take(np.flatnonzero(odd)[: UserIds.SAMPLE]).to_pylist()
    return UserIds(int(present[field].sum()), int(odd.sum()), sample, placeholders)


def _stand_in_times(log: Rows) -> Array:
    """A row without a time is as old as the user's oldest; a dislike, as new as their newest."""
    assert log.times is not None
    present = log.lengths > 0
    oldest, newest = (
        np.repeat(combine.reduceat(log.times, log.starts[:-1][present]), log.lengths[present])
        for combine in (np.fmin, np.fmax)
    )
    times = oldest if log.disliked is None else np.where(log.disliked, newest, oldest)
    return np.nan_to_num(times, nan=np.nan_to_num(np.fmin.reduce(log.times)))


Piece = tuple[str, pa.Table | published.Showings | Tally | AdaptdivError]
"""With the name of the block's field that it is for."""

_NOTHING: tuple[dict[str, Tally], list[AdaptdivError]] = ({}, [])
_ALWAYS = ("log", "history", "disliked", "test")
_OPTIONAL = ("candidates", "blocked", "users", "lists")


class Input(NamedTuple):
    """A table that has a user column, and how its cells become records."""

    table: OpenTable
    roles: dict[str, str]
    read: Reader


def input_of(job: Job, opened: OpenTable) -> Input:
    table, given = opened.table, (opened.name, opened.key)
    if isinstance(table, CandidateTable):
        check_direction(*given, table)
    if not isinstance(table, Interactions):
        return Input(opened, opened.roles(), Reader(*given, table, opened.decimal))
    end = table.as_of.timestamp() if table.as_of else np.inf
    days = table.window_days or np.inf
    start = (table.as_of or job.started).timestamp() - days * SECONDS_A_DAY
    candidates = job.config.candidates
    needs_times = table.repeats == "last" or candidates.half_life is not None
    dislikes = minus_one_dislikes(candidates)
    reader = LogReader(*given, table, opened.decimal, needs_times, (start, end), dislikes)
    return Input(opened, opened.roles(), reader)


def shuffle(
    engine: Engine,
    inputs: Mapping[str, Input],
    finish: Callable[[Block], Block],
    runs: Sequence[published.Published] = (),
    weight: float = 1,
) -> tuple[Blocks[Block], dict[str, Tally]]:
    """Read each input into the blocks' field of its name, and raise if any of them is bad.

    The lists of `runs` go to `shown`. A row counts `weight` times towards the number of blocks.
    """
    rows = sum(source.table.scan.rows for source in inputs.values())
    readers = {name: source.read for name, source in inputs.items()}
    while True:
        count = grouping.block_count(int(rows * weight))
        feeds = [feed for item in inputs.items() for feed in _feeds(engine, *item, count)]
        feeds += published.feeds_of(engine, runs, count)
        blocks = engine.shuffle(feeds, count, partial(_build, readers, finish), Block)
        tallies, errors = blocks.only("tallies", "errors").sum(_findings, None) or _NOTHING
        tallies = {name: tallies.get(name, Tally()) for name in inputs}
        torn = [inputs[name].table for name, tally in tallies.items() if tally.torn]
        for table in torn:
            table.scan = table.scan.unsplit()
        if not torn:
            if errors:
                raise errors[0]
            for name, tally in tallies.items():
                inputs[name].table.check(tally)
            # The rows of files were estimated. Blocks must follow from the data, not from its
            # form, so an estimate that gave another number of blocks means reading again.
            rows = sum(tally.rows for tally in tallies.values())
            if grouping.block_count(int(rows * weight)) == count:
                return blocks, tallies
        blocks.release()


def _feeds(engine: Engine, name: str, source: Input, count: int) -> list[Feed]:
    table, roles, read = source

    def deal(tables: Iterator[pa.Table], tally: Tally) -> Iterator[tuple[int, Piece]]:
        by_role = (
            pa.table({role: raw[column] for role, column in roles.items()}) for raw in tables
        )
        try:
            for number, piece in grouping.deal((read(raw, tally) for raw in by_role), count):
                yield number, (name, piece)
        except AdaptdivError as error:  # raising would make Spark try again, and log a trace
            yield 0, (name, error)
        yield 0, (name, tally)

    columns = list(dict.fromkeys(roles.values()))
    return [reading.feed(deal) for reading in table.scan.start(engine, columns)]


def _build(
    readers: Mapping[str, Reader], finish: Callable[[Block], Block], pieces: list[Piece]
) -> Block:
    records, errors, showings = defaultdict(list), [], []
    tallies: dict[str, Tally] = {}
    for name, piece in pieces:
        if isinstance(piece, Tally):
            tallies = add(tallies, {name: piece})
        elif isinstance(piece, AdaptdivError):
            errors.append(piece)
        elif isinstance(piece, published.Showings):
            showings.append(piece)
        else:
            records[name].append(piece)
    tables = {name: pa.concat_tables(pieces) for name, pieces in records.items()}
    ids, keys, found = grouping.group(tables | published.added_users(showings))
    found = {name: found[name] for name in tables}
    parts: dict[str, Any] = dict.fromkeys(_OPTIONAL)
    parts |= dict.fromkeys([*_ALWAYS, *readers], grouping.empty_part(len(ids))) | found
    present = {name: part.rows.lengths > 0 for name, part in found.items()}
    for name, part in found.items():
        tally = Tally(users=user_ids(ids, name, part.rows, present))
        parts[name] = screened(part, ids, readers[name], tally)
        tallies = add(tallies, {name: tally})
    if showings:
        parts["shown"] = published.joined(showings, keys)
    statistics = LogStatistics.of(parts["log"].rows)
    return finish(
        Block(
            ids,
            keys,
            **parts,
            statistics=statistics,
            split_rows=(0, 0),
            tallies=tallies,
            errors=errors,
        )
    )


def _findings(block: Block, _: None) -> tuple[dict[str, Tally], list[AdaptdivError]]:
    return block.tallies, block.errors
