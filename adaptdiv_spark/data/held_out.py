"""The table at `split.test_path`, and the guards that keep training rows out of it."""

from dataclasses import replace

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tables import Interactions
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.engine.summing import add
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import hash_ids, mix
from adaptdiv_spark.reading.columns import folded
from adaptdiv_spark.reading.tally import Tally
from adaptdiv_spark.users.grouping import Part

KEY = "split.test_path"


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
