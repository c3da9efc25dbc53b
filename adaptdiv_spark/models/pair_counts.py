"""How often one item comes near another in a history, as a sum over blocks in bounded memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models import links
from adaptdiv_spark.models.feedback import liked
from adaptdiv_spark.models.links import Links, RowSum, add_link, close_row
from adaptdiv_spark.models.recency import Timeline
from adaptdiv_spark.users.history import Users

WINDOW = 12
"""A row is paired with this many rows before it, and as many after it."""
TIED_WINDOW = 32
"""The same among rows of one instant, which are taken in an order that hashes decide."""
LONGEST_FULL_HISTORY = 500
"""The pairs of a longer history count for so much less that together they weigh no more."""


class Pairing(NamedTuple):
    item_keys: Array
    """(items,) uint64, mixed with the seed."""
    target_scales: Array
    """(items,) float32: every count towards an item is multiplied by this."""
    caps: Array
    """(items,) int32: how many targets each item keeps, in each block and in each sum."""
    decay: float
    backward_weight: float


@dataclass(frozen=True)
class PairCounts:
    counts: Links
    caps: Array

    def __add__(self, other: "PairCounts") -> "PairCounts":
        return PairCounts(links.added(self.counts, other.counts, self.caps), self.caps)


class _Ordered(NamedTuple):
    """A block's rows, with each user's latest first."""

    starts: Array
    owners: Array
    items: Array
    half_ages: Array
    """Twice the age, which is whole."""
    tie_weights: Array
    user_weights: Array


def count_pairs(users: Users, pairing: Pairing) -> PairCounts:
    """A pair that is g places apart counts decay^(g - 1), and backwards `backward_weight` of that.

    A pair among n rows of one instant counts the mean of both directions, times √(2 / n).
    """
    likes, items = liked(users.history), len(pairing.caps)
    owners = likes.owners
    timeline = Timeline.of(likes, hashing.mix(users.keys[owners] ^ pairing.item_keys[likes.items]))
    order, either_way = timeline.order, (1 + pairing.backward_weight) / 2
    rows = _Ordered(
        np.array(likes.starts),
        owners,
        likes.items.view(np.uint32)[order],
        (2 * timeline.later + timeline.tied - 1)[order],
        (either_way * np.sqrt(2 / timeline.tied[order])).astype(np.float32),
        (LONGEST_FULL_HISTORY / np.maximum(likes.lengths, LONGEST_FULL_HISTORY)).astype(np.float32),
    )
    cells = (np.arange(len(order)), likes.items[order], likes.starts)
    by_item = sparse.csr_matrix(cells, (likes.users, items)).tocsc()
    firsts = by_item.indptr.astype(np.int64)
    forwards = pairing.decay ** np.maximum(np.arange(8 * WINDOW) / 2 - 1, 0)
    by_gap = np.stack([forwards, pairing.backward_weight * forwards]).astype(np.float32)
    counts = Links.room_for(np.minimum(2 * TIED_WINDOW * np.diff(firsts), pairing.caps))
    scales, caps = np.array(pairing.target_scales), np.array(pairing.caps)
    _count(rows, firsts, by_item.data, by_gap, scales, caps, RowSum.allocate(items), counts)
    return PairCounts(counts.trimmed(), caps)


@kernel
def _count(
    rows: _Ordered,
    firsts: Array,
    by_item: Array,
    by_gap: Array,
    scales: Array,
    caps: Array,
    sums: RowSum,
    counts: Links,
) -> None:
    for item, cap in enumerate(caps):
        count = np.uint64(0)
        for row in by_item[firsts[item] : firsts[item + 1]]:
            user, age = rows.owners[row], rows.half_ages[row]
            for backwards in range(2):
                room = rows.starts[user + 1] - 1 - row if backwards else row - rows.starts[user]
                for places in range(1, 1 + min(room, TIED_WINDOW)):
                    other = np.uint64(row + places if backwards else row - places)
                    gap = abs(rows.half_ages[other] - age)
                    if gap and (places > WINDOW or gap >= by_gap.shape[1]):
                        break
                    weight = by_gap[backwards, np.uint64(gap)] if gap else rows.tie_weights[row]
                    target = rows.items[other]
                    weight *= rows.user_weights[user] * scales[target]
                    count = add_link(sums, count, target, weight)
        close_row(sums, count, cap, counts, item)
