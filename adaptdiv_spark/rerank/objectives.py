"""The diversity term of each objective. Equation numbers are those of Di Noia et al. 2017.

The greedy loop takes the slot with the highest `λ relevance + (1 - λ) variety`. After each pick it
calls the objective with `picks`, the slots of the list so far, to update `variety`, which has one
number a slot. An objective is of one of two kinds, and sees only what its kind needs:

- `Similarities`: how alike items are. The first pick has a variety of 0.
- `Tastes`: the values in the user's profile. It is also called before the first pick, with all of
  the user's candidates as `items`.

To add an objective, write its function under `@objective`. The config refuses a new method or
redundancy until `settings.Rerank` lists its name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import step, view
from adaptdiv_spark.rerank.slots import Slots, add_to_holders, values_of

CALIBRATION_SMOOTHING = 0.01
"""Steck's alpha: this share of the profile is mixed into the list, so that the KL stays finite."""
SMALLEST_VOLUME = 1e-9
"""The DPP's gain for an item that the list already spans."""
UNBOUNDED = 1e300  # not infinity, since the loop multiplies it by 0

Term = Callable[..., None]


class Similarities(NamedTuple):
    latest: Array
    """(slots,) equation 6, from the latest pick."""
    memory: Array
    """(length + 1, slots) for the objective to keep between picks."""
    base: Array
    """(slots,) the gain without variety."""


class Tastes(NamedTuple):
    attributes: Attributes
    slots: Slots
    weights: Array
    """(attributes,) the user's ω."""
    shares: Array
    """(values,) p(f|u): each value's share of its attribute's occurrences in the profile."""
    interest: Array
    """(attributes, candidates) the summed shares of each candidate's values."""
    memory: Array
    """(2, slots) for the objective to keep between picks."""
    by_value: Array
    """(3, values) likewise."""


class Objective(NamedTuple):
    name: str
    method: str
    redundancy: str
    sees: type
    most_rise: float
    """How far a slot's variety can lie above what it was before the first pick. A bound lets the
    loop skip candidates that cannot win. Without one, it weighs them all."""
    term: Term


OBJECTIVES: list[Objective] = []


def objective(
    method: str, redundancy: str = "mean", *, sees: type, most_rise: float = UNBOUNDED
) -> Callable[[Term], Term]:
    """Register the term for `rerank.method` and `rerank.redundancy`."""

    def register(term: Term) -> Term:
        name = method if redundancy == "mean" else f"{method}_{redundancy}"
        OBJECTIVES.append(Objective(name, method, redundancy, sees, most_rise, step(term)))
        return OBJECTIVES[-1].term

    return register


@objective("none", sees=Similarities, most_rise=0)
def none(seen: Similarities, picks: Array, variety: Array, variety_weight: float) -> None:
    """Variety stays 0."""


@objective("mmr", sees=Similarities, most_rise=1)
def mmr(seen: Similarities, picks: Array, variety: Array, variety_weight: float) -> None:
    """Equations 1 and 6: the mean of 1 - similarity to the picks."""
    share = 1 / len(picks)
    for slot in range(len(variety)):
        variety[slot] = (1 - share) * variety[slot] + share * (1 - seen.latest[slot])


@objective("mmr", "max", sees=Similarities, most_rise=1)
def mmr_max(seen: Similarities, picks: Array, variety: Array, variety_weight: float) -> None:
    """1 - similarity to the nearest pick (Carbonell and Goldstein 1998)."""
    for slot in range(len(variety)):
        distance = 1 - seen.latest[slot]
        variety[slot] = distance if len(picks) == 1 or distance < variety[slot] else variety[slot]


@objective("dpp", sees=Similarities, most_rise=0)
def dpp(seen: Similarities, picks: Array, variety: Array, variety_weight: float) -> None:
    """The rise in log det of the list's similarities (Chen, Zhang and Zhou 2018).

    The matrix is equation 6 off the diagonal and 1 on it. Each pick adds a column to its Cholesky
    factor; the rise is the log of what the columns leave of a slot's diagonal.
    """
    pick, column, spanned = picks[len(picks) - 1], seen.memory[len(picks)], seen.memory[0]
    kept = 1.0 if len(picks) > 1 else 0.0  # forgets the last user
    left = 1 - kept * spanned[pick]
    scale = 1 / np.sqrt(left) if left > SMALLEST_VOLUME else 0.0
    for slot in range(len(variety)):
        column[slot] = seen.latest[slot]
    for earlier in range(1, len(picks)):
        along = seen.memory[earlier, pick]
        for slot in range(len(variety)):
            column[slot] -= along * seen.memory[earlier, slot]
    for slot in range(len(variety)):
        column[slot] *= scale
        spanned[slot] = kept * spanned[slot] + column[slot] * column[slot]
        variety[slot] = -spanned[slot]
    # log(1 - x) <= -x, so only a slot that could win on that bound needs its logarithm taken.
    best = -np.inf
    for slot in range(len(variety)):
        if seen.base[slot] + variety_weight * variety[slot] > best - 1e-9:
            variety[slot] = np.log(max(1 + variety[slot], SMALLEST_VOLUME))
            best = max(best, seen.base[slot] + variety_weight * variety[slot])


@objective("xquad", sees=Tastes, most_rise=0)
def xquad(seen: Tastes, picks: Array, variety: Array, items: Array) -> None:
    """Equations 7 and 8: Σ_A ω_A Σ_{f in item} p(f|u) (1 - the share of picks that have f).

    That is the item's interest, less the mean over picks of the interest that it shares with them.
    """
    if not len(picks):
        _set_to_interest(seen, variety)
        return
    interest, shared = seen.memory[0], seen.memory[1, : len(variety)]
    for slot in range(len(variety) if len(picks) == 1 else 0):
        interest[slot], shared[slot] = variety[slot], 0.0
    attributes = seen.attributes
    for attribute in range(len(seen.weights)):
        for value in values_of(attributes, attribute, items[picks[len(picks) - 1]]):
            amount = seen.weights[attribute] * seen.shares[value]
            if amount:
                first = attributes.first_values[attribute]
                add_to_holders(seen.slots, first, attribute, value, amount, shared)
    each = 1 / len(picks)
    for slot in range(len(variety)):
        variety[slot] = interest[slot] - shared[slot] * each


@objective("xquad", "product", sees=Tastes, most_rise=0)
def xquad_product(seen: Tastes, picks: Array, variety: Array, items: Array) -> None:
    """Equation 3 with the weights of equation 8: a value counts until a pick has it."""
    if not len(picks):
        _set_to_interest(seen, variety)
        return
    attributes = seen.attributes
    for attribute in range(len(seen.weights)):
        for value in values_of(attributes, attribute, items[picks[len(picks) - 1]]):
            lost = seen.weights[attribute] * seen.shares[value]
            for pick in picks[: len(picks) - 1 if lost else 0]:
                for covered in values_of(attributes, attribute, items[pick]):
                    lost *= covered != value
            if lost:
                first = attributes.first_values[attribute]
                add_to_holders(seen.slots, first, attribute, value, -lost, variety)


@objective("calibrated", sees=Tastes, most_rise=0)
def calibrated(seen: Tastes, picks: Array, variety: Array, items: Array) -> None:
    """The fall in Σ_A ω_A KL(profile ‖ list) against adding an item with no values (Steck 2018).

    Each item of the list spreads one unit evenly over its values.
    """
    attributes, kept = seen.attributes, (1 - CALIBRATION_SMOOTHING) / (len(picks) + 1)
    mass, known_for, known_gain = seen.by_value[0], seen.by_value[1], seen.by_value[2]
    for slot in range(len(variety)):
        variety[slot] = 0.0
    for attribute in range(len(seen.weights)):
        sizes = attributes.sizes[attribute]
        for pick in picks:
            for value in values_of(attributes, attribute, items[pick]):
                mass[value] += 1 / sizes[items[pick]]
        for slot in range(len(variety)):
            size, gain = sizes[items[slot]], 0.0
            for value in values_of(attributes, attribute, items[slot]):
                share = seen.shares[value]
                before = kept * mass[value] + CALIBRATION_SMOOTHING * share
                # Logarithms are the cost. Items with equally many values have the same ratio.
                ratio = kept / (size * before) if share else known_for[value]
                if ratio != known_for[value]:
                    known_for[value], known_gain[value] = ratio, np.log1p(ratio)
                gain += share * known_gain[value]
            variety[slot] += seen.weights[attribute] * gain
        for pick in picks:
            for value in values_of(attributes, attribute, items[pick]):
                mass[value] = 0


@step
def _set_to_interest(seen: Tastes, variety: Array) -> None:
    for attribute in range(len(seen.weights)):
        kept, weight = (1.0 if attribute else 0.0), seen.weights[attribute]
        for place in range(len(variety)):
            variety[place] = kept * variety[place] + weight * seen.interest[attribute, place]


def _dispatcher(numbers: list[int]) -> Term:
    """A chain of `if`s over these objectives, since compiled code cannot index functions."""
    number, term = numbers[0], OBJECTIVES[numbers[0]].term
    others = _dispatcher(numbers[1:]) if numbers[1:] else None

    @view
    def update(wanted: int, seen: Any, picks: Array, variety: Array, more: Any) -> None:
        if wanted == number:
            term(seen, picks, variety, more)
        elif others is not None:
            others(wanted, seen, picks, variety, more)

    return update


update_by_similarities, update_by_tastes = (
    _dispatcher([number for number, known in enumerate(OBJECTIVES) if known.sees is kind])
    for kind in (Similarities, Tastes)
)
"""Each calls the term of its kind that has the given place in `OBJECTIVES`."""
