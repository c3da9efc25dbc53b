"""The part of a candidate's gain that the list so far does not change."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import step

SCALINGS = ("minmax", "mean", "none")
_MINMAX, _MEAN = range(2)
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


class Gains(NamedTuple):
    """The terms of the gain, for a batch of users under some settings."""

    relevance_weights: Array
    """(settings, users) λ, times any discount for the profile's length."""
    variety_weights: Array
    """(settings,) 1 - λ."""
    attribute_weights: Array
    """(settings, users, attributes) equation 5 times importance, scaled as the objective needs."""
    scaling: int
    """A place in `SCALINGS`."""
    mean_score: float
    length: int
    objectives: Array
    most_rises: Array
    novelty_weights: Array
    novelty: Array
    penalties: Array
    noise: Array
    user_keys: Array
    item_keys: Array
    boosts: Array
    """(items,) what rules add to relevance for everybody, or (0,) if no rule adds anything."""
    own_starts: Array
    """(users + 1,) each user's run in the next two: what rules add for that user alone."""
    own_items: Array
    own_boosts: Array


@step
def gumbel(key: np.uint64, item_key: np.uint64) -> float:
    """Seeded noise for a user and an item."""
    mixed = (key + item_key) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return _GUMBEL[mixed >> np.uint64(52)]


@step
def scaling_of(gains: Gains, pool: Pool, row: int) -> tuple[float, float, float]:
    """`low`, `scale` and `floor`, such that relevance is `floor + (score - low) * scale`."""
    scores, size = pool.scores[row], pool.sizes[row]
    if not size or (gains.scaling != _MINMAX and not pool.scaled):
        return 0.0, 1 / gains.mean_score, 0.0
    if gains.scaling == _MEAN and pool.popular:
        # Counts are in proportion to probabilities, so the fill loses about what other lists do.
        best, total = min(size, gains.length), 0.0
        for place in range(best):
            total += scores[place]
        return 0.0, (best / total if total > 0 else 0.0), 0.0
    low = scores[size - 1]
    return (low, 1 / (scores[0] - low), 0.0) if scores[0] > low else (low, 0.0, 1.0)


@step
def is_penalised(gains: Gains, setting: int, pool: Pool) -> bool:
    """Without noise, a penalty would move all users of the fill together and spread nothing."""
    return gains.penalties.shape[1] > 0 and (gains.noise[setting] != 0 or not pool.popular)


@step
def set_base(base: Array, gains: Gains, setting: int, pool: Pool, row: int, scratch: Array) -> None:
    """Fill `base` with the gains without variety of the row's candidates.

    `scratch` is (items,) zeros, and is left so.
    """
    user, items, scores = pool.users[row], pool.items[row], pool.scores[row]
    weight = gains.relevance_weights[setting, user]
    low, scale, floor = scaling_of(gains, pool, row)
    for place in range(len(base)):
        base[place] = weight * (floor + (scores[place] - low) * scale)
    if len(gains.boosts):
        _add_by_item(base, items, weight, gains.boosts)
    first, last = gains.own_starts[user], gains.own_starts[user + 1]
    if first < last:
        for entry in range(first, last):
            scratch[gains.own_items[entry]] += gains.own_boosts[entry]
        _add_by_item(base, items, weight, scratch)
        for entry in range(first, last):
            scratch[gains.own_items[entry]] = 0.0
    if gains.novelty_weights[setting]:
        _add_by_item(base, items, gains.novelty_weights[setting], gains.novelty)
    if is_penalised(gains, setting, pool):
        _add_by_item(base, items, -1.0, gains.penalties[setting])
    noise, key = gains.noise[setting], gains.user_keys[user]
    if noise:
        for place in range(len(base)):
            base[place] += noise * gumbel(key, gains.item_keys[np.uint32(items[place])])


@step
def _add_by_item(base: Array, items: Array, weight: float, values: Array) -> None:
    for place in range(len(base)):
        base[place] += weight * values[np.uint32(items[place])]
