"""The one greedy loop (algorithm 1 of Di Noia et al.), for every objective, rule and penalty.

`_pick_all` is the algorithm. `extend` runs it under one setting, and `extend_many` under tuning's
many. Few candidates have the gain to win a place, so both give it only a *window* of the best. That
is exact: if one outside the window could have won, the list is begun again with a wider one.

The first slots hold the items that the list has already, and the window follows. Arguments that may
be None leave their code out of the compiled kernel, so a default run compiles only what it uses.
"""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, aligned_zeros
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.rerank.gains import Gains, is_penalised, scaling_of, set_base
from adaptdiv_spark.rerank.lists import RESERVED, Lists
from adaptdiv_spark.rerank.objectives import (
    Similarities,
    Tastes,
    update_by_similarities,
    update_by_tastes,
)
from adaptdiv_spark.rerank.slots import Slots, add_to_holders, compare, load, values_of
from adaptdiv_spark.users.rows import Rows

TIE = 1e-12
"""Gains this close are equal, so that rounding never overturns the candidates' order."""
CACHED_SIMILARITIES = 2**22
"""The most that `Cache.rows` may hold, which is 32 MB."""
_WEIGHT_CLASSES = 8
_BASE, _FIRST, _BOUND = range(3)
_VARIETY, _GAIN, _SUMMED, _FOUND = range(4)


class Workspace(NamedTuple):
    """The loop's memory, reused from user to user."""

    by_candidate: Array
    """(3, candidates) the gain without variety, the variety as a first pick, and the two joined."""
    candidates: Array
    """(slots,) each slot's place in the pool."""
    by_slot: Array
    """(4, slots) the variety and the gain as the next pick, the unweighted similarity to the picks
    so far, and that to the latest pick on one attribute."""
    picks: Array
    """(length,) slots, in the order of the list."""
    places: Array
    """(length,) each pick's place in the list."""
    added: Array
    """(length, 2) each pick's variety, and its unweighted similarity to those before it."""
    caps: Array
    """As in `ItemSide`, or (0,) if there is none."""
    counts: Array
    """(values,) how many of the list's items have each capped value."""
    windows: Array
    """(settings, classes) how many candidates to weigh, by the sum of the user's weights."""
    by_item: Array
    slots: Slots
    similarities: Similarities
    """Its `base` is -inf once a slot is out."""

    @classmethod
    def allocate(
        cls, attributes: Attributes, caps: Array, depth: int, length: int, settings: int
    ) -> "Workspace":
        width = (depth + length) // 8 * 8 + 8
        return cls(
            by_candidate=aligned_zeros((3, width)),
            candidates=aligned_zeros(width, np.uint32),
            by_slot=aligned_zeros((4, width)),
            picks=np.zeros(length, np.uint32),
            places=np.zeros(length, np.uint32),
            added=np.zeros((length, 2)),
            caps=caps if caps.any() else caps[:0],
            counts=np.zeros(attributes.first_values[-1], np.int32),
            windows=np.full((settings, _WEIGHT_CLASSES), float(length)),
            by_item=np.zeros(attributes.bits.shape[1]),
            slots=Slots.allocate(attributes, width),
            similarities=Similarities(
                aligned_zeros(width), aligned_zeros((length + 1, width)), aligned_zeros(width)
            ),
        )


class Profiles(NamedTuple):
    """For the objectives that see `Tastes`."""

    starts: Array
    items: Array
    everybody: Array
    """(values,) the shares that stand in for an empty profile's."""
    tastes: Tastes

    @classmethod
    def of(
        cls, profiles: Rows, attributes: Attributes, everybody: Array, space: Workspace
    ) -> "Profiles":
        (count, width), values = space.slots.bits.shape, len(everybody)
        shapes = (count, values, (count, width), (2, width), (3, values))
        tastes = Tastes(attributes, space.slots, *map(aligned_zeros, shapes))
        return cls(np.array(profiles.starts), profiles.items.astype(np.uint32), everybody, tastes)


class Cache(NamedTuple):
    """One user's similarities from each pick to every slot, for that user's other settings."""

    row_of: Array
    """(slots + 1,) each slot's row, or 0 if it has none. The last is the number of rows in use."""
    rows: Array
    """(rows, attributes, slots). Row 0 takes what there is no room to keep."""

    @classmethod
    def allocate(cls, space: Workspace) -> "Cache":
        count, width = space.slots.bits.shape
        rows = min(width, CACHED_SIMILARITIES // max(count * width, 1))
        return cls(np.zeros(width + 1, np.int64), aligned_zeros((rows + 1, count, width)))


@kernel
def extend(
    lists: Lists,
    pool: Pool,
    source: int,
    setting: int,
    gains: Gains,
    attributes: Attributes,
    space: Workspace,
    profiles: Profiles | None,
) -> None:
    """Fill empty places of the pool's users' lists. A reserve fills only those marked for it."""
    for row in range(len(pool.users)):
        user, count = pool.users[row], pool.sizes[row]
        items, sources = lists.items[user, setting], lists.sources[user, setting]
        held = _hold(space.slots.items, items)
        if profiles is not None:
            _set_tastes(profiles, user, pool.items[row, :count])
        _weigh(space, gains, setting, pool, row, held, profiles)
        bounds = space.by_candidate[_BASE if profiles is None else _BOUND, :count]
        windows, kind = space.windows[setting], _weight_class(gains, setting, user)
        wanted, picked = int(windows[kind]) if source < RESERVED else count, -1
        while picked < 0:
            size, beyond = _shortlist(space, bounds, pool.items[row], held, wanted)
            load(space.slots, attributes, _padded(size))
            target = (items, sources, source, user, setting)
            picked = _pick_all(space, attributes, gains, target, held, size, beyond, profiles, None)
            wanted = 2 * wanted + 8 if picked < 0 else wanted
        if source < RESERVED:
            windows[kind] = _next_window(windows[kind], wanted, len(items))
        _record(lists, space, gains, setting, pool, row, source, held, picked)


@kernel
def extend_many(
    lists: Lists,
    pool: Pool,
    source: int,
    settings: Array,
    gains: Gains,
    attributes: Attributes,
    space: Workspace,
    profiles: Profiles | None,
    cache: Cache,
) -> None:
    """Begin each user's lists under several settings, which share the comparisons of candidates.

    So each candidate keeps one slot, and a window is the first so many.
    """
    for row in range(len(pool.users)):
        user, count = pool.users[row], pool.sizes[row]
        for slot in range(count):
            space.slots.items[slot], space.candidates[slot] = pool.items[row, slot], slot
        for slot in range(len(cache.row_of)):
            cache.row_of[slot] = 0
        load(space.slots, attributes, _padded(count))
        if profiles is not None:
            _set_tastes(profiles, user, pool.items[row, :count])
        bounds = space.by_candidate[_BASE if profiles is None else _BOUND, :count]
        for setting in settings:
            _weigh(space, gains, setting, pool, row, 0, profiles)
            target = (
                lists.items[user, setting],
                lists.sources[user, setting],
                source,
                user,
                setting,
            )
            windows, kind = space.windows[setting], _weight_class(gains, setting, user)
            wanted, picked = int(windows[kind]), -1
            while picked < 0:
                size = min(_padded(wanted), count)
                beyond = _highest(bounds[size:])
                picked = _pick_all(
                    space, attributes, gains, target, 0, size, beyond, profiles, cache
                )
                wanted = 2 * wanted + 8 if picked < 0 else wanted
            windows[kind] = _next_window(windows[kind], wanted, len(space.picks))
            _record(lists, space, gains, setting, pool, row, source, 0, picked)


@step
def _pick_all(
    space: Workspace,
    attributes: Attributes,
    gains: Gains,
    target: tuple[Array, Array, int, int, int],
    held: int,
    size: int,
    beyond: float,
    profiles: Profiles | None,
    cache: Cache | None,
) -> int:
    """Go down the list, and give each open place to the slot with the highest gain.

    Returns the number of `space.picks`, or -1 if a candidate without a slot could have won. As a
    first pick, none of those has a gain above `beyond`.
    """
    items, sources, source, user, setting = target
    width, variety_weight = _padded(size), gains.variety_weights[setting]
    base, variety = space.similarities.base[:width], space.by_slot[_VARIETY, :width]
    gain, objective = space.by_slot[_GAIN, :width], gains.objectives[setting]
    summed, weights = space.by_slot[_SUMMED], gains.attribute_weights[setting, user]
    for slot in range(width):
        candidate, is_open = space.candidates[slot], held <= slot < size
        base[slot] = space.by_candidate[_BASE, candidate] if is_open else -np.inf
        variety[slot] = summed[slot] = 0.0
        if profiles is not None:
            variety[slot] = space.by_candidate[_FIRST, candidate]

    for slot in range(held):
        _count_in_caps(space, attributes, slot, 1, base)

    picked = weighed = passed = 0
    is_exact = True
    for place in range(len(items)):
        if items[place] < 0 and source >= RESERVED and sources[place] != source:
            continue
        if weighed < picked:
            picks, weighed = space.picks[:picked], picked
            _set_similarity(space, attributes, weights, picks[picked - 1], width, cache)
            if profiles is None:
                update_by_similarities(
                    objective, space.similarities, picks, variety, variety_weight
                )
            if profiles is not None:
                update_by_tastes(objective, profiles.tastes, picks, variety, space.slots.items)
        if items[place] >= 0:
            pick, passed = passed, passed + 1
        else:
            for slot in range(width):
                gain[slot] = base[slot] + variety_weight * variety[slot]
            best, rise = _highest(gain), variety_weight * gains.most_rises[setting] if picked else 0
            if best < beyond + rise + TIE:
                is_exact = False
                break
            if best == -np.inf:
                continue
            pick = _first_reaching(gain, best - TIE)
            _count_in_caps(space, attributes, pick, 1, base)
        space.picks[picked], space.places[picked] = pick, place
        space.added[picked, 0], space.added[picked, 1] = variety[pick], summed[pick]
        base[pick], picked = -np.inf, picked + 1
    for number in range(held + picked if len(space.caps) else 0):
        slot = number if number < held else space.picks[number - held]
        _count_in_caps(space, attributes, slot, 0, base)
    return picked if is_exact else -1


@step
def _set_similarity(
    space: Workspace,
    attributes: Attributes,
    weights: Array,
    pick: int,
    width: int,
    cache: Cache | None,
) -> None:
    """Equation 6: the weighted sum over attributes of each slot's similarity to the pick."""
    latest, row, is_new = space.similarities.latest, 0, True
    summed = space.by_slot[_SUMMED]
    if cache is not None:
        row, used = cache.row_of[pick], len(cache.row_of) - 1
        is_new = row == 0
        if is_new and cache.row_of[used] + 1 < len(cache.rows):
            row = cache.row_of[pick] = cache.row_of[used] = cache.row_of[used] + 1
    for attribute in range(len(weights)):
        found = space.by_slot[_FOUND, :width]
        if cache is not None:
            found = cache.rows[row, attribute]
        if is_new:
            compare(space.slots, attributes, attribute, pick, found)
        kept, weight = (1.0 if attribute else 0.0), weights[attribute]
        for slot in range(width):
            latest[slot] = kept * latest[slot] + weight * found[slot]
            summed[slot] += found[slot]


@step
def _count_in_caps(
    space: Workspace, attributes: Attributes, slot: int, times: int, base: Array
) -> None:
    """Count the slot's values, and put out all slots with one at its cap. 0 times clears them."""
    for attribute in range(len(space.caps)):
        if space.caps[attribute]:
            for value in values_of(attributes, attribute, space.slots.items[slot]):
                space.counts[value] = (space.counts[value] + 1) * times
                if space.counts[value] == space.caps[attribute]:
                    first = attributes.first_values[attribute]
                    add_to_holders(space.slots, first, attribute, value, -np.inf, base)


@step
def _hold(slot_items: Array, items: Array) -> int:
    """Give the first slots to the items that a list has already, and return their number."""
    held = 0
    for place in range(len(items)):
        if items[place] >= 0:
            slot_items[held], held = items[place], held + 1
    return held


@step
def _set_tastes(profiles: Profiles, user: int, candidates: Array) -> None:
    """Set the shares from the user's profile, and each candidate's interest."""
    tastes, attributes = profiles.tastes, profiles.tastes.attributes
    profile = profiles.items[profiles.starts[user] : profiles.starts[user + 1]]
    for attribute in range(len(tastes.weights)):
        for place in range(len(candidates)):
            for value in values_of(attributes, attribute, candidates[place]):
                tastes.shares[value] = 0.0 if len(profile) else profiles.everybody[value]
        occurrences = 0.0
        for item in profile:
            occurrences += attributes.sizes[attribute, item]
        for item in profile:
            for value in values_of(attributes, attribute, item):
                tastes.shares[value] += 1 / occurrences
        for place in range(len(candidates)):
            interest = 0.0
            for value in values_of(attributes, attribute, candidates[place]):
                interest += tastes.shares[value]
            tastes.interest[attribute, place] = interest


@step
def _weigh(
    space: Workspace,
    gains: Gains,
    setting: int,
    pool: Pool,
    row: int,
    held: int,
    profiles: Profiles | None,
) -> None:
    """Fill `space.by_candidate`. A candidate that the list has already is out."""
    items, count = pool.items[row], pool.sizes[row]
    base, first = space.by_candidate[_BASE, :count], space.by_candidate[_FIRST, :count]
    set_base(base, gains, setting, pool, row, space.by_item)
    for slot in range(held):
        item = space.slots.items[slot]
        for place in range(count):
            base[place] = -np.inf if items[place] == item else base[place]
    if profiles is not None:
        tastes, bounds, no_picks = profiles.tastes, space.by_candidate[_BOUND], space.picks[:0]
        for attribute in range(len(tastes.weights)):
            tastes.weights[attribute] = gains.attribute_weights[setting, pool.users[row], attribute]
        update_by_tastes(gains.objectives[setting], tastes, no_picks, first, items.view(np.uint32))
        for place in range(count):
            bounds[place] = base[place] + gains.variety_weights[setting] * first[place]


@step
def _shortlist(
    space: Workspace, bounds: Array, items: Array, held: int, wanted: int
) -> tuple[int, float]:
    """Give slots, in order, to the `wanted` or a few more candidates with the highest `bounds`.

    Returns the number of slots in use, and a gain that no other candidate passes as a first pick.
    """
    size, candidates = min(_padded(held + wanted + 1) - held, len(bounds)), space.candidates[held:]
    beyond, low = _highest(bounds[size:]), np.inf
    for place in range(size):
        candidates[place], low = place, min(low, bounds[place])
    if low < beyond:  # the first candidates are not the best: bisect for the lowest gain to keep
        high = beyond
        for _ in range(16):
            level, count = (low + high) / 2, 0
            for place in range(len(bounds)):
                count += bounds[place] >= level
            low, high = (level, high) if count >= size else (low, level)
            if size <= count <= size + size // 4:
                break
        kept = np.uint64(0)
        for place in range(len(bounds)):  # writes always, since a branch would be a coin toss
            candidates[kept] = place
            kept += np.uint64(bounds[place] >= low)
        size = np.int64(kept)  # type: ignore[assignment]
        beyond = low if size < len(bounds) else -np.inf
    slot_items = space.slots.items[held:]
    for place in range(size):
        slot_items[place] = items[candidates[place]]
    return held + size, beyond


@step
def _weight_class(gains: Gains, setting: int, user: int) -> int:
    """Users who weigh variety more need wider windows."""
    total = 0.0
    for attribute in range(gains.attribute_weights.shape[2]):
        total += gains.attribute_weights[setting, user, attribute]
    return min(int(total * _WEIGHT_CLASSES), _WEIGHT_CLASSES - 1)


@step
def _next_window(window: float, needed: int, length: int) -> float:
    """Widens fast, and narrows so slowly that few lists begin again."""
    return max(window * (1.3 if needed > window else 0.985), 1.0 * length)


@step
def _padded(size: int) -> int:
    """Loops over whole vectors are quicker. The slots that this adds are out."""
    return (size + 3) // 4 * 4


@step
def _highest(values: Array) -> float:
    """The compiler vectorises a maximum of integers, and not one of floats."""
    best = _ordered(np.float64(-np.inf).view(np.int64))
    for place in range(len(values)):
        best = max(best, _ordered(np.float64(values[place]).view(np.int64)))
    return np.int64(_ordered(best)).view(np.float64)


@step
def _ordered(bits: np.int64) -> np.int64:
    """Turns a float's bits into an integer of the same order, and back again."""
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@step
def _first_reaching(values: Array, level: float) -> int:
    first = size = len(values)
    for place in range(size):
        first = min(first, place if values[place] >= level else size)
    return first


@step
def _record(
    lists: Lists,
    space: Workspace,
    gains: Gains,
    setting: int,
    pool: Pool,
    row: int,
    source: int,
    held: int,
    picked: int,
) -> None:
    user, similarity = pool.users[row], 0.0
    for number in range(picked):
        similarity += space.added[number, 1]
        pick, place = space.picks[number], space.places[number]
        if pick >= held:
            item, score = space.slots.items[pick], pool.scores[row, space.candidates[pick]]
            lists.items[user, setting, place], lists.sources[user, setting, place] = item, source
            lists.scores[user, setting, place] = 0.0 if pool.scaled else score
            if len(lists.trace):
                trace, pays = lists.trace[user, setting, place], is_penalised(gains, setting, pool)
                low, scale, floor = scaling_of(gains, pool, row)
                trace[0] = floor + (score - low) * scale
                trace[1] = space.added[number, 0]
                trace[2] = gains.penalties[setting, item] if pays else 0.0
    lists.sizes[user, setting], lists.similarity[user, setting] = picked, similarity
