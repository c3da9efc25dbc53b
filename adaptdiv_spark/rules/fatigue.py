"""Counts, for each user and item, the showings that drew no positive row."""

from dataclasses import replace

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.grouping import Part, empty_part
from adaptdiv_spark.users.rows import Rows

_YEAR_1973 = 1e8


def with_ignored(block: Block, config: Config) -> Block:
    """The block with `ignored` in place of `shown`. It must still have its log.

    A positive row answers every showing of its item up to its own time. Where the two have no
    times that can be compared, it answers them all.
    """
    if not block.shown:
        return replace(block, ignored=empty_part(len(block.keys)))
    shown, item_ids = block.shown.rows, block.shown.item_ids
    log = block.log.rows
    liked = Part(block.log.item_ids, log.where(log.positive)).numbered_as(item_ids)
    shown_at = np.zeros(len(shown.items)) if shown.times is None else shown.times
    liked_at = np.full(len(liked.items), np.inf)
    if liked.times is not None and shown.times is not None:
        dated = liked.times >= _YEAR_1973 if config.fatigue_runs else True
        liked_at = np.where(dated, liked.times, np.inf)
    counted = np.ones(len(shown.items), bool)
    if config.experiment and config.fatigue_runs:  # arms may look back over different runs
        runs = np.array([arm.fatigue.runs for arm in config.arms.values()], np.int16)
        counted = shown.values < np.repeat(
            runs[config.experiment.arms_of(block.keys)], shown.lengths
        )

    starts = np.zeros(len(block.keys) + 1, np.int64)
    items, counts = (np.empty(len(shown.items) + 1, np.int32) for _ in range(2))
    scratch = (np.full(len(item_ids), -np.inf), np.zeros(len(item_ids), np.int32))
    _count(
        (shown.starts, shown.items, shown_at, counted),
        (liked.starts, liked.items, liked_at),
        scratch,
        (starts, items, counts),
    )
    size = starts[-1]
    counts = counts[:size].astype(np.min_scalar_type(counts[:size].max(initial=0)))
    rows = Rows(starts, items[:size].copy(), counts, np.zeros(size, bool))
    return replace(block, shown=None, ignored=Part(item_ids, rows))


@kernel
def _count(
    shown: tuple[Array, Array, Array, Array],
    liked: tuple[Array, Array, Array],
    scratch: tuple[Array, Array],
    result: tuple[Array, Array, Array],
) -> None:
    shown_starts, shown_items, shown_at, counted = shown
    liked_starts, liked_items, liked_at = liked
    (last_liked, showings), (starts, items, counts) = scratch, result
    size = 0
    for user in range(len(starts) - 1):
        for row in range(liked_starts[user], liked_starts[user + 1]):
            last_liked[liked_items[row]] = max(last_liked[liked_items[row]], liked_at[row])
        for row in range(shown_starts[user], shown_starts[user + 1]):
            item = items[size] = shown_items[row]
            ignored = counted[row] & (shown_at[row] > last_liked[item])
            size += ignored & (showings[item] == 0)
            showings[item] += ignored
        for row in range(starts[user], size):
            counts[row], showings[items[row]] = showings[items[row]], 0
        for item in liked_items[liked_starts[user] : liked_starts[user + 1]]:
            last_liked[item] = -np.inf
        starts[user + 1] = size
