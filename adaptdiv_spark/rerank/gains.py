"""The part of a candidate's gain that the list so far does not change, and the user's weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import step
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.rerank.workspace import Workspace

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
    keys: Array
    """(items,) uint64 hashes of the ids. Noise follows them, so a new item moves no other."""

    @classmethod
    def of(
        cls,
        attributes: Attributes,
        profiles: Array,
        importance: Array,
        caps: Sequence[int],
        keys: Array | None = None,
    ) -> "ItemSide":
        """`profiles` counts the profiles that hold each item."""
        occurrences = attributes.matrix().T @ profiles.astype(float)
        totals = np.repeat(attributes.sizes @ profiles, np.diff(attributes.first_values))
        return cls(
            importance=importance * len(importance) / (importance.sum() or 1),
            caps=np.array(caps, np.int64),
            novelty=1 - profiles / max(profiles.max(), 1),
            shares=occurrences / np.maximum(totals, 1),
            keys=np.arange(len(profiles), dtype=np.uint64) if keys is None else keys,
        )


class UserSide(NamedTuple):
    """What the loop knows of a batch's users."""

    noise_keys: Array
    shortness: Array
    """(users,) the median length over the profile's length."""
    profile_starts: Array
    profile_items: Array
    memberships: Array
    """(kinds, users, attributes, 4): hard, then fuzzy if a setting needs it."""
    item_gains: Array
    """(items,) what rules add to relevance for everybody, or (0,) if no rule adds anything."""
    gain_starts: Array
    """(users + 1,) each user's run in the next two: what rules add for that user alone."""
    gain_items: Array
    gain_values: Array


@step
def gumbel(key: np.uint64, item_key: np.uint64) -> float:
    """Seeded noise for a user and an item."""
    mixed = (key + item_key) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return _GUMBEL[mixed >> np.uint64(52)]


@step
def set_weights(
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
        if not settings.reads_shares[setting]:
            weight /= largest * len(space.weights)
        space.weights[attribute] = weight * item_side.importance[attribute]


@step
def keeps_order(settings: SettingArrays, setting: int, user_side: UserSide) -> bool:
    """Whether gains without variety descend as the scores do."""
    by_item = len(user_side.item_gains) + settings.penalties.size > 0
    return not (by_item or settings.novelty_weight[setting] != 0 or settings.noise[setting] != 0)


@step
def is_priced(settings: SettingArrays, setting: int, pool: Pool) -> bool:
    """Without noise, a price would move all users of a popular pool together and spread nothing."""
    spreads = settings.noise[setting] != 0 or not pool.popular
    return settings.penalties.size > 0 and spreads


@step
def set_base(
    space: Workspace,
    base: Array,
    pool: Pool,
    scaling: Array,
    row: int,
    settings: SettingArrays,
    setting: int,
    item_side: ItemSide,
    user_side: UserSide,
) -> None:
    """Fill `base` with the gains without variety of the row's first candidates."""
    user, count, items, scores = pool.users[row], len(base), pool.items[row], pool.scores[row]
    weight = settings.relevance_weight[setting]
    if settings.length_discount[setting]:
        weight *= user_side.shortness[user] ** settings.length_discount[setting]
    low, scale, floor = scaling[row, 0], scaling[row, 1], scaling[row, 2]
    for place in range(count):
        base[place] = weight * (floor + (scores[place] - low) * scale)

    if len(space.rule_gains):
        first, last = user_side.gain_starts[user], user_side.gain_starts[user + 1]
        for entry in range(first, last):
            space.rule_gains[user_side.gain_items[entry]] += user_side.gain_values[entry]
        _add_by_item(base, count, items, weight, space.rule_gains)
        for item in user_side.gain_items[first:last]:
            space.rule_gains[item] = user_side.item_gains[item]
    novelty_weight = settings.novelty_weight[setting]
    if novelty_weight:
        _add_by_item(base, count, items, novelty_weight, item_side.novelty)
    noise, key = settings.noise[setting], user_side.noise_keys[user]
    if is_priced(settings, setting, pool):
        _add_by_item(base, count, items, -1.0, settings.penalties[setting])
    if noise:
        for place in range(count):
            base[place] += noise * gumbel(key, item_side.keys[np.uint32(items[place])])


@step
def _add_by_item(base: Array, count: int, items: Array, weight: float, values: Array) -> None:
    for place in range(count):
        base[place] += weight * values[np.uint32(items[place])]
