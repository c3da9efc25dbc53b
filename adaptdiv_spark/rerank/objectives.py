"""The diversity term of each objective. Equation numbers are those of Di Noia et al. 2017.

The greedy loop takes the slot with the highest `λ relevance + (1 - λ) variety`. Before each pick it
calls the objective, which writes `space.variety` for the first `size` slots. By then `picked` items
are in `space.picks`, `space.weights` holds the user's weight on each attribute, and `trade` is
1 - λ. `space.variety` and `space.redundancy` start at 0, and keep their values between calls.

To add an objective, write its function under `@objective`. The config refuses a new method or
redundancy until `settings.Rerank` lists its name.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import step, view
from adaptdiv_spark.rerank.workspace import Workspace, add_to_holders, fill, values_of

CALIBRATION_SMOOTHING = 0.01
"""Steck's alpha: this share of the profile is mixed into the list, so that the KL stays finite."""
SMALLEST_VOLUME = 1e-9
"""The DPP's gain for an item that the list already spans."""
UNBOUNDED = 1e300  # not infinity, since the loop multiplies it by 0

Term = Callable[[Workspace, Attributes, int, int, float], None]


class Objective(NamedTuple):
    name: str
    method: str
    redundancy: str
    reads: Literal["similarity", "shares"]
    """`space.similarity` to the latest pick: the first pick then has a variety of 0, and the term
    is first called after it. Or the profile's `space.shares` and `space.interest`."""
    most_rise: float
    """How far a slot's variety can lie above what it was before the first pick. A bound lets the
    loop skip candidates that cannot win. Without one, it weighs them all."""
    term: Term


OBJECTIVES: list[Objective] = []


def objective(
    method: str,
    redundancy: str = "mean",
    *,
    reads: Literal["similarity", "shares"],
    most_rise: float = UNBOUNDED,
) -> Callable[[Term], Term]:
    """Register the term for `rerank.method` and `rerank.redundancy`."""

    def register(term: Term) -> Term:
        name = method if redundancy == "mean" else f"{method}_{redundancy}"
        OBJECTIVES.append(Objective(name, method, redundancy, reads, most_rise, step(term)))
        return OBJECTIVES[-1].term

    return register


@objective("none", reads="similarity", most_rise=0)
def none(space: Workspace, attributes: Attributes, size: int, picked: int, trade: float) -> None:
    """Variety stays 0."""


@objective("mmr", reads="similarity", most_rise=1)
def mmr(space: Workspace, attributes: Attributes, size: int, picked: int, trade: float) -> None:
    """Equations 1 and 6: the mean of 1 - similarity to the picks."""
    latest, variety = 1 / picked, space.variety
    for slot in range(size):
        variety[slot] = (1 - latest) * variety[slot] + latest * (1 - space.similarity[slot])


@objective("mmr", "max", reads="similarity", most_rise=1)
def mmr_max(space: Workspace, attributes: Attributes, size: int, picked: int, trade: float) -> None:
    """1 - similarity to the nearest pick (Carbonell and Goldstein 1998)."""
    for slot in range(size):
        space.redundancy[slot] = max(space.redundancy[slot], space.similarity[slot])
        space.variety[slot] = 1 - space.redundancy[slot]


@objective("xquad", reads="shares", most_rise=0)
def xquad(space: Workspace, attributes: Attributes, size: int, picked: int, trade: float) -> None:
    """Equations 7 and 8: Σ_A ω_A Σ_{f in item} p(f|u) (1 - the share of picks that have f).

    That is the item's interest, less the mean over picks of the interest that it shares with them.
    """
    for attribute in range(len(space.weights) if picked else 0):
        for value in values_of(attributes, attribute, space.items[space.picks[picked - 1]]):
            shared = space.weights[attribute] * space.shares[value]
            if shared:
                add_to_holders(space, attributes, size, attribute, value, shared, space.redundancy)
    each = 1 / max(picked, 1)
    for slot in range(size):
        space.variety[slot] = -space.redundancy[slot] * each
    _add_interest(space, size)


@objective("xquad", "product", reads="shares", most_rise=0)
def xquad_product(
    space: Workspace, attributes: Attributes, size: int, picked: int, trade: float
) -> None:
    """Equation 3 with the weights of equation 8: a value counts until a pick has it."""
    if picked == 0:
        fill(space.variety, size, 0.0)
        _add_interest(space, size)
        return
    for attribute in range(len(space.weights)):
        for value in values_of(attributes, attribute, space.items[space.picks[picked - 1]]):
            lost = space.weights[attribute] * space.shares[value]
            if lost and not _is_covered(space, attributes, picked - 1, attribute, value):
                add_to_holders(space, attributes, size, attribute, value, -lost, space.variety)


@objective("dpp", reads="similarity", most_rise=0)
def dpp(space: Workspace, attributes: Attributes, size: int, picked: int, trade: float) -> None:
    """The rise in log det of the list's similarities (Chen, Zhang and Zhou 2018).

    The matrix is equation 6 off the diagonal and 1 on it. Each pick adds a column to its Cholesky
    factor; the rise is the log of what the columns leave of a slot's diagonal.
    """
    pick, column = space.picks[picked - 1], space.cholesky[picked - 1]
    fill(column, size, 0.0)
    left = 1 - space.redundancy[pick]
    if left > SMALLEST_VOLUME:
        for slot in range(size):
            column[slot] = space.similarity[slot]
        for earlier in space.cholesky[: picked - 1]:
            along = earlier[pick]
            for slot in range(size):
                column[slot] -= along * earlier[slot]
    scale = 1 / np.sqrt(max(left, SMALLEST_VOLUME))
    for slot in range(size):
        column[slot] *= scale
        space.redundancy[slot] += column[slot] * column[slot]
        space.variety[slot] = -space.redundancy[slot]
    # log(1 - x) <= -x, so only a slot that could win on that bound needs its logarithm taken.
    best = -np.inf
    for slot in range(size):
        if space.base[slot] + trade * space.variety[slot] > best - 1e-9:
            space.variety[slot] = np.log(max(1 + space.variety[slot], SMALLEST_VOLUME))
            best = max(best, space.base[slot] + trade * space.variety[slot])


@objective("calibrated", reads="shares", most_rise=0)
def calibrated(
    space: Workspace, attributes: Attributes, size: int, picked: int, trade: float
) -> None:
    """The fall in Σ_A ω_A KL(profile ‖ list) against adding an item with no values (Steck 2018).

    Each item of the list spreads one unit evenly over its values.
    """
    mass, known_for, known_gain = space.by_value[0], space.by_value[1], space.by_value[2]
    kept = (1 - CALIBRATION_SMOOTHING) / (picked + 1)
    fill(space.variety, size, 0.0)
    for attribute in range(len(space.weights)):
        for pick in space.picks[:picked]:
            for value in values_of(attributes, attribute, space.items[pick]):
                mass[value] += 1 / space.sizes[attribute, pick]
        for slot in range(size):
            if not space.interest[attribute, slot]:
                continue
            count = attributes.sizes[attribute, space.items[slot]]
            for value in values_of(attributes, attribute, space.items[slot]):
                share = space.shares[value]
                # Logarithms are the cost. Items with equally many values gain the same on a value.
                before = kept * mass[value] + CALIBRATION_SMOOTHING * share
                ratio = kept / (count * before) if share else known_for[value]
                if ratio != known_for[value]:
                    known_for[value], known_gain[value] = ratio, np.log1p(ratio)
                space.variety[slot] += space.weights[attribute] * share * known_gain[value]
        for pick in space.picks[:picked]:
            for value in values_of(attributes, attribute, space.items[pick]):
                mass[value] = 0


@step
def _add_interest(space: Workspace, size: int) -> None:
    for attribute in range(len(space.weights)):
        weight, interest = space.weights[attribute], space.interest[attribute]
        for slot in range(size):
            space.variety[slot] += weight * interest[slot]


@step
def _is_covered(
    space: Workspace, attributes: Attributes, picks: int, attribute: int, value: int
) -> bool:
    """Whether one of the first `picks` picks has the value."""
    covered = False
    for pick in space.picks[:picks]:
        for other in values_of(attributes, attribute, space.items[pick]):
            covered |= other == value
    return covered


def _dispatcher(number: int) -> Callable[..., None]:
    """A chain of `if`s over the objectives from `number` on. Compiled code cannot index them."""
    term = OBJECTIVES[number].term
    others = _dispatcher(number + 1) if number + 1 < len(OBJECTIVES) else None

    @view
    def update(
        wanted: int, space: Workspace, attributes: Attributes, size: int, picked: int, trade: float
    ) -> None:
        if wanted == number:
            term(space, attributes, size, picked, trade)
        elif others is not None:
            others(wanted, space, attributes, size, picked, trade)

    return update


update_variety = _dispatcher(0)
"""Calls the term with the given place in `OBJECTIVES`."""
