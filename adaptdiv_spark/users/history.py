"""A history: one row for each item that a user met, with its summed weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from adaptdiv_spark.arrays import Array, places_of
from adaptdiv_spark.users.rows import Rows

SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class Users:
    """Users as a model sees them."""

    keys: Array
    """(users,) uint64 hashes of their ids."""
    history: Rows

    @classmethod
    def stack(cls, parts: Sequence["Users"]) -> "Users":
        keys = np.concatenate([part.keys for part in parts])
        return cls(keys, Rows.stack([part.history for part in parts]))

    def take(self, users: Array) -> "Users":
        return Users(self.keys[users], self.history.take(users))


def cancel_disliked(log: Rows, disliked: Array) -> Rows:
    """The log without the rows in favour of an item that a dislike of it follows.

    `disliked` is (rows,) bool. Where times do not tell the order, the dislike is the later.
    """
    opens = log.first_of_repeats()
    firsts, pairs = np.flatnonzero(opens), np.cumsum(opens) - 1
    times = np.zeros(len(pairs)) if log.times is None else log.times
    last_dislike = np.maximum.reduceat(np.where(disliked, times, -np.inf), firsts)[pairs]
    has_dislike = np.logical_or.reduceat(disliked, firsts)[pairs]
    liked_again = log.positive & (times > last_dislike)
    in_favour = log.positive | (log.values > 0)
    return log.where(~(has_dislike & in_favour & ~liked_again))


def merge_repeats(log: Rows, repeats: Literal["sum", "last"]) -> Rows:
    """Turn log rows into a history. An item's time is that of its latest row."""
    if not len(log.items):
        return replace(log, values=log.values.astype(np.float32))
    opens = log.first_of_repeats()
    firsts = np.flatnonzero(opens)
    starts = np.searchsorted(firsts, log.starts)
    if repeats == "last":
        assert log.times is not None
        # Rows of one instant are told apart by weight, never by their order in the input.
        order = np.lexsort((log.positive, log.values, log.times, np.cumsum(opens)))
        latest = log.gather(starts, order[np.r_[firsts[1:], len(order)] - 1])
        return replace(latest, values=latest.values.astype(np.float32))

    def total(values: Array) -> Array:
        return np.add.reduceat(values, firsts, dtype=np.float64)

    positive = np.logical_or.reduceat(log.positive, firsts)
    weights = total(log.values)
    if log.values.min() < 0:  # being shown an item again never cancels a positive row
        weights = np.where(positive, total(np.maximum(log.values, 0)), weights)
    times = None if log.times is None else np.maximum.reduceat(log.times, firsts)
    return Rows(starts, log.items[firsts], weights.astype(np.float32), positive, times)


def decay(history: Rows, half_life: float, unit: Literal["days", "items"]) -> Rows:
    """Halve each weight for every `half_life` by which its item precedes the user's latest.

    Items of one instant are equally old: as old as the number of items after them.
    """
    assert history.times is not None
    order = np.lexsort((-history.times, history.owners))
    times, places = history.times[order], places_of(history.starts)
    position = np.arange(len(order))
    age = np.empty(len(order))
    if unit == "days":
        age[order] = (times[position - places] - times) / SECONDS_A_DAY
    else:
        new_instant = (places == 0) | (times != np.roll(times, 1))
        age[order] = places[np.maximum.accumulate(np.where(new_instant, position, 0))]
    # The floor keeps a very old item in the history, where float32 would round it to nothing.
    factor = np.maximum(0.5 ** (age / half_life), 1e-20)
    return replace(history, values=(history.values * factor).astype(np.float32))
