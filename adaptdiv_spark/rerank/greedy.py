"""The one greedy loop (algorithm 1 of Di Noia et al.), for every objective, rule and price."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, totals_by_item
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.rerank import objectives
from adaptdiv_spark.rerank.pools import Pool
from adaptdiv_spark.rerank.settings import XQUAD, SettingArrays
from adaptdiv_spark.rerank.workspace import (
    Workspace,
    add_to_holders,
    clear_shares,
    compare,
    enter,
    fill,
    leave,
    set_shares,
    values_of,
)

TIE = 1e-12
"""Gains this close are equal, so that rounding never overturns the candidates' order."""
_GUMBEL = -np.log(-np.log((np.arange(4096) + 0.5) / 4096))  # its quantiles, by 12 bits of a hash


class ItemSide(NamedTuple):
    """What the loop knows of items beyond their attributes."""

    importance: Array
    """(attributes,) with a mean of 1."""
    caps: Array
    """(attributes,) the most items of one value in a list, or 0 for no cap."""
    novelty: Array
    """(items,) 1 - popularity."""
    shares: Array
    """(values,) the shares of all users' profiles, which stand in for an empty one."""

    @classmethod
    def of(
        cls, attributes: Attributes, profiles: Array, importance: Array, caps: Sequence[int]
    ) -> "ItemSide":
        """`profiles` counts the profiles that hold each item."""
        occurrences = attributes.matrix().T @ profiles.astype(float)
        totals = np.repeat(attributes.sizes @ profiles, np.diff(attributes.first_values))
        return cls(
            importance=importance * len(importance) / (importance.sum() or 1),
            caps=np.array(caps, np.int64),
            novelty=1 - profiles / max(profiles.max(), 1),
            shares=occurrences / np.maximum(totals, 1),
        )


class UserSide(NamedTuple):
    """What the loop knows of a block's users."""

    noise_keys: Array
    shortness: Array
    """(users,) the median length over the profile's length."""
    profile_starts: Array
    profile_items: Array
    memberships: Array
    """(kinds, users, attributes, 4): hard, then fuzzy if a setting needs it."""


class Lists(NamedTuple):
    """One list for each user and setting. The first two axes are (users, settings)."""

    items: Array
    """(..., length) int32, padded with -1."""
    scores: Array
    """(..., length) each item's score in the pool that it came from."""
    sizes: Array
    from_model: Array
    """How many of the leading items are candidates. The rest are popular fill."""
    similarity: Array
    """Summed over the list's unordered pairs and over attributes."""
    trace: Array
    """(..., length, 2) each pick's relevance and variety. Empty unless asked."""

    @classmethod
    def empty(cls, users: int, settings: int, length: int, trace: bool = False) -> "Lists":
        return cls(
            items=np.full((users, settings, length), -1, np.int32),
            scores=np.zeros((users, settings, length)),
            sizes=np.zeros((users, settings), np.int32),
            from_model=np.zeros((users, settings), np.int32),
            similarity=np.zeros((users, settings)),
            trace=np.zeros((users * trace, settings, length, 2)),
        )

    def exposure(self, items: int) -> Array:
        """(settings, items): the number of lists that hold each item."""
        return totals_by_item(self.items, items)

    def ild(self, attributes: int) -> Array:
        """Equation 12 for each list: (users, settings). NaN for a list shorter than 2."""
        pairs = self.sizes * (self.sizes - 1) / 2 * attributes
        return 1 - self.similarity / np.where(pairs > 0, pairs, np.nan)


@kernel
def extend(
    lists: Lists,
    pool: Pool,
    settings: SettingArrays,
    first: int,
    last: int,
    attributes: Attributes,
    item_side: ItemSide,
    user_side: UserSide,
    space: Workspace,
) -> None:
    """Continue the pool's users' lists under the settings from `first` to before `last`.

    A user's lists must be the same so far under all these settings, and hold no item of the pool.
    """
    with_shares = with_interest = False
    for objective in settings.objective[first:last]:
        with_shares |= objectives.uses_shares(objective)
        with_interest |= objective == XQUAD

    for row, user in enumerate(pool.users):
        held = lists.sizes[user, first]
        size, entered = held + pool.sizes[row], 0
        _load(space, lists.items[user, first, :held], pool, row)
        starts = user_side.profile_starts
        profile = user_side.profile_items[starts[user] : starts[user + 1]]
        if with_shares:
            set_shares(space, attributes, size, profile, item_side.shares)

        for setting in range(first, last):
            _set_weights(space, settings, setting, item_side, user_side, user)
            picked = -1
            while picked < 0:
                window = min(size, held + int(space.windows[setting]) // 16 * 16)
                if window > entered:
                    entered = size if last - first > 2 else window
                    enter(space, attributes, entered)
                _set_base(space, size, settings, setting, item_side, user_side, user)
                bounds = (held, window, entered, size)
                picked = _pick_all(
                    space, attributes, settings, setting, item_side.caps, bounds, with_interest
                )
                # Widen fast, and narrow slowly enough that few lists have to be begun again.
                wider = min(2 * space.windows[setting], len(space.items) + 16)
                space.windows[setting] = (
                    wider if picked < 0 else max(16, 0.98 * space.windows[setting])
                )
            _record(lists, user, setting, space, pool, row, held, picked)

        if with_shares:
            clear_shares(space, attributes, size, profile)
        leave(space, entered)


@step
def _pick_all(
    space: Workspace,
    attributes: Attributes,
    settings: SettingArrays,
    setting: int,
    caps: Array,
    bounds: tuple[int, int, int, int],
    with_interest: bool,
) -> int:
    """Fill `space.picks` from the slots of the window, and return their number.

    Late candidates seldom have the relevance to win, so only a window of early ones is weighed.
    That is exact: if a slot beyond it could win, this returns -1 and the window is widened.
    """
    held, window, entered, size = bounds
    objective, trade = settings.objective[setting], 1 - settings.relevance_weight[setting]
    fill(space.redundancy, size, 0.0)
    beyond = -np.inf
    for picked in range(len(space.picks)):
        weighed = window if picked else size
        objectives.update_variety(objective, space, attributes, weighed, picked, trade)
        if picked == 0:
            beyond = _best(space, window, size, trade)[1]
        pick = picked
        if picked >= held:
            pick, gain = _best(space, 0, window, trade)
            if gain < beyond + trade * objectives.most_rise(objective, picked) - TIE:
                return -1
            if gain == -np.inf:
                return picked
        space.picks[picked], space.added[picked] = pick, space.variety[pick]
        space.base[pick] = -np.inf
        if picked + 1 < len(space.picks):
            compare(space, attributes, entered, pick, with_interest)
            if settings.capped[setting]:
                _apply_caps(space, attributes, window, picked + 1, caps)
    return len(space.picks)


@step
def _record(
    lists: Lists,
    user: int,
    setting: int,
    space: Workspace,
    pool: Pool,
    row: int,
    held: int,
    picked: int,
) -> None:
    for place in range(held, picked):
        pick = space.picks[place]
        lists.items[user, setting, place] = space.items[pick]
        lists.scores[user, setting, place] = pool.scores[row, pick - held]
        if len(lists.trace):
            lists.trace[user, setting, place, 0] = space.relevance[pick]
            lists.trace[user, setting, place, 1] = space.added[place]
    similarity = 0.0
    for place in range(picked - 1):
        summed = space.summed_similarity[space.row_of[space.picks[place]]]
        for later in space.picks[place + 1 : picked]:
            similarity += summed[later]
    lists.sizes[user, setting], lists.similarity[user, setting] = picked, similarity
    if not pool.popular:
        lists.from_model[user, setting] = picked


@step
def _load(space: Workspace, held: Array, pool: Pool, row: int) -> None:
    for slot, item in enumerate(held):
        space.items[slot], space.relevance[slot] = item, 0.0
    count = pool.sizes[row]
    items, relevance = space.items[len(held) :], space.relevance[len(held) :]
    low, scale, floor = 0.0, 1.0, 0.0
    if pool.scaled and count:
        low = pool.scores[row, count - 1]
        span = pool.scores[row, 0] - low
        scale, floor = (1 / span, 0.0) if span > 0 else (0.0, 1.0)
    for place in range(count):
        items[place] = pool.items[row, place]
        relevance[place] = floor + (pool.scores[row, place] - low) * scale


@step
def _set_weights(
    space: Workspace,
    settings: SettingArrays,
    setting: int,
    item_side: ItemSide,
    user_side: UserSide,
    user: int,
) -> None:
    """Equation 5, times each attribute's importance."""
    kind, quadrant_weights = settings.adaptation[setting], settings.quadrant_weights[setting]
    for attribute in range(len(space.weights)):
        weight = largest = 1.0
        if kind >= 0:
            weight = largest = 0.0
            for quadrant, membership in enumerate(user_side.memberships[kind, user, attribute]):
                weight += membership * quadrant_weights[quadrant]
                largest = max(largest, quadrant_weights[quadrant])
        if objectives.uses_similarity(settings.objective[setting]):
            weight /= largest * len(space.weights)
        space.weights[attribute] = weight * item_side.importance[attribute]


@step
def _set_base(
    space: Workspace,
    size: int,
    settings: SettingArrays,
    setting: int,
    item_side: ItemSide,
    user_side: UserSide,
    user: int,
) -> None:
    base, items = space.base, space.items
    relevance_weight, prices = settings.relevance_weight[setting], settings.prices[setting]
    if settings.length_discount[setting]:
        relevance_weight *= user_side.shortness[user] ** settings.length_discount[setting]
    for slot in range(size):
        base[slot] = relevance_weight * space.relevance[slot]
    novelty_weight = settings.novelty_weight[setting]
    if novelty_weight:
        for slot in range(size):
            base[slot] += novelty_weight * item_side.novelty[items[slot]]
    noise, key = settings.noise[setting], user_side.noise_keys[user]
    if noise:
        for slot in range(size):
            mixed = (key + np.uint64(items[slot])) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            base[slot] += noise * _GUMBEL[mixed >> np.uint64(52)] - prices[items[slot]]


@step
def _best(space: Workspace, first: int, last: int, trade: float) -> tuple[int, float]:
    """The first of these slots with the highest gain, and that gain: -inf if all are out."""
    base, variety, gains = space.base[first:last], space.variety[first:last], space.overlap
    best = -np.inf
    for place in range(len(base)):
        gains[place] = base[place] + trade * variety[place]
        best = best if best > gains[place] else gains[place]
    place = 0
    while place < len(base) and gains[place] < best - TIE:
        place += 1
    return first + place, best


@step
def _apply_caps(
    space: Workspace, attributes: Attributes, size: int, picked: int, caps: Array
) -> None:
    """Put out every slot that has a value of which the latest pick took the last place."""
    for attribute, cap in enumerate(caps):
        if 0 < cap <= picked:
            for value in values_of(attributes, attribute, space.items[space.picks[picked - 1]]):
                if objectives.picks_with(space, attributes, picked, attribute, value) == cap:
                    add_to_holders(space, attributes, size, attribute, value, -np.inf, space.base)
