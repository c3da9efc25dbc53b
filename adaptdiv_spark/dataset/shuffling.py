"""The one shuffle: from tables that have a user column to blocks of users."""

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
from adaptdiv_spark.dataset.block import CANDIDATES, Block
from adaptdiv_spark.engine.interface import Blocks, Engine, Feed, add
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.io import scores
from adaptdiv_spark.io.opening import OpenTable
from adaptdiv_spark.io.records import LogReader, Reader
from adaptdiv_spark.io.tables import CandidateTable
from adaptdiv_spark.io.tally import Tally, UserIds, is_placeholder, rounded_id
from adaptdiv_spark.users import grouping
from adaptdiv_spark.users.grouping import Part, Products
from adaptdiv_spark.users.rows import Rows

Message = tuple[str, pa.Table | published.Showings | Tally | AdaptdivError]
"""What a reading task sends to a block, with the name of its input."""

_FIELDS = ("log", "test", "users", "lists")
"""Inputs of these names fill a block's fields. Any other name is a key of its `tables`."""
_NOTHING: tuple[dict[str, Tally], list[AdaptdivError]] = ({}, [])


class Input(NamedTuple):
    """A table that has a user column, and how its cells become records."""

    table: OpenTable
    roles: dict[str, str]
    read: Reader


def shuffle(
    engine: Engine,
    inputs: Mapping[str, Input],
    products: Products | None,
    finish: Callable[[Block], Block],
    runs: Sequence[published.Published] = (),
    weight: float = 1,
) -> tuple[Blocks[Block], dict[str, Tally]]:
    """Read the inputs into blocks, and raise if any of them is bad.

    The lists of `runs` go to `shown`. A row counts `weight` times towards the number of blocks.
    """
    rows = sum(source.table.scan.rows for source in inputs.values())
    build = partial(_build, {name: one.read for name, one in inputs.items()}, products, finish)
    while True:
        count = grouping.block_count(int(rows * weight))
        feeds = [feed for item in inputs.items() for feed in _feeds(engine, *item, count)]
        feeds += published.feeds_of(engine, runs, count)
        blocks = engine.shuffle(feeds, count, build, Block)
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

    def deal(tables: Iterator[pa.Table], tally: Tally) -> Iterator[tuple[int, Message]]:
        by_role = (
            pa.table({role: raw[column] for role, column in roles.items()}) for raw in tables
        )
        try:
            for number, records in grouping.deal((read(raw, tally) for raw in by_role), count):
                yield number, (name, records)
        except AdaptdivError as error:  # raising would make Spark try again, and log a trace
            yield 0, (name, error)
        yield 0, (name, tally)

    columns = list(dict.fromkeys(roles.values()))
    return [reading.feed(deal) for reading in table.scan.start(engine, columns)]


def _build(
    readers: Mapping[str, Reader],
    products: Products | None,
    finish: Callable[[Block], Block],
    messages: list[Message],
) -> Block:
    records, errors, showings = defaultdict(list), [], []
    tallies: dict[str, Tally] = {}
    for name, message in messages:
        if isinstance(message, Tally):
            tallies = add(tallies, {name: message})
        elif isinstance(message, AdaptdivError):
            errors.append(message)
        elif isinstance(message, published.Showings):
            showings.append(message)
        else:
            records[name].append(message)
    tables = {name: pa.concat_tables(own) for name, own in records.items()}
    ids, keys, found = grouping.group(tables)

    parts = dict.fromkeys(readers, grouping.empty_part(len(ids)))
    fields: dict[str, Any] = {"shown": published.joined(showings, keys) if showings else None}
    findings = {name: Tally() for name in tables}
    for name, tally in findings.items():
        part = _screened(found[name], ids, readers[name], tally)
        part = products.of_part(part) if products and name != "users" else part
        parts[name], unlearnt = _by_time(part, readers[name], tally)
        fields |= {"earlier": unlearnt} if name == "log" else {}
    present = {name: parts[name].rows.lengths > 0 for name in tables}
    for name, tally in findings.items():
        tally.users = _user_ids(ids, name, parts[name].rows, present)
    tallies = add(tallies, findings)
    fields |= {name: parts.pop(name) for name in _FIELDS if name in parts}
    return finish(Block.of(ids, keys, **fields, tables=parts, tallies=tallies, errors=errors))


def _screened(part: Part, ids: pa.StringArray, reader: Reader, tally: Tally) -> Part:
    """The part without masked scores, which show only once a user's rows are together."""
    rows = part.rows
    for own in (ids.filter(rows.lengths > 0), part.item_ids):
        tally.error = tally.error or rounded_id(own, reader.name)
    if isinstance(reader.table, CandidateTable) and len(rows.items):
        scores.doubt_direction(rows, reader.name, reader.key, reader.table, tally)
        masked = scores.masked(rows)
        tally.take_back("masked score", masked.sum())
        rows = rows.where(~masked)
    return replace(part, rows=rows)


def _by_time(part: Part, reader: Reader, tally: Tally) -> tuple[Part, Part | None]:
    """The rows to learn from, and those that only bar items. All get a time, if any have one."""
    rows, times = part.rows, part.rows.times
    if times is None or not isinstance(reader, LogReader):
        return part, None
    if (untimed := np.isnan(times)).any():
        rows = replace(rows, times=np.where(untimed, _stand_in_times(rows), times))
    aside = np.zeros(len(times), bool)
    for reason, marked in reader.unlearnt(times).items():
        tally.take_back(reason, marked.sum())
        aside |= marked
    unlearnt = Part(part.item_ids, rows.where(aside)) if aside.any() else None
    return Part(part.item_ids, rows.where(~aside)), unlearnt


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


def _user_ids(ids: pa.StringArray, name: str, rows: Rows, present: Mapping[str, Array]) -> UserIds:
    """Find the users of one input that may be misspelt. `present` marks each input's users.

    In the log, these are ids such as `12.0`, since another file of it may say `12`. In any other
    table they are those that the log lacks. A rule's table may also name any user who is served.
    """
    odd, placeholders = present[name].copy(), Counter[str]()
    if name == "log":
        odd &= np.asarray(pc.ends_with(ids, ".0"))
        found = np.flatnonzero(is_placeholder(ids) | np.asarray(pc.equal(ids, "0")))
        placeholders.update({ids[user].as_py(): int(rows.lengths[user]) for user in found})
    else:
        served = [other for other in present if other == "users" or other.endswith(CANDIDATES)]
        is_rule = name not in (*_FIELDS, *served)
        for other in present.keys() & {"log", "test", *served * is_rule} - {name}:
            odd &= ~present[other]
    sample = ids.take(np.flatnonzero(odd)[: UserIds.SAMPLE]).to_pylist()
    return UserIds(int(present[name].sum()), int(odd.sum()), sample, placeholders)


def _findings(block: Block, _: None) -> tuple[dict[str, Tally], list[AdaptdivError]]:
    return block.tallies, block.errors
