"""Joins the log with the lists of an experiment's nights, to find what each user did.

The lists of all nights can be far larger than the log, so they are never held together. Blocks
hold a table of users and one of their rows. The lists pass through these a few nights at a time,
and leave only each user's first night and, for each row, the shelf that held its item.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array, places_of, starts_of
from adaptdiv_spark.dataset.block import Block, with_history
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.published import Dealt, as_text, read_lists
from adaptdiv_spark.engine.interface import Blocks, Feed
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.experiments.comparison import Activity
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.hashing import hash_ids, mix
from adaptdiv_spark.io import cells, expressions, times
from adaptdiv_spark.io.tables import Interactions
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.metrics.list_batch import variety_of
from adaptdiv_spark.publishing.runs import Run
from adaptdiv_spark.users.grouping import Part, block_count, block_numbers, numbers_of
from adaptdiv_spark.users.history import SECONDS_A_DAY, standing_rows
from adaptdiv_spark.users.profiles import entropies, profiles_of
from adaptdiv_spark.users.rows import Rows

_PLACES_A_CORE = 2_000_000
"""So many places of lists are joined at once, or one night's if those are more."""
_ITEMS_COMPARED = 20
"""The variety of a user's choices is that of their latest items, so that a bot costs no time."""
_LOOKS_BACK = np.array([1, 4, np.inf])
"""The earlier periods that predict an outcome, in multiples of the experiment's length."""
_NEVER = 2**30

_ROW = np.dtype(
    [("key", "u8"), ("night", "i4"), ("amounts", "f8", 2)]
    + [("pair", "u8"), ("shelf", "i1"), ("item", "i4"), ("time", "f8")]
)
"""`amounts` are (1, 0) for a positive row, which alone has the later fields, or (0, its value)."""
_PLACE = np.dtype([("key", "u8"), ("pair", "u8"), ("shelf", "i1")])


class ServedNights(NamedTuple):
    """The nights that users were served, from the experiment's first on."""

    starts: Array
    counted: Array
    """(nights,) bool: whether the night had the experiment, and its lists are kept."""
    end: float
    """Later rows are from the future, or after `as_of`."""
    zone: str

    def nights_of(self, instants: Array) -> tuple[Array, Array]:
        """Each row's counted night or -1, and whether it is from before the experiment.

        A date alone belongs to the last lists of that day.
        """
        nights = np.searchsorted(self.starts, times.last_instants(instants, self.zone), "right") - 1
        is_counted = (nights >= 0) & self.counted[nights] & (instants < self.end)
        return np.where(is_counted, nights, -1), nights < 0


def cut_at_start(block: Block, log: Interactions, timeline: ServedNights) -> Block:
    """`log` keeps the rows from before the experiment, and `history` those of them in the window.

    `test` gets the positive rows of the counted nights, with the night as their value.
    """
    ids, rows = block.log.item_ids, block.log.rows
    nights, is_earlier = timeline.nights_of(_times(rows))
    earlier, later = rows.where(is_earlier), standing_rows(rows.where(nights >= 0), log, None)[0]
    later = later.where(later.positive)
    window = timeline.starts[0] - (log.window_days or np.inf) * SECONDS_A_DAY
    block = replace(block, log=Part(ids, earlier.where(_times(earlier) >= window)))
    return replace(
        with_history(block, log, keep_log=False),
        log=Part(ids, earlier),
        test=Part(ids, later.with_values(timeline.nights_of(_times(later))[0])),
        split_rows=(len(block.log.rows.items), int(np.sum(nights >= 0))),
    )


@dataclass(frozen=True, slots=True)
class _Joined:
    users: Array
    """Each once, in order of key."""
    rows: Array
    errors: list[AdaptdivError]


def activity(
    dataset: Dataset,
    experiment: Experiment,
    timeline: ServedNights,
    runs: dict[int, Run],
    shelves: Sequence[str],
    value: str | None,
) -> Blocks[Activity]:
    """The dataset's blocks were cut by `cut_at_start`. `runs` are by the number of their night."""
    job, plan = dataset.job, make_plan(dataset, None)
    places = max(run.facts.recommendations for run in runs.values())
    count = block_count(max(job.tallies["interactions"].kept, places))
    length = (job.tallies["interactions"].latest or timeline.end) - timeline.starts[0]
    tables = _Tables(timeline, max(length, SECONDS_A_DAY), len(job.config.attribute_sources), count)

    held: Blocks[Any] = dataset.blocks.only("keys", "log", "history", "test")
    feeds = [held.feed(partial(tables.of_log, plan, dataset.item_ids, not value))]
    feeds += _value_feeds(job, value, tables) if value else []
    nights, at_once = list(runs), max(_PLACES_A_CORE * job.engine.cores // max(places, 1), 1)
    for first in range(0, len(nights), at_once):
        for night in nights[first : first + at_once]:
            deal = partial(tables.of_lists, night, [*shelves, ""])
            columns = ["item", "shelf"] if runs[night].shelves else ["item"]
            feeds += read_lists(job.engine, runs[night].lists, columns, deal)
        joined = job.engine.shuffle(feeds, count, tables.join, _Joined)
        if errors := joined.only("errors").sum(lambda block, _: block.errors, None):
            raise errors[0]
        held.release()
        held, feeds = joined, [joined.feed(tables.again)]
    return held.derive(_activity, (plan, experiment, len(shelves) + 1), Activity)


class _Tables(NamedTuple):
    """Makes the blocks' tables from each source, and deals their rows to blocks by user."""

    timeline: ServedNights
    length: float
    """Of the experiment, in seconds."""
    attributes: int
    blocks: int

    def of_log(
        self, plan: Any, item_ids: pa.StringArray, rows_are_value: bool, block: Block
    ) -> Iterator[Dealt]:
        history, amounts = block.history.numbered_as(item_ids), np.array([1, rows_are_value])
        profiles, users = profiles_of(history, plan.in_catalogue), self._users(block.keys)
        entropy = entropies(profiles, plan.attributes)
        users["quadrants"] = plan.population.quadrants(profiles.lengths, entropy)
        users["has_history"] = history.lengths > 0
        liked = block.log.rows.where(block.log.rows.positive)
        for period, is_in in enumerate(self._periods_of(_times(liked)).T):
            users["earlier"][:, period] = liked.where(is_in).lengths[:, None] * amounts
        later, ids = block.test.rows, block.test.item_ids
        rows = _rows(block.keys[later.owners], later.values, amounts)
        rows["pair"] = _pairs(rows["key"], hash_ids(ids)[later.items], rows["night"])
        rows["item"], rows["time"] = numbers_of(ids, item_ids)[later.items], _times(later)
        return self._dealt(users=users, rows=rows)

    def of_values(self, keys: Array, instants: Array, values: Array) -> Iterator[Dealt]:
        nights, is_earlier = self.timeline.nights_of(instants)
        users, later = self._users(keys[is_earlier]), nights >= 0
        periods = self._periods_of(instants[is_earlier])
        users["earlier"][:, :, 1] = periods * values[is_earlier, None]
        rows = _rows(keys[later], nights[later], values[later, None] * [0, 1])
        return self._dealt(users=_merged(users), rows=rows)

    def of_lists(
        self, night: int, shelves: Sequence[str], keys: Array, lengths: Array, lists: pa.RecordBatch
    ) -> Iterator[Dealt]:
        users, places = self._users(keys), np.zeros(len(lists), _PLACE)
        users["first_night"], places["key"] = night, np.repeat(keys, lengths)
        items = lists["item"].dictionary_encode()
        item_keys = hash_ids(as_text(items.dictionary))[items.indices]
        places["pair"] = _pairs(places["key"], item_keys, night)
        names = lists["shelf"] if "shelf" in lists.column_names else pa.array([""])
        places["shelf"] = numbers_of(names, pa.array(shelves))
        return self._dealt(users=users, places=places)

    def again(self, block: _Joined) -> Iterator[Dealt]:
        return self._dealt(users=block.users, rows=block.rows)

    def join(self, parts: list[tuple[str, Any]]) -> _Joined:
        """Each part has some rows of `users`, `rows` or `places`, or is one of the `errors`."""
        found: dict[str, list[Any]] = defaultdict(
            list, users=[self._users(np.empty(0))], rows=[np.empty(0, _ROW)]
        )
        for name, part in parts:
            found[name].append(part)
        rows = np.concatenate(found["rows"])
        order = np.argsort(rows["pair"])
        pairs = rows["pair"][order]
        # Equal rows are neighbours in that order. The first gets the shelf, and passes it on.
        shelves = np.full(len(rows) + 1, -1, np.int8)
        for places in found["places"] if len(rows) else []:
            firsts = np.searchsorted(pairs, places["pair"])
            was_taken = pairs.take(firsts, mode="clip") == places["pair"]
            shelves[firsts[was_taken]] = places["shelf"][was_taken]
        rows["shelf"] = np.maximum(rows["shelf"], shelves[np.searchsorted(pairs, rows["pair"])])
        return _Joined(_merged(np.concatenate(found["users"])), rows, found["errors"])

    def _users(self, keys: Array) -> Array:
        """Users of whom nothing is known yet."""
        known = [("key", "u8"), ("first_night", "i4"), ("has_history", "?")]
        shaped = [("quadrants", "i1", (self.attributes,)), ("earlier", "f8", (len(_LOOKS_BACK), 2))]
        users = np.zeros(len(keys), [*known, *shaped])
        users["key"], users["first_night"] = keys, _NEVER
        return users

    def _periods_of(self, instants: Array) -> Array:
        """(rows, earlier periods) bool."""
        return (self.timeline.starts[0] - instants)[:, None] <= self.length * _LOOKS_BACK

    def _dealt(self, **tables: Array) -> Iterator[Dealt]:
        for name, table in tables.items():
            numbers = block_numbers(table["key"], self.blocks)
            order, sizes = np.argsort(numbers, kind="stable"), np.bincount(numbers)
            for number, own in enumerate(np.split(order, np.cumsum(sizes)[:-1])):
                if len(own):
                    yield number, (name, table[own])


def _value_feeds(job: Job, expression: str, tables: _Tables) -> list[Feed]:
    """Reads the log again, for `readout.value`. Every row counts, so returns are taken off."""
    table, log = job.tables["interactions"], job.config.interactions
    user, time, name = table.roles()["user"], table.roles()["time"], table.name
    present = table.scan.schema.names
    evaluate = partial(
        expressions.evaluate,
        now=job.now,
        zone=log.time_zone,
        decimal=table.decimal,
        table=name,
        key="interactions",
    )

    def deal(batches: Iterator[pa.Table], _: Any) -> Iterator[Dealt]:
        try:
            for rows in batches:
                ids = cells.ids(rows[user], log.missing)
                at = times.seconds(rows[time], log.time_format, name, "interactions", log.time_zone)
                values = evaluate(expression, rows, "number").fill_null(0).to_numpy()
                if not np.isfinite(values).all():
                    raise InputError("it is infinite or NaN in some row. Make it a number or null.")
                used = np.asarray(ids.is_valid()) & np.isfinite(at) & (values != 0)
                yield from tables.of_values(hash_ids(ids.filter(used)), at[used], values[used])
        except InputError as error:
            where = f"readout.value, on {name} with the columns {', '.join(present[:30])}"
            yield 0, ("errors", InputError(f"{where}: {error}"))

    columns = dict.fromkeys([user, time, *expressions.columns_in(expression, present)])
    return [reading.feed(deal) for reading in table.scan.start(job.engine, list(columns))]


def _rows(keys: Array, nights: Array, amounts: Array) -> Array:
    rows = np.zeros(len(keys), _ROW)
    rows["key"], rows["night"], rows["amounts"] = keys, nights, amounts
    rows["shelf"] = rows["item"] = -1
    return rows


def _pairs(user_keys: Array, item_keys: Array, nights: Array | int) -> Array:
    """One hash for a user, an item and a night."""
    return mix(user_keys, mix(item_keys, nights))


def _merged(users: Array) -> Array:
    """One row for each user, with all that their rows say."""
    users = users[np.argsort(users["key"], kind="stable")]
    firsts = np.unique(users["key"], return_index=True)[1]
    merged = users[firsts]
    combine: dict[str, Callable[..., Array]] = {
        "first_night": np.minimum.reduceat,
        "has_history": np.maximum.reduceat,
        "quadrants": np.maximum.reduceat,
        "earlier": np.add.reduceat,
    }
    for name, reduce in combine.items():
        merged[name] = reduce(users[name], firsts)
    return merged


def _activity(block: _Joined, shared: tuple[Any, Experiment, int]) -> Activity:
    """Of the users who got a list, from their first list on."""
    plan, experiment, shelves = shared
    users = block.users[block.users["first_night"] < _NEVER]
    rows = block.rows[np.isin(block.rows["key"], users["key"])]
    rows = rows[rows["night"] >= users["first_night"][np.searchsorted(users["key"], rows["key"])]]
    rows = rows[np.lexsort((rows["amounts"][:, 1], rows["item"], rows["key"]))]
    owners = np.searchsorted(users["key"], rows["key"])
    totals, recommended = np.zeros((len(users), 1, 2)), np.zeros((len(users), shelves + 1))
    np.add.at(totals[:, 0], owners, rows["amounts"])
    np.add.at(recommended, (owners, rows["shelf"]), rows["amounts"][:, 0])

    starts = starts_of(np.bincount(owners, minlength=len(users)))
    chosen = Rows(starts, rows["item"].copy(), rows["time"], np.ones(len(rows), bool))
    chosen = chosen.where(np.append(plan.in_catalogue, False)[chosen.items]).highest_of_repeats()
    chosen = chosen.sorted_by(-chosen.values)
    chosen = chosen.where(places_of(chosen.starts) < _ITEMS_COMPARED)
    variety = variety_of(chosen, plan.attributes)
    return Activity(
        arms=experiment.arms_of(users["key"].copy()),
        cold=~users["has_history"],
        quadrants=users["quadrants"].astype(int),
        # Rounded, so that a purchase and its return come to exactly nothing.
        totals=np.concatenate([totals, users["earlier"]], axis=1).round(6),
        recommended=recommended[:, :-1],
        ild=variety.mean(axis=1) if variety.size else np.full(len(users), np.nan),
    )


def _times(rows: Rows) -> Array:
    return np.empty(0) if rows.times is None else rows.times
