"""A history: one row for each item that a user met, with its summed weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from adaptdiv_spark.arrays import Array, places_of
from adaptdiv_spark.io.tables import Interactions
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.rows import Rows

SECONDS_A_DAY = 86_400
_LIKE, _NEITHER, _UNDO, _RETURN, _DISLIKE = range(5)
_ROUNDING = 2e-6
"""The relative error of a quantity that is found again from its float32 weight."""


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


def standing_rows(
    log: Rows, settings: Interactions, earlier: Rows | None = None
) -> tuple[Rows, Rows]:
    """The log after its dislikes, returns and undoings, and the items that end up disliked.

    A user's rows for an item are played in time order, with those against it last within an
    instant. `earlier` rows take part, and are not returned.
    """
    parts = [log, earlier] if earlier else [log]
    can_undo = bool(settings.event_weights) and any((one.values < 0).any() for one in parts)
    if log.disliked is None and not can_undo:
        return log, Rows.empty(log.users)
    rows = Rows.stack(parts)
    acts = np.where(rows.positive, _LIKE, _NEITHER).astype(np.int8)
    if can_undo:
        acts[rows.values < 0] = _UNDO
    if log.disliked is not None:
        against = np.concatenate([one.disliked for one in parts])
        acts[against] = _RETURN if settings.value_scale else _DISLIKE

    # Only the pairs of user and item that have a row against them need ordering.
    pairs = (rows.owners % log.users).astype(np.int64) << 32 | rows.items
    opposed = np.unique(pairs[acts > _NEITHER])
    places = np.searchsorted(opposed, pairs)
    played = np.flatnonzero(np.r_[opposed, -1][places] == pairs)
    times = np.zeros(len(played)) if rows.times is None else rows.times[played]
    played = played[np.lexsort((acts[played], times, places[played]))]
    acts, places, weights = acts[played], places[played], rows.values[played]

    amounts = weights.astype(float)
    if settings.value_scale:  # a like holds its weight, and a return its quantity
        scaled = amounts / settings.positive_weight
        quantities = np.expm1(scaled) if settings.value_scale == "log" else scaled
        amounts = np.where(acts == _LIKE, quantities, amounts)
    left, disliked = amounts.copy(), np.zeros(len(opposed), bool)
    # Among kinds of event, a mere view does not end a dislike.
    light = max((settings.event_weights or {"": 0}).values()) / 2
    _play(places, acts, left, disliked, light)

    stands = (acts == _LIKE) & (left > 0)
    liked = np.bincount(places[stands], minlength=len(opposed)) > 0
    if settings.value_scale:
        rest = np.log1p(left.clip(0)) if settings.value_scale == "log" else left
        weights = np.where(left < amounts, settings.positive_weight * rest, weights)
    weights[(acts == _RETURN) | (acts == _UNDO)] = min(settings.other_weight, 0)
    # A row against an item stays where no like does, so that the user has still met the item.
    stands |= (acts > _NEITHER) & ~liked[places]
    stands |= (acts == _NEITHER) & ~(disliked[places] & (weights > 0))
    kept, size = np.ones(len(pairs), bool), len(log.items)
    kept[played], rows.values[played] = stands, weights
    owners, items = np.divmod(opposed[disliked], 2**32)
    starts, marks = np.searchsorted(owners, np.arange(log.users + 1)), np.zeros(len(items), bool)
    return (
        replace(log, values=rows.values[:size], disliked=None).where(kept[:size]),
        Rows(starts, items.astype(np.int32), marks, marks),
    )


@kernel
def _play(pairs: Array, acts: Array, left: Array, disliked: Array, light: float) -> None:
    """`left` has each row's amount, of which the rows against an item take from earlier likes."""
    first, held = 0, 0
    for row in range(len(acts)):
        if pairs[row] != pairs[first]:
            first, held = row, 0
        if acts[row] == _LIKE:
            held += 1
            disliked[pairs[row]] &= left[row] <= light
        elif acts[row] != _NEITHER:
            owed = np.inf if acts[row] == _DISLIKE else -left[row]
            for like in range(row - 1, first - 1, -1):
                if not held or owed <= 0:
                    break
                # Each kind of event that can be undone has a weight of its own.
                if (
                    acts[like] == _LIKE
                    and left[like] > 0
                    and (acts[row] != _UNDO or left[like] == owed)
                ):
                    is_used_up = owed >= left[like] * (1 - _ROUNDING)
                    owed, left[like] = owed - left[like], 0 if is_used_up else left[like] - owed
                    held -= is_used_up
            if acts[row] != _UNDO and not held:
                disliked[pairs[row]] = True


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
