"""Histories as the trainers read them: a user likes the items that weigh above 0.

Random draws follow the keys of users and items, and never their places. A row that is added to the
log then leaves every other draw as it was, and lists stay steady.
"""

from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.interface import ItemCounts, Kept, Trainer, TrainingData
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

MAX_WEIGHT = 1e12
_KEYS_AT_ONCE = 2**12
_RING_POINTS = 2**21
_POINTS_AN_ITEM = (4, 128)
"""With few, some items are drawn far more often than others, and accuracy falls."""
MAX_MODEL_BYTES = 500 * 10**6
"""Every Python worker holds a copy of the model."""


class Subset:
    """A `TrainingData` with other histories of the same items: some users', or earlier ones."""

    def __init__(self, data: TrainingData, histories: Kept[Users]) -> None:
        self._data = data
        self.sum, self.keep, self.release = histories.sum, histories.keep, histories.release
        self.users, counts = histories.sum(_counts_of, data.items)
        self.counts = ItemCounts(*counts)

    def __getattr__(self, name: str) -> Any:
        """All that concerns the items alone."""
        return getattr(self._data, name)


def _counts_of(users: Users, items: int) -> tuple[int, Array]:
    history = users.history
    kinds = (history.items, history.items[history.values > 0], history.items[history.positive])
    counts = np.array([np.bincount(rows, minlength=items) for rows in kinds], np.int32)
    return int(np.count_nonzero(history.lengths)), counts


def require_feedback(data: TrainingData, model: str) -> None:
    """Raise an `InputError` if nobody likes anything."""
    if not data.counts.weighted.any():
        raise InputError(
            f"No row of the log weighs above 0, so {model} has nothing to learn from. "
            "Check interactions.value and interactions.positive_from."
        )


def bounded(history: Rows) -> Rows:
    """With weights that no float32 sum of them overflows on."""
    return history.with_values(history.values.clip(-MAX_WEIGHT, MAX_WEIGHT))


def renumbering(marked: Array) -> Array:
    """The marked items numbered from 0, and -1 for the others."""
    return np.where(marked, np.cumsum(marked) - 1, -1)


def liked(history: Rows) -> Rows:
    """The rows that count as feedback for an item."""
    return history.where(history.values > 0)


def likes_matrix(history: Rows, items: int) -> sparse.csr_matrix:
    """(users, items) float32, 1 where the weight is above 0."""
    return liked(history).matrix(items).sign()


def seeded_keys(data: TrainingData, items: Array | slice = slice(None)) -> Array:
    """The keys of some items, mixed with the seed."""
    return hashing.mix(data.item_keys[items], data.seed)


def noise_of(keys: Array, width: int) -> Array:
    """(keys, width) float32, uniform with a mean of 0 and a variance of 1."""
    noise = np.empty((len(keys), width), np.float32)
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        some = slice(first, first + _KEYS_AT_ONCE)
        noise[some] = (hashing.uniform(keys[some, None], np.arange(width)) - 0.5) * np.sqrt(12)
    return noise


def starting_factors(keys: Array, counts: Array, factors: int) -> Array:
    """(items, factors) float32 that follow the keys, with a mean squared length of 1.

    An item's squared length goes by its count, so that a rare item does not stir the others.
    """
    lengths = np.sqrt(counts / (factors * counts.mean()))
    return noise_of(keys, factors) * lengths.astype(np.float32)[:, None]


def draw_pairs(users: Users, item_keys: Array, shown_share: float, epoch: int) -> Array:
    """(pairs, 3) int32, shuffled: each liked row's user, its item, and an item to rank below it.

    With probability `shown_share` that is one of the user's items that weigh 0 or less, if there
    are any. Otherwise it is any item, and the pair is dropped if the user likes that one too.
    """
    history, item_keys = users.history, hashing.mix(item_keys, epoch)
    likes, shown = liked(history), history.where(history.values <= 0)
    owners = likes.owners
    draws = hashing.mix(users.keys[owners] ^ item_keys[likes.items])

    # Items own points on a ring, and a draw takes the next point. A new item changes few draws.
    each = np.clip(_RING_POINTS // len(item_keys), *_POINTS_AN_ITEM)
    points = hashing.mix(item_keys[:, None], np.arange(each)).ravel()
    ring, order = np.argsort(points), np.argsort(draws)
    worse = np.empty(len(draws), np.int32)
    worse[order] = ring.take(np.searchsorted(points[ring], draws[order]), mode="wrap") // each

    choices = shown.lengths[owners]
    from_shown = np.flatnonzero((choices > 0) & (hashing.uniform(draws, 1) < shown_share))
    places = (hashing.uniform(draws[from_shown], 2) * choices[from_shown]).astype(np.intp)
    worse[from_shown] = shown.items[shown.starts[owners[from_shown]] + places]

    first_cells = owners.astype(np.int64) * len(item_keys)
    cells, drawn = first_cells + likes.items, first_cells + worse
    kept = np.flatnonzero(cells.take(np.searchsorted(cells, drawn), mode="clip") != drawn)
    shuffled = kept[np.argsort(hashing.mix(draws[kept], 3))]
    return np.stack([owners, likes.items, worse], axis=1).take(shuffled, axis=0)


class OneMachineTrainer(Trainer):
    """A model that learns from all histories at once, on the driver."""

    name: ClassVar[str]
    """The value of `candidates.model`, for messages."""
    max_rows: ClassVar[int] = 20_000_000

    def check_size(self, data: TrainingData) -> None:
        rows = int(data.counts.seen.sum())
        instead = 'Set candidates.model = "blend" or "als", which have no such limit'
        if rows > self.max_rows:
            raise InputError(
                f"{self.name} trains on one machine, with a limit of {self.max_rows:,} pairs of a "
                f"user and an item, and the log has {rows:,}. {instead}, or train on a sample."
            )
        if (model_bytes := self.model_bytes(data)) > MAX_MODEL_BYTES:
            raise InputError(
                f"{self.name} would take {model_bytes / 1e6:,.0f} MB for {data.users:,} users and "
                f"{data.items:,} items, past the limit of {MAX_MODEL_BYTES / 1e6:,.0f} MB. "
                f"{instead}, or train on fewer users or items."
            )

    def collect(self, data: TrainingData, items: Array) -> Users:
        """The users who weigh an item above 0, with the marked `items` numbered from 0."""
        require_feedback(data, self.name)
        users = data.collect()
        users = users.take(np.flatnonzero(liked(users.history).lengths))
        return Users(users.keys, users.history.renumbered(renumbering(items)))
