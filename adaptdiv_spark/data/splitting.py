"""Cuts the log into a part to learn from and a part to test on, block by block."""

from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.data import held_out
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.data.histories import with_history
from adaptdiv_spark.data.inputs import Inputs, read_inputs
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.users import splits
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.history import cancel_disliked
from adaptdiv_spark.users.profiles import Histogram
from adaptdiv_spark.users.rows import Rows

_SECONDS_A_BIN = 1024


class Cut(NamedTuple):
    method: str
    share: float
    seed: int
    repeats: Literal["sum", "last"]
    only_positive_users: bool
    cold: bool
    """Whether users who have only held-out rows get a list."""
    keep_log: bool
    instant: float | None = None
    """For `time`: rows from here on are held out."""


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
                "users with a positive row to test on. Change split.method or its shares."
            )
        super().__init__(job, inputs, blocks)

    @classmethod
    def cut_from(cls, job: Job, inputs: Inputs, whole: Blocks[Block], cut: Cut) -> "TrainingPart":
        if cut.method == "time":
            with job.stage("split"):
                cut = cut._replace(instant=_instant(whole, cut))
        return cls(job, inputs, whole.derive(_cut_block, cut, Block), cut)

    def for_validation(self, keep_log: bool) -> "TrainingPart":
        """This part, cut once more in the same way. It must have kept its log."""
        method = _by_user(self.job) if self.cut.method == "file" else self.cut.method
        share = self.job.config.split.validation_share
        cut = self.cut._replace(method=method, share=share, only_positive_users=False, cold=False)
        return self.cut_from(self.job, self.inputs, self.blocks, cut._replace(keep_log=keep_log))

    def record(self) -> dict[str, object]:
        return {"method": self.cut.method, "instant": self.cut.instant, **self.sizes._asdict()}


def read_split(job: Job, *, keep_log: bool, cold: bool = True) -> TrainingPart:
    """Read every table and hold out the test part. Item2Vec and validation need `keep_log`."""
    config, split, log = job.config, job.config.split, job.config.interactions
    has_file = bool(split.test_path) or "split.test_path" in job.given
    method = split.method or ("file" if has_file else _by_user(job))
    if has_file != (method == "file"):
        raise InputError('split.method = "file" and split.test_path go together. Set both or none.')
    if method in ("time", "user_time") and not log.time:
        raise InputError(
            f'split.method = "{method}" needs a time column. Set interactions.time, or split by '
            '"random".'
        )
    further: dict[str, tuple[str, Table]] = {}
    if has_file:
        further["test"] = (held_out.KEY, held_out.held_out_table(job))
    if config.evaluate.lists:
        further["lists"] = ("evaluate.lists", config.evaluate.lists)
    only_positive = split.users == "positive"
    cut = Cut(method, split.test_share, config.seed, log.repeats, only_positive, cold, keep_log)
    if method == "time":  # the instant depends on all blocks
        inputs = read_inputs(job, further=further, finish=lambda block: block)
        return TrainingPart.cut_from(job, inputs, inputs.blocks, cut)
    inputs = read_inputs(job, further=further, finish=partial(_cut_block, cut=cut))
    if has_file and "time" not in further["test"][1].named_columns():
        held_out.check_undated(job, inputs.blocks)
    return TrainingPart(job, inputs, inputs.blocks, cut)


def _by_user(job: Job) -> str:
    return "user_time" if job.config.interactions.time else "random"


def _cut_block(block: Block, cut: Cut) -> Block:
    block = held_out.without_copies(block) if cut.method == "file" else block
    counted = _counted_users(block, cut)
    log = held = _of_users(block.log, counted)
    if cut.method == "file":
        training, held = log, _of_users(block.test, counted)
    else:
        if cut.method == "time":
            kept = _times(log) < cut.instant
        else:
            timed = cut.method == "user_time"
            kept = splits.first_of_each_user(block.keys, log, cut.share, cut.seed, timed)
        training, held = (Part(log.item_ids, log.rows.where(rows)) for rows in (kept, ~kept))

    listed = (training.rows.lengths > 0) | (cut.cold & (held.rows.lengths > 0))
    for part in filter(None, (block.candidates, block.lists)):
        listed |= counted & (part.rows.lengths > 0)
    if block.users:
        listed &= block.users.rows.lengths > 0
    relevant = held.rows
    if relevant.disliked is not None:
        relevant = replace(cancel_disliked(relevant, relevant.disliked), disliked=None)
    relevant = relevant.where(relevant.positive)
    relevant = relevant.where(relevant.first_of_repeats())
    return replace(
        with_history(replace(block, log=training), cut.repeats, cut.keep_log),
        test=Part(held.item_ids, relevant),
        users=Part(pa.array([""]), Rows.of_padded(listed[:, None].astype(np.int32) - 1)),
        split_rows=(len(training.rows.items), len(held.rows.items)),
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


def _instant(blocks: Blocks[Block], cut: Cut) -> float:
    """The time of the first held-out row, exactly: first its bin, then its place in that bin."""

    def times(block: Block, wanted: float | None) -> Histogram:
        found = _times(_of_users(block.log, _counted_users(block, cut)))
        bins = np.floor(found / _SECONDS_A_BIN)
        return Histogram.of(bins if wanted is None else found[bins == wanted])

    blocks = blocks.only("keys", "log", "test")
    coarse = blocks.sum(times, None)
    if not coarse.total:
        return 0.0
    row = min(int(splits.kept_count(coarse.total, cut.share)), coarse.total - 1)
    place = np.searchsorted(coarse.counts.cumsum(), row, "right")
    fine, row = blocks.sum(times, coarse.values[place]), row - coarse.counts[:place].sum()
    return float(fine.values[np.searchsorted(fine.counts.cumsum(), row, "right")])
