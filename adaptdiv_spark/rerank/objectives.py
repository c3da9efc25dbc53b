"""The diversity term of each objective. Equation numbers are those of Di Noia et al. 2017.

The greedy loop takes the slot with the highest `λ relevance + (1 - λ) variety`. Before each pick it
calls the objective, which writes `space.variety`. By then `picked` items are in `space.picks`, and
`space.weights` holds the user's weight on each attribute. `space.redundancy` starts at 0 and is the
objective's to keep between calls.

To add an objective, write its function, call it from `update_variety` and name it in `settings`.
If its variety can rise as the list grows, say by how much in `most_rise`.
"""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import step, view
from adaptdiv_spark.rerank import settings
from adaptdiv_spark.rerank.workspace import (
    Workspace,
    add_to_holders,
    add_weighted,
    fill,
    values_of,
)

CALIBRATION_SMOOTHING = 0.01
"""Steck's alpha: this share of the profile is mixed into the list, so that the KL stays finite."""
SMALLEST_VOLUME = 1e-9
"""The DPP's gain for an item that the list already spans."""


@step
def update_variety(
    objective: int, space: Workspace, attributes: Attributes, size: int, picked: int, trade: float
) -> None:
    """`trade` is 1 - λ."""
    if objective == settings.XQUAD:
        xquad(space, size, picked)
    elif objective == settings.XQUAD_PRODUCT:
        xquad_product(space, attributes, size, picked)
    elif objective == settings.CALIBRATED:
        calibrated(space, attributes, size, picked)
    elif picked == 0:  # the others measure distance, and there is nothing yet to be far from
        fill(space.variety, size, 0.0)
    elif objective == settings.MMR:
        mmr(space, size, picked)
    elif objective == settings.MMR_MAX:
        mmr_max(space, size, picked)
    elif objective == settings.DPP:
        dpp(space, size, picked, trade)


@step
def most_rise(objective: int, picked: int) -> float:
    """How far a slot's variety can lie above what it was before the first pick."""
    return 1.0 if picked and objective in (settings.MMR, settings.MMR_MAX) else 0.0


@step
def uses_similarity(objective: int) -> bool:
    """Whether the weights form the similarity of equation 6, and so are divided by m |A|."""
    return objective in (settings.MMR, settings.MMR_MAX, settings.DPP)


@step
def uses_shares(objective: int) -> bool:
    return objective in (settings.XQUAD, settings.XQUAD_PRODUCT, settings.CALIBRATED)


@step
def mmr(space: Workspace, size: int, picked: int) -> None:
    """Equations 1 and 6: the mean of 1 - similarity to the picks."""
    add_weighted(space.redundancy, size, space.weights, _latest(space.similarity, space, picked))
    each = 1 / picked
    for slot in range(size):
        space.variety[slot] = 1 - space.redundancy[slot] * each


@step
def mmr_max(space: Workspace, size: int, picked: int) -> None:
    """1 - similarity to the nearest pick (Carbonell and Goldstein 1998)."""
    fill(space.variety, size, 0.0)
    add_weighted(space.variety, size, space.weights, _latest(space.similarity, space, picked))
    for slot in range(size):
        space.redundancy[slot] = max(space.redundancy[slot], space.variety[slot])
        space.variety[slot] = 1 - space.redundancy[slot]


@step
def xquad(space: Workspace, size: int, picked: int) -> None:
    """Equations 7 and 8: Σ_A ω_A Σ_{f in item} p(f|u) (1 - the share of picks that have f).

    That is the item's interest, less the mean over picks of the interest that it shares with them.
    """
    if picked:
        shared = _latest(space.shared_interest, space, picked)
        add_weighted(space.redundancy, size, space.weights, shared)
    each = 1 / max(picked, 1)
    for slot in range(size):
        space.variety[slot] = -space.redundancy[slot] * each
    add_weighted(space.variety, size, space.weights, space.interest)


@step
def xquad_product(space: Workspace, attributes: Attributes, size: int, picked: int) -> None:
    """Equation 3 with the weights of equation 8: a value counts until a pick has it."""
    if picked == 0:
        fill(space.variety, size, 0.0)
        add_weighted(space.variety, size, space.weights, space.interest)
        return
    for attribute in range(len(space.weights)):
        for value in values_of(attributes, attribute, space.items[space.picks[picked - 1]]):
            lost = space.weights[attribute] * space.shares[value]
            if lost and picks_with(space, attributes, picked, attribute, value) == 1:
                add_to_holders(space, attributes, size, attribute, value, -lost, space.variety)


@step
def dpp(space: Workspace, size: int, picked: int, trade: float) -> None:
    """The rise in log det of the list's similarities (Chen, Zhang and Zhou 2018).

    The matrix is equation 6 off the diagonal and 1 on it. Each pick adds a column to its Cholesky
    factor; the rise is the log of what the columns leave of a slot's diagonal.
    """
    pick, column = space.picks[picked - 1], space.cholesky[picked - 1]
    fill(column, size, 0.0)
    left = 1 - space.redundancy[pick]
    if left > SMALLEST_VOLUME:
        add_weighted(column, size, space.weights, _latest(space.similarity, space, picked))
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


@step
def calibrated(space: Workspace, attributes: Attributes, size: int, picked: int) -> None:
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
def picks_with(
    space: Workspace, attributes: Attributes, picked: int, attribute: int, value: int
) -> int:
    """How many picks have the value."""
    count = 0
    for pick in space.picks[:picked]:
        for other in values_of(attributes, attribute, space.items[pick]):
            count += other == value
    return count


@view
def _latest(rows: Array, space: Workspace, picked: int) -> Array:
    return rows[space.row_of[space.picks[picked - 1]]]
