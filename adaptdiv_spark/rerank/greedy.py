"""The one greedy loop (algorithm 1 of Di Noia et al.), for every objective, rule and price.

Few candidates have the gain to win a place, so the loop weighs only a *window* of the best. That is
exact: if one outside the window could have won, the list is begun again with a wider one.
"""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.rerank.gains import (
    ItemSide,
    UserSide,
    is_priced,
    keeps_order,
    set_base,
    set_weights,
)
from adaptdiv_spark.rerank.lists import RESERVED, Lists
from adaptdiv_spark.rerank.objectives import update_variety
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.rerank.workspace import (
    WEIGHT_CLASSES,
    Workspace,
    add_to_holders,
    clear_shares,
    compare,
    enter,
    fill,
    larger,
    set_shares,
    values_of,
)

__all__ = ["ItemSide", "Lists", "extend"]

TIE = 1e-12
"""Gains this close are equal, so that rounding never overturns the candidates' order."""


@kernel
def extend(
    lists: Lists,
    pool: Pool,
    scaling: Array,
    source: int,
    settings: SettingArrays,
    first: int,
    last: int,
    attributes: Attributes,
    item_side: ItemSide,
    user_side: UserSide,
    space: Workspace,
) -> None:
    """Fill empty places of the pool's users' lists, under the settings `first` to before `last`.

    A reserve's pool fills only the places that are marked for it. Several settings share their
    comparisons, so a user's lists must be the same so far under all of them.
    """
    together, with_shares = last - first > 1, False
    for setting in range(first, last):
        with_shares |= settings.reads_shares[setting]

    for row, user in enumerate(pool.users):
        starts = user_side.profile_starts
        profile = user_side.profile_items[starts[user] : starts[user + 1]]
        held, entered = _hold(space, lists.items[user, first]), 0
        size = held + pool.sizes[row]
        if together or with_shares:
            _load(space, held, size, pool, row)
        if with_shares:
            set_shares(space, attributes, size, profile, item_side.shares)

        for setting in range(first, last):
            set_weights(space, settings, setting, item_side, user_side, user)
            windows, kind = space.windows[setting], _weight_class(space.weights)
            wanted = int(windows[kind]) if source < RESERVED else size  # a reserve's pool is small
            picked, similarity = -1, 0.0
            descends = keeps_order(settings, setting, user_side)
            while picked < 0:
                window, loaded, beyond = min(size, (held + wanted + 7) // 8 * 8), size, -np.inf
                if descends and not with_shares:  # the best outside the window comes first there
                    loaded = min(size, window + held + 1)
                if not (together or with_shares):
                    _load(space, held, loaded, pool, row)
                    entered = 0
                base = space.base[held:loaded]
                set_base(space, base, pool, scaling, row, settings, setting, item_side, user_side)
                if window < size and not (together or with_shares or descends):
                    window, beyond = _shortlist(space, held, size, wanted + held + 1)
                    loaded = window
                _bar_repeats(space, held, loaded)
                if window > entered:
                    entered = size if together else window
                    enter(space, attributes, entered)
                picked, similarity = _pick_all(
                    space,
                    attributes,
                    settings,
                    setting,
                    item_side.caps,
                    (lists.items[user, setting], lists.sources[user, setting], source),
                    (held, window, entered, loaded),
                    beyond,
                    together,
                )
                wanted = 2 * wanted + 8 if picked < 0 else wanted
            if source < RESERVED:  # widen fast, and narrow so slowly that few lists begin again
                changed = windows[kind] * (1.3 if wanted > windows[kind] else 0.985)
                windows[kind] = min(max(changed, len(space.picks)), len(space.items))
            _record(lists, settings, setting, space, pool, scaling, row, source, held, picked)
            lists.sizes[user, setting], lists.similarity[user, setting] = picked, similarity

        if with_shares:
            clear_shares(space, attributes, size, profile)


@step
def _pick_all(
    space: Workspace,
    attributes: Attributes,
    settings: SettingArrays,
    setting: int,
    caps: Array,
    target: tuple[Array, Array, int],
    bounds: tuple[int, int, int, int],
    beyond: float,
    together: bool,
) -> tuple[int, float]:
    """Go down the list and fill `space.picks`. Returns their number and summed similarity.

    `beyond` is the best gain of the candidates that have no slot. The number is -1 if one of
    those, or a slot outside the window, could have won.
    """
    (items, sources, source), (held, window, entered, loaded) = target, bounds
    trade = 1 - settings.relevance_weight[setting]
    fill(space.redundancy, loaded, 0.0)
    fill(space.variety, loaded, 0.0)
    fill(space.summed_similarity, window, 0.0)
    for slot in range(held):
        _apply_caps(space, attributes, window, slot, caps)

    picked = passed = place = 0
    similarity, rise = 0.0, 0.0
    while place < len(items):
        if picked:
            compare(space, attributes, entered, window, space.picks[picked - 1], together)
            rise = trade * settings.most_rise[setting]
        if picked or settings.reads_shares[setting]:
            size = window if picked else loaded
            update_variety(settings.objective[setting], space, attributes, size, picked, trade)
        if not picked:
            beyond = max(beyond, _best_gain(space, window, loaded, trade))
        gain = _best_gain(space, 0, window, trade)
        while place < len(items) and items[place] < 0:
            if source < RESERVED or sources[place] == source:
                if gain < beyond + rise + (TIE if loaded == window else -TIE):
                    _clear_caps(space, attributes, held, picked, caps)
                    return -1, 0.0
                if gain > -np.inf:
                    break
            place += 1
        if place == len(items):
            break
        pick = passed if items[place] >= 0 else _first_with(space, window, gain)
        passed += items[place] >= 0
        space.picks[picked], space.places[picked] = pick, place
        space.added[picked], space.base[pick] = space.variety[pick], -np.inf
        similarity += space.summed_similarity[pick]
        if pick >= held:
            _apply_caps(space, attributes, window, pick, caps)
        picked, place = picked + 1, place + 1
    _clear_caps(space, attributes, held, picked, caps)
    return picked, similarity


@step
def _hold(space: Workspace, items: Array) -> int:
    """Give the first slots to the items that a list has already, and return their number."""
    held = 0
    for item in items:
        space.items[held] = item
        held += item >= 0
    return held


@step
def _load(space: Workspace, first: int, last: int, pool: Pool, row: int) -> None:
    """Give these slots to the row's first candidates."""
    slots, candidates, offered = space.items[first:last], space.candidates[first:], pool.items[row]
    for place in range(len(slots)):
        slots[place], candidates[place] = offered[place], place


@step
def _bar_repeats(space: Workspace, held: int, size: int) -> None:
    """Put out the slots of the list's own items, and the candidates that repeat one."""
    for item in space.items[:held]:
        for slot in range(size):
            space.base[slot] = -np.inf if space.items[slot] == item else space.base[slot]


@step
def _weight_class(weights: Array) -> int:
    """Users who weigh variety more need wider windows."""
    total = 0.0
    for weight in weights:
        total += weight
    return min(int(total * WEIGHT_CLASSES), WEIGHT_CLASSES - 1)


@step
def _shortlist(space: Workspace, held: int, size: int, wanted: int) -> tuple[int, float]:
    """Keep, in order, only the `wanted` or a few more candidates with the highest base gain.

    Returns the number of slots left, and a bound on the gain of those that were dropped.
    """
    base = space.base[held:size]
    minus_low = high = -np.inf
    for place in range(len(base)):
        minus_low, high = larger(minus_low, -base[place]), larger(high, base[place])
    low = -minus_low
    for _ in range(16 if low < high else 0):  # bisect for the lowest gain to keep
        middle, count = (low + high) / 2, 0
        for place in range(len(base)):
            count += base[place] >= middle
        low, high = (middle, high) if count >= wanted else (low, middle)
        if wanted <= count <= wanted + wanted // 4:
            break
    items, candidates, kept = space.items[held:], space.candidates[held:], np.uint64(0)
    for place in range(len(base)):
        candidates[kept] = place
        kept += np.uint64(base[place] >= low)
    for place in range(kept):
        base[place], items[place] = base[candidates[place]], items[candidates[place]]
    window = min(size, (held + int(kept) + 3) // 4 * 4)  # whole vectors are quicker
    fill(base[kept:], window - held - int(kept), -np.inf)
    return window, low if kept < len(base) else -np.inf


@step
def _best_gain(space: Workspace, first: int, last: int, trade: float) -> float:
    """Write these slots' gains to `space.gains`, and return the highest: -inf if all are out."""
    base, variety, gains = space.base[first:last], space.variety[first:last], space.gains
    best = -np.inf
    for place in range(len(base)):
        gain = gains[place] = base[place] + trade * variety[place]
        best = larger(best, gain)
    return best


@step
def _first_with(space: Workspace, size: int, gain: float) -> int:
    first = size
    for slot in range(size):
        first = min(first, slot if space.gains[slot] >= gain - TIE else size)
    return first


@step
def _apply_caps(
    space: Workspace, attributes: Attributes, size: int, slot: int, caps: Array
) -> None:
    """Count the slot's values, and put out every slot with a value that reaches its cap."""
    for attribute, cap in enumerate(caps):
        if cap:
            for value in values_of(attributes, attribute, space.items[slot]):
                space.counts[value] += 1
                if space.counts[value] == cap:
                    add_to_holders(space, attributes, size, attribute, value, -np.inf, space.base)


@step
def _clear_caps(
    space: Workspace, attributes: Attributes, held: int, picked: int, caps: Array
) -> None:
    for attribute, cap in enumerate(caps):
        for number in range(held + picked if cap else 0):
            slot = number if number < held else space.picks[number - held]
            for value in values_of(attributes, attribute, space.items[slot]):
                space.counts[value] = 0


@step
def _record(
    lists: Lists,
    settings: SettingArrays,
    setting: int,
    space: Workspace,
    pool: Pool,
    scaling: Array,
    row: int,
    source: int,
    held: int,
    picked: int,
) -> None:
    user, priced = pool.users[row], is_priced(settings, setting, pool)
    for number in range(picked):
        pick, place = space.picks[number], space.places[number]
        if pick >= held:
            score = pool.scores[row, space.candidates[pick]]
            lists.items[user, setting, place] = space.items[pick]
            lists.scores[user, setting, place] = 0.0 if pool.scaled else score
            lists.sources[user, setting, place] = source
            if len(lists.trace):
                low, scale, floor = scaling[row, 0], scaling[row, 1], scaling[row, 2]
                lists.trace[user, setting, place, 0] = floor + (score - low) * scale
                lists.trace[user, setting, place, 1] = space.added[number]
                price = settings.penalties[setting, space.items[pick]] if priced else 0.0
                lists.trace[user, setting, place, 2] = price
