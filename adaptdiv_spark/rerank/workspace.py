"""The memory in which one user's list is built, and the comparisons between their candidates.

A *slot* is a place in the user's pool: first the items that the list holds already, then the
candidates in order. Loops over slots touch adjacent memory, so the compiler vectorises them.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from adaptdiv_spark.arrays import Array, aligned_zeros
from adaptdiv_spark.items.attributes import COMMON_VALUES, Attributes
from adaptdiv_spark.kernel import instruction, step, view


class Workspace(NamedTuple):
    """Reused from user to user. Slot arrays have a spare last entry, for items not in the pool."""

    # Set once a user.
    items: Array
    slot_of: Array
    relevance: Array
    bits: Array
    sizes: Array
    shares: Array
    """(values,) p(f|u): each value's share of its attribute's occurrences in the profile."""
    interest: Array
    """(attributes, slots) the summed shares of each slot's values."""
    # Set when a slot is first picked, and kept for the user's other settings.
    row_of: Array
    rows_used: Array
    similarity: Array
    """(rows, attributes, slots) from the slot that owns the row to every slot."""
    summed_similarity: Array
    """(rows, slots) the same, summed over attributes."""
    shared_interest: Array
    """(rows, attributes, slots) the summed shares of the values that the two have in common."""
    # Set once a list.
    weights: Array
    picks: Array
    added: Array
    """(length,) each pick's variety."""
    base: Array
    """(slots,) the part of the gain that picks do not change; -inf once a slot is out."""
    variety: Array
    """(slots,) the objective's diversity term for the next pick."""
    redundancy: Array
    cholesky: Array
    # Kept from user to user.
    windows: Array
    """(settings,) how many candidates to weigh at first."""
    # Scratch.
    overlap: Array
    by_value: Array

    @classmethod
    def allocate(cls, attributes: Attributes, slots: int, length: int, lists: int) -> "Workspace":
        count, items = attributes.bits.shape
        # A list that is begun again picks the same slots, or is compared afresh.
        rows, values, width = (
            min(slots, length * lists),
            attributes.first_values[-1],
            slots // 8 * 8 + 8,
        )
        return cls(
            items=aligned_zeros(width, np.uint32),
            slot_of=np.full(items, width - 1, np.uint32),
            relevance=aligned_zeros(width),
            bits=aligned_zeros((count, width), np.uint64),
            sizes=aligned_zeros((count, width)),
            shares=aligned_zeros(values),
            interest=aligned_zeros((count, width)),
            row_of=aligned_zeros(width, np.int32),
            similarity=aligned_zeros((rows, count, width)),
            rows_used=np.zeros(1, np.int32),
            summed_similarity=aligned_zeros((rows, width)),
            added=aligned_zeros(length),
            windows=np.full(lists, 32.0),
            shared_interest=aligned_zeros((rows, count, width)),
            weights=aligned_zeros(count),
            picks=aligned_zeros(length, np.uint32),
            base=aligned_zeros(width),
            variety=aligned_zeros(width),
            redundancy=aligned_zeros(width),
            cholesky=aligned_zeros((length, width)),
            overlap=aligned_zeros(width),
            by_value=aligned_zeros((3, values)),
        )


@view
def values_of(attributes: Attributes, attribute: int, item: int) -> Array:
    runs = attributes.starts[attribute]
    return attributes.values[runs[item] : runs[item + 1]]


@step
def enter(space: Workspace, attributes: Attributes, size: int) -> None:
    """Gather what the comparisons need of the first `size` slots, and forget earlier rows."""
    space.rows_used[0] = 0
    for slot in range(size):
        space.slot_of[space.items[slot]] = slot
        space.row_of[slot] = -1
    for attribute in range(len(space.bits)):
        bits, sizes = attributes.bits[attribute], attributes.sizes[attribute]
        for slot in range(size):
            space.bits[attribute, slot] = bits[space.items[slot]]
            space.sizes[attribute, slot] = sizes[space.items[slot]]


@step
def leave(space: Workspace, size: int) -> None:
    for slot in range(size):
        space.slot_of[space.items[slot]] = len(space.items) - 1


@step
def set_shares(
    space: Workspace, attributes: Attributes, size: int, profile: Array, everyone: Array
) -> None:
    """Set `shares` from the profile, or to `everyone`'s for an empty one, and `interest`."""
    for attribute in range(len(space.weights)):
        occurrences = 0.0
        for item in profile:
            occurrences += attributes.sizes[attribute, item]
        for item in profile:
            for value in values_of(attributes, attribute, item):
                space.shares[value] += 1 / occurrences
        for slot in range(size):
            interest = 0.0
            for value in values_of(attributes, attribute, space.items[slot]):
                if not len(profile):
                    space.shares[value] = everyone[value]
                interest += space.shares[value]
            space.interest[attribute, slot] = interest


@step
def clear_shares(space: Workspace, attributes: Attributes, size: int, profile: Array) -> None:
    for attribute in range(len(space.weights)):
        for item in profile if len(profile) else space.items[:size]:
            for value in values_of(attributes, attribute, item):
                space.shares[value] = 0.0


@step
def add_to_holders(
    space: Workspace,
    attributes: Attributes,
    size: int,
    attribute: int,
    value: int,
    amount: float,
    totals: Array,
) -> None:
    """Add `amount` to the total of each slot whose item has the value."""
    bit = value - attributes.first_values[attribute]
    first, last = attributes.holder_starts[value], attributes.holder_starts[value + 1]
    if bit < COMMON_VALUES:
        bits, flag = space.bits[attribute], np.uint64(1) << np.uint64(bit)
        for slot in range(size):
            totals[slot] += amount if bits[slot] & flag else 0.0
    elif last - first > 4 * size:  # in a large catalogue, even a rare value has many holders
        for slot in range(size):
            for own in values_of(attributes, attribute, space.items[slot]):
                if own == value:
                    totals[slot] += amount
    else:
        for item in attributes.holders[first:last]:
            slot = space.slot_of[item]
            if slot < size:
                totals[slot] += amount


@step
def jaccard(
    space: Workspace, attributes: Attributes, size: int, attribute: int, pick: int, result: Array
) -> None:
    """From one slot to all. Where either item lacks the attribute: the catalogue's mean."""
    bits, sizes, overlap = space.bits[attribute], space.sizes[attribute], space.overlap
    own_bits, own_size, mean = bits[pick], sizes[pick], attributes.mean_similarity[attribute]
    for slot in range(size):
        overlap[slot] = _count_bits(bits[slot] & own_bits)
    for value in values_of(attributes, attribute, space.items[pick])[_count_bits(own_bits) :]:
        add_to_holders(space, attributes, size, attribute, value, 1.0, overlap)
    for slot in range(size):
        union = max(own_size + sizes[slot] - overlap[slot], 1.0)
        result[slot] = overlap[slot] / union if own_size * sizes[slot] > 0 else mean


@step
def cosine(
    space: Workspace, attributes: Attributes, size: int, attribute: int, pick: int, result: Array
) -> None:
    """From one slot to all: (1 + cosine) / 2, which lies in [0, 1] as Jaccard does."""
    first, last = attributes.first_dimensions[attribute], attributes.first_dimensions[attribute + 1]
    own, sizes = attributes.vectors[space.items[pick], first:last], space.sizes[attribute]
    for slot in range(size):
        other, product = attributes.vectors[space.items[slot], first:last], 0.0
        for k in range(len(own)):
            product += own[k] * other[k]
        present = sizes[pick] * sizes[slot] > 0
        result[slot] = (1 + product) / 2 if present else attributes.mean_similarity[attribute]


@step
def compare(space: Workspace, attributes: Attributes, size: int, pick: int, interest: bool) -> None:
    """Fill the pick's rows, unless it has them. `shared_interest` is filled on request."""
    if space.row_of[pick] >= 0:
        return
    row = space.row_of[pick] = space.rows_used[0]
    space.rows_used[0] += 1
    fill(space.summed_similarity[row], size, 0.0)
    for attribute in range(len(space.bits)):
        if attributes.first_dimensions[attribute] < attributes.first_dimensions[attribute + 1]:
            cosine(space, attributes, size, attribute, pick, space.similarity[row, attribute])
        else:
            jaccard(space, attributes, size, attribute, pick, space.similarity[row, attribute])
        for slot in range(size):
            space.summed_similarity[row, slot] += space.similarity[row, attribute, slot]
        if interest:
            shared = space.shared_interest[row, attribute]
            fill(shared, size, 0.0)
            for value in values_of(attributes, attribute, space.items[pick]):
                share = space.shares[value]
                if share:
                    add_to_holders(space, attributes, size, attribute, value, share, shared)


@step
def fill(totals: Array, size: int, value: float) -> None:
    for slot in range(size):
        totals[slot] = value


@step
def add_weighted(totals: Array, size: int, weights: Array, rows: Array) -> None:
    """Add the weighted sum of (attributes, slots) rows."""
    for attribute in range(len(weights)):
        weight, row = weights[attribute], rows[attribute]
        for slot in range(size):
            totals[slot] += weight * row[slot]


@instruction
def _count_bits(_typing: Any, word: Any) -> Any:
    return int64(word), lambda _context, builder, _signature, words: builder.ctpop(words[0])
