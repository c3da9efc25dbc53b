"""Cuts the log into a part to learn from and a part to test on, block by block.

No cut depends on the order of the rows, or on the blocks that they are in.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block, with_history
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import Inputs, read_inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Blocks, add
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import hash_ids, mix, uniform
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.tables import Interactions, Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.trending import FIRST_DATE
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.history import SECONDS_A_DAY, standing_rows
from adaptdiv_spark.users.profiles import Histogram
from adaptdiv_spark.users.rows import Rows

KEY = "split.test_path"

_HORIZON_DAYS = (1, 2, 4, 7, 14, 28, 56)
"""How long lists may be served. A longer horizon is taken only to test on enough users."""
_LONGEST_SHARE = 0.2
"""A horizon that comes from the log is at most this share of the log's length."""
_WANTED_USERS, _FEWEST_USERS = 500, 100
"""Users who return within the horizon. With under 100, a cut in time shows too little."""
_SECONDS_A_BIN = 3600


class Cut(NamedTuple):
    """Which rows are held out."""

    method: str
    share: float
    """Of each user's rows, for `user_time` and `random`."""
    seed: int
    log: Interactions
    only_positive_users: bool = False
    cold: bool = False
    """Whether users who have only held-out rows get a list."""
    keep_log: bool = False
    instant: float | None = None
    """For `time`: rows from here on are held out."""
    days: float | None = None
    """For `time`, where times are dates: the length of the held-out part."""
    until: float | None = None
    """Rows from this time on are in neither part."""


class Sizes(NamedTuple):
    training_rows: int
    held_rows: int
    tested_users: int
    """Those who get a list and have a relevant item."""


class TrainingPart(Dataset):
    """A dataset that has learnt nothing from its blocks' `test`: each user's relevant items."""

    def __init__(self, job: Job, inputs: Inputs, blocks: Blocks[Block], cut: Cut) -> None:
        """The blocks are cut already."""
        self.cut = cut
        with job.stage("split"):
            self.sizes: Sizes = blocks.only("split_rows", "test", "users").sum(_sizes, None)
        if not (self.sizes.training_rows and self.sizes.tested_users):
            raise InputError(
                f"Splitting {job.tables['interactions'].name} by {cut.method} leaves "
                f"{self.sizes.training_rows:,} rows to learn from, and {self.sizes.tested_users:,} "
                "users with a positive row to test on. Change split.method, or the size of its "
                "parts."
            )
        super().__init__(job, inputs, blocks)

    @classmethod
    def cut_from(cls, job: Job, inputs: Inputs, whole: Blocks[Block], cut: Cut) -> "TrainingPart":
        return cls(job, inputs, whole.derive(cut_block, cut, Block), cut)

    def for_validation(self, keep_log: bool) -> "TrainingPart":
        """This part, cut once more in the same way. It must have kept its log."""
        config, method = self.job.config, None if self.cut.method == "file" else self.cut.method
        keep_log |= config.candidates.needs_log
        cut = _cut(config, config.split.validation_share)._replace(keep_log=keep_log)
        days = None if _is_by_share(config) else self.cut.days
        with self.job.stage("split"):
            cut = _placed(self.blocks, config, cut, method, days)
        return self.cut_from(self.job, self.inputs, self.blocks, cut)

    def halves(self) -> list["TrainingPart"]:
        """This part twice, each with the test rows of a seeded half of the users."""
        halves = (self.blocks.derive(_half, (self.seed, first), Block) for first in (True, False))
        return [TrainingPart(self.job, self.inputs, half, self.cut) for half in halves]

    def record(self) -> dict[str, object]:
        cut = {"method": self.cut.method, "instant": self.cut.instant, "days": self.cut.days}
        return cut | self.sizes._asdict()


def read_split(job: Job, *, keep_log: bool, cold: bool = True) -> TrainingPart:
    """Read every table and hold out the test part. Item2Vec and validation need `keep_log`."""
    config, split, log = job.config, job.config.split, job.config.interactions
    has_file = bool(split.test_path) or KEY in job.given
    method = split.method or ("file" if has_file else None if log.time else "random")
    if has_file != (method == "file"):
        raise InputError('split.method = "file" and split.test_path go together. Set both or none.')
    if (method in ("time", "user_time") or split.test_days) and not log.time:
        raise InputError(
            f'split.method = "{split.method or "time"}" needs a time column. Set '
            'interactions.time, or split by "random".'
        )
    further: dict[str, tuple[str, Table]] = {}
    if has_file:
        further["test"] = (KEY, held_out_table(job))
    if config.evaluate.lists:
        further["lists"] = ("evaluate.lists", config.evaluate.lists)
    keep_log |= config.candidates.needs_log
    cut = _cut(config, split.test_share)._replace(
        only_positive_users=split.users == "positive", cold=cold, keep_log=keep_log
    )
    if method in (None, "time"):  # the cut depends on all blocks
        inputs = read_inputs(job, further=further, finish=lambda block: block)
        horizon = None if _is_by_share(config) else config.candidates.ranked.horizon_days
        with job.stage("split"):
            cut = _placed(inputs.blocks, config, cut, method, split.test_days or horizon)
        return TrainingPart.cut_from(job, inputs, inputs.blocks, cut)
    cut = cut._replace(method=method)
    inputs = read_inputs(job, further=further, finish=partial(cut_block, cut=cut))
    if has_file and "time" not in further["test"][1].named_columns():
        check_undated(job, inputs.blocks)
    return TrainingPart(job, inputs, inputs.blocks, cut)


def choose_cut(blocks: Blocks[Block], config: Config, days: float | None = None) -> Cut:
    """A cut inside the rows that are learnt from, as `[split]` says. Blocks need their `log`.

    A cut in time holds out one horizon: `days`, `split.test_days`, or one that suits the log.
    """
    split = config.split
    method = None if split.method == "file" else split.method
    cut = _cut(config, split.validation_share)
    return _placed(blocks, config, cut, method, days or split.test_days, by_horizon=True)


def _cut(config: Config, share: float) -> Cut:
    """A cut of each user's rows."""
    log = config.interactions
    return Cut("user_time" if log.time else "random", share, config.seed, log)


def _is_by_share(config: Config) -> bool:
    return bool({"test_share", "validation_share"} & config.split.model_fields_set)


def _placed(
    blocks: Blocks[Block],
    config: Config,
    cut: Cut,
    method: str | None,
    days: float | None,
    by_horizon: bool = False,
) -> Cut:
    """The cut by this method. Without one, it is in time if the log allows, and else by user."""
    if method not in (None, "time") or not config.interactions.time:
        return cut._replace(method=method or cut.method)
    logs = blocks.only("keys", "log", "test")
    start, end = _span(logs)
    is_dated, returning = end > FIRST_DATE, 0
    if days:
        return cut._replace(method="time", instant=end - days * SECONDS_A_DAY, days=days)
    if is_dated:
        days, returning = _horizon(logs, start, end)
    if not method and returning < _FEWEST_USERS:
        return cut
    if days and (by_horizon or not _is_by_share(config)):
        return cut._replace(method="time", instant=end - days * SECONDS_A_DAY, days=days)
    instant = _instant_by_share(logs, cut)
    days = (end - instant) / SECONDS_A_DAY if is_dated else None
    return cut._replace(method="time", instant=instant, days=days)


def _span(logs: Blocks[Block]) -> tuple[float, float]:
    """When the log starts and ends, to the hour. Stray times far from the rest do not count."""
    hours = logs.sum(lambda block, _: Histogram.of(_times(block.log) // _SECONDS_A_BIN), None)
    if not hours.total:
        return 0.0, 0.0
    rows = np.array([0.001, 0.01, 0.99, 0.999]) * hours.total
    first, early, late, last = hours.values[np.searchsorted(hours.counts.cumsum(), rows)]
    usual = hours.values[(hours.values >= 2 * first - early) & (hours.values <= 2 * last - late)]
    return float(usual[0] * _SECONDS_A_BIN), float((usual[-1] + 1) * _SECONDS_A_BIN)


def _horizon(logs: Blocks[Block], start: float, end: float) -> tuple[float, int]:
    """The fewest days at the log's end in which enough users return, and how many do."""
    horizons = np.minimum(_HORIZON_DAYS, _LONGEST_SHARE * (end - start) / SECONDS_A_DAY)
    returning = logs.sum(_returning_users, end - horizons * SECONDS_A_DAY)
    enough = np.argmax(returning >= min(_WANTED_USERS, returning.max()))
    return float(horizons[enough]), int(returning[enough])


def _returning_users(block: Block, instants: Array) -> Array:
    """For each instant, the users with a row before it and a positive row from it on."""
    rows, times = block.log.rows, _times(block.log)
    starts = rows.starts[:-1][rows.lengths > 0]
    first = np.minimum.reduceat(times, starts)
    last_liked = np.maximum.reduceat(np.where(rows.positive, times, -np.inf), starts)
    return np.array([np.sum((first < instant) & (last_liked >= instant)) for instant in instants])


def cut_block(block: Block, cut: Cut) -> Block:
    """The block with the `history` of its training rows, and its relevant items as `test`."""
    block = without_copies(block) if cut.method == "file" else block
    counted = _counted_users(block, cut)
    log = held = _of_users(block.log, counted)
    if cut.until is not None:
        log = Part(log.item_ids, log.rows.where(_times(log) < cut.until))
    if cut.method == "file":
        training, held = log, _of_users(block.test, counted)
    else:
        if cut.method == "time":
            kept = _times(log) < cut.instant
        else:
            timed = cut.method == "user_time"
            kept = first_of_each_user(block.keys, log, cut.share, cut.seed, timed)
        training, held = (Part(log.item_ids, log.rows.where(rows)) for rows in (kept, ~kept))

    listed = (training.rows.lengths > 0) | (cut.cold & (held.rows.lengths > 0))
    for part in filter(None, (*block.candidate_files, block.lists)):
        listed |= counted & (part.rows.lengths > 0)
    if block.users:
        listed &= block.users.rows.lengths > 0
    relevant = standing_rows(held.rows, cut.log)[0]
    relevant = relevant.where(relevant.positive)
    relevant = relevant.where(relevant.first_of_repeats())
    return replace(
        with_history(replace(block, log=training), cut.log, cut.keep_log),
        test=Part(held.item_ids, relevant),
        users=Part(pa.array([""]), Rows.of_padded(listed[:, None].astype(np.int32) - 1)),
        split_rows=(len(training.rows.items), len(held.rows.items)),
    )


def _half(block: Block, shared: tuple[int, bool]) -> Block:
    seed, first = shared
    return replace(
        block, test=_of_users(block.test, (uniform(block.keys, seed + 3) < 0.5) == first)
    )


def _sizes(block: Block, _: None) -> Sizes:
    assert block.users
    tested = np.count_nonzero(block.users.rows.lengths * block.test.rows.lengths)
    return Sizes(*block.split_rows, int(tested))


def _counted_users(block: Block, cut: Cut) -> Array:
    if not cut.only_positive_users:
        return np.ones(len(block.keys), bool)
    parts = [block.log.rows, block.test.rows]
    return np.any([rows.where(rows.positive).lengths for rows in parts], axis=0)


def _of_users(part: Part, users: Array) -> Part:
    return Part(part.item_ids, part.rows.where(np.repeat(users, part.rows.lengths)))


def _times(part: Part) -> Array:
    assert part.rows.times is not None
    return part.rows.times


def _instant_by_share(blocks: Blocks[Block], cut: Cut) -> float:
    """The time of the first held-out row, exactly: first its bin, then its place in that bin."""

    def times(block: Block, wanted: float | None) -> Histogram:
        found = _times(_of_users(block.log, _counted_users(block, cut)))
        bins = np.floor(found / _SECONDS_A_BIN)
        return Histogram.of(bins if wanted is None else found[bins == wanted])

    blocks = blocks.only("keys", "log", "test")
    coarse = blocks.sum(times, None)
    if not coarse.total:
        return 0.0
    row = min(int(kept_count(coarse.total, cut.share)), coarse.total - 1)
    place = np.searchsorted(coarse.counts.cumsum(), row, "right")
    fine, row = blocks.sum(times, coarse.values[place]), row - coarse.counts[:place].sum()
    return float(fine.values[np.searchsorted(fine.counts.cumsum(), row, "right")])


def kept_count(rows: Array | int, held_share: float) -> Array:
    """Rounded down. The margin keeps 1 - 0.9, which is below 0.1, from costing a row."""
    return np.floor(np.multiply(rows, 1 - held_share) + 1e-7).astype(np.int64)


def first_of_each_user(keys: Array, log: Part, held_share: float, seed: int, timed: bool) -> Array:
    """(rows,) bool: each user's first rows, by time if `timed`, and then by a seeded hash."""
    rows = log.rows
    items = mix(hash_ids(log.item_ids), seed)
    # Rows with equal hashes are alike in every field, so it does not matter which of them is kept.
    fields = rows.values.astype(np.float32).view(np.uint32).astype(np.uint64) * 2 + rows.positive
    if rows.times is not None:
        fields += rows.times.view(np.uint64) * np.uint64(0xD6E8FEB86659FD93)
    hashes = mix(np.repeat(keys, rows.lengths) ^ items[rows.items], fields)
    times = np.array(rows.times) if timed else np.zeros(len(hashes))
    kept, counts = np.zeros(len(hashes), bool), kept_count(rows.lengths, held_share)
    _mark_first(np.array(rows.starts), counts, times, hashes, np.arange(len(kept)), kept)
    return kept


@kernel
def _mark_first(
    starts: Array, counts: Array, times: Array, hashes: Array, order: Array, kept: Array
) -> None:
    """Hoare's selection on each user's stretch of `order`: a full sort costs several times more."""
    for user, count in enumerate(counts):
        low, high, cut = starts[user], starts[user + 1] - 1, starts[user] + count
        while low < cut <= high:
            pivot = (times[order[cut]], hashes[order[cut]])
            left, right = low, high
            while left <= right:
                while (times[order[left]], hashes[order[left]]) < pivot:
                    left += 1
                while pivot < (times[order[right]], hashes[order[right]]):
                    right -= 1
                if left <= right:
                    order[left], order[right] = order[right], order[left]
                    left, right = left + 1, right - 1
            low, high = (low, right) if cut <= right else (left, high)
        for row in order[starts[user] : cut]:
            kept[row] = True


def held_out_table(job: Job) -> Interactions:
    """Laid out as the log is. Its times are read if it has the log's time column."""
    log = job.config.interactions
    unset = dict.fromkeys(["catalog_table", "time", "as_of", "window_days"])
    table = log.model_copy(update={**unset, "path": job.config.split.test_path})
    opened = job.open(KEY, table, [log.time] if log.time else [])
    is_dated = bool(log.time) and folded(log.time or "") in map(folded, opened.scan.schema.names)
    if opened.files and not (is_dated and log.as_of):
        both = {file.path for file in opened.files}
        both &= {file.path for file in job.open("interactions", log).files}
        if both:
            raise InputError(
                f"{min(both)} is part of both interactions.path and {KEY}, so the test rows would "
                "be trained on. Keep the two apart."
            )
    return table.model_copy(update={"time": log.time}) if is_dated else table


def without_copies(block: Block) -> Block:
    """A test row with the user, item and time of a training row is that row. It is left out."""
    test = block.test
    if test.rows.times is None or not len(test.rows.items):
        return block
    copies = np.isin(_row_keys(block.keys, test), _row_keys(block.keys, block.log))
    tally = Tally(kept=-int(copies.sum()))
    tally.leave_out("also in the log", copies.sum())
    rest = Part(test.item_ids, test.rows.where(~copies))
    return replace(block, test=rest, tallies=add(block.tallies, {"test": tally}))


def check_undated(job: Job, blocks: Blocks[Block]) -> None:
    """Without times a copy looks like a repeat, but no users repeat most of their history."""
    repeated, liked = blocks.only("history", "test").sum(_repeats, None)
    test, log = job.tables[KEY].name, job.tables["interactions"].name
    if 2 * repeated > liked:
        raise InputError(
            f"{test} holds {repeated:,} of the {liked:,} positive pairs of user and item that its "
            f"users have in {log}, so training rows would count as test rows. Remove them from "
            f"{KEY}. If they are true repeats, give both tables a time column."
        )
    if repeated:
        job.notes.append(
            f"{repeated:,} positive pairs of user and item are in both {test} and {log}. They "
            "count as repeats. If they are copies of training rows, remove them, or give both "
            "tables a time column."
        )


def _row_keys(keys: Array, part: Part) -> Array:
    rows = part.rows
    assert rows.times is not None
    pairs = np.repeat(keys, rows.lengths) ^ mix(hash_ids(part.item_ids))[rows.items]
    return mix(pairs, rows.times.view(np.uint64))


def _repeats(block: Block, _: None) -> tuple[int, int]:
    history, test = block.history, block.test
    liked = history.rows.where(history.rows.positive & (test.rows.lengths > 0)[history.rows.owners])
    items = len(history.item_ids)
    both = liked.pattern(items).multiply(test.numbered_as(history.item_ids).pattern(items))
    return both.nnz, len(liked.items)
