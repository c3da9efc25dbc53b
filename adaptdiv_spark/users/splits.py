"""Which rows of a log are learnt from. No answer depends on the order or the blocks of the rows."""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.hashing import hash_ids, mix
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.grouping import Part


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
