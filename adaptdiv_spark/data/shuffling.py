"""The one shuffle: from tables that have a user column to blocks of users."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.config.tables import CandidateTable, Interactions
from adaptdiv_spark.data import published, screening
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.histories import minus_one_dislikes
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.data.tables import OpenTable
from adaptdiv_spark.engine.interface import Blocks, Engine, Feed
from adaptdiv_spark.engine.summing import add
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.reading.records import LogReader, Reader
from adaptdiv_spark.reading.scores import check_direction
from adaptdiv_spark.reading.tally import Tally
from adaptdiv_spark.users import grouping
from adaptdiv_spark.users.history import SECONDS_A_DAY
from adaptdiv_spark.users.statistics import LogStatistics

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
        tally = Tally(users=screening.user_ids(ids, name, part.rows, present))
        parts[name] = screening.screened(part, ids, readers[name], tally)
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
