"""The memory in which one user's list is built, and the comparisons between their candidates.

A *slot* holds one item: first come the items that the list has already, then the candidates in
order. Loops over slots touch adjacent memory, so the compiler vectorises them.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import float64, int64

from adaptdiv_spark.arrays import Array, aligned_zeros
from adaptdiv_spark.items.attributes import COMMON_VALUES, Attributes
from adaptdiv_spark.kernel import instruction, step, view

CACHED_SIMILARITIES = 2**22
"""The most that rows x attributes x slots of the cache may be, which is 32 MB."""
WEIGHT_CLASSES = 8
_LINKS_AT_ONCE = 4


class Workspace(NamedTuple):
    """Reused from user to user."""

    # The slots.
    items: Array
    candidates: Array
    """(slots,) each item's place in the pool."""
    bits: Array
    """(attributes, slots) the common values as bits or, of a `single` attribute, the value + 1."""
    single: Array
    """(attributes,) whether no item has several values. Comparing those needs no division."""
    sizes: Array
    interest: Array
    """(attributes, slots) the summed shares of each slot's values."""
    shares: Array
    """(values,) p(f|u): each value's share of its attribute's occurrences in the profile."""
    # For each rare value, a linked list of the slots that have it. Link 0 ends a list.
    first_links: Array
    """(values,)."""
    links: Array
    """(links, 3) the slot, the next link and the value. Row 0 holds the number in use."""
    # Similarities from a pick to every slot, cached for the user's other settings.
    row_of: Array
    """(slots,) the slot's row of `rows`, or 0 if it has none. Row 0 is scratch."""
    rows_used: Array
    rows: Array
    """(rows, attributes, slots)."""
    # The list so far.
    weights: Array
    picks: Array
    """(length,) slots, in the order of the list."""
    places: Array
    """(length,) each pick's place in the list."""
    added: Array
    """(length,) each pick's variety."""
    counts: Array
    """(values,) how many of the list's items have each capped value."""
    base: Array
    """(slots,) the part of the gain that picks do not change; -inf once a slot is out."""
    similarity: Array
    """(slots,) equation 6, to the latest pick."""
    summed_similarity: Array
    """(slots,) without weights, summed over attributes and picks."""
    variety: Array
    """(slots,) the objective's diversity term for the next pick."""
    redundancy: Array
    cholesky: Array
    # Kept from user to user.
    windows: Array
    """(settings, classes) how many candidates to weigh, by the sum of the user's weights."""
    rule_gains: Array
    """(items,) what rules add to each item's relevance for this user, or (0,) if none does."""
    # Scratch.
    gains: Array
    overlap: Array
    """(slots,) all 0 between uses."""
    by_value: Array

    @classmethod
    def allocate(
        cls, attributes: Attributes, slots: int, length: int, settings: int, item_gains: Array
    ) -> "Workspace":
        count, values, width = len(attributes.bits), attributes.first_values[-1], slots // 8 * 8 + 8
        rows = min(slots, length * settings, CACHED_SIMILARITIES // max(count * width, 1))
        most_values = attributes.sizes.max(axis=1, initial=0)
        links = min(len(attributes.values), slots * int(most_values.sum()))
        return cls(
            items=aligned_zeros(width, np.uint32),
            candidates=aligned_zeros(width, np.uint32),
            bits=aligned_zeros((count, width), np.uint64),
            single=most_values == 1,
            sizes=aligned_zeros((count, width)),
            interest=aligned_zeros((count, width)),
            shares=aligned_zeros(values),
            first_links=aligned_zeros(values, np.uint32),
            links=aligned_zeros((links + 1 + _LINKS_AT_ONCE, 3), np.uint32),
            row_of=aligned_zeros(width, np.uint32),
            rows_used=np.zeros(1, np.int64),
            rows=aligned_zeros((rows + 1, count, width)),
            weights=aligned_zeros(count),
            picks=aligned_zeros(length, np.uint32),
            places=aligned_zeros(length, np.uint32),
            added=aligned_zeros(length),
            counts=aligned_zeros(values, np.int32),
            base=aligned_zeros(width),
            similarity=aligned_zeros(width),
            summed_similarity=aligned_zeros(width),
            variety=aligned_zeros(width),
            redundancy=aligned_zeros(width),
            cholesky=aligned_zeros((length, width)),
            windows=np.full((settings, WEIGHT_CLASSES), float(length)),
            rule_gains=item_gains.copy(),
            gains=aligned_zeros(width),
            overlap=aligned_zeros(width),
            by_value=aligned_zeros((3, values)),
        )


@view
def values_of(attributes: Attributes, attribute: int, item: int) -> Array:
    runs = attributes.starts[attribute]
    return attributes.values[runs[item] : runs[item + 1]]


@step
def enter(space: Workspace, attributes: Attributes, size: int) -> None:
    """Gather what the comparisons need of the first `size` slots, and forget earlier ones."""
    links = space.links
    for link in range(1, links[0, 0] + 1):
        space.first_links[links[link, 2]] = 0
    space.rows_used[0] = 0
    used, last_entry = 0, len(attributes.values) - 1
    for attribute in range(len(space.bits)):
        starts, single = attributes.starts[attribute], space.single[attribute]
        values = attributes.first_values[attribute + 1] - attributes.first_values[attribute]
        at_once = _LINKS_AT_ONCE if values > COMMON_VALUES else 0
        for slot in range(size):
            item = space.items[slot]
            first, last = starts[item], starts[item + np.uint32(1)]
            space.sizes[attribute, slot], space.row_of[slot] = last - first, 0
            if single:
                only = attributes.values[np.uint64(max(last - 1, 0))] + 1
                space.bits[attribute, slot] = only * (last - first)
                continue
            bits = space.bits[attribute, slot] = attributes.bits[attribute, item]
            first += _count_bits(bits)
            # Writing a few links too many costs less than a loop whose end cannot be foreseen.
            for link in range(max(last - first, at_once)):
                value = attributes.values[np.uint64(min(first + link, last_entry))]
                links[np.uint64(used + link + 1), 0], links[np.uint64(used + link + 1), 2] = (
                    slot,
                    value,
                )
            used += last - first
    for link in range(1, used + 1):
        links[link, 1], space.first_links[links[link, 2]] = space.first_links[links[link, 2]], link
    links[0, 0] = used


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
    bits, bit = space.bits[attribute], value - attributes.first_values[attribute]
    if space.single[attribute]:
        for slot in range(size):
            totals[slot] += amount if bits[slot] == np.uint64(value + 1) else 0.0
    elif bit < COMMON_VALUES:
        flag = np.uint64(1) << np.uint64(bit)
        for slot in range(size):
            totals[slot] += amount if bits[slot] & flag else 0.0
    else:
        _add_to_linked(space, value, amount, totals)


@step
def _add_to_linked(space: Workspace, value: int, amount: float, totals: Array) -> None:
    link = space.first_links[value]
    while link:
        totals[space.links[link, 0]] += amount
        link = space.links[link, 1]


@step
def jaccard(
    space: Workspace, attributes: Attributes, size: int, attribute: int, pick: int, result: Array
) -> None:
    """From one slot to all. Where either item lacks the attribute: the catalogue's mean."""
    bits, sizes, rare = space.bits[attribute], space.sizes[attribute], space.overlap
    own_bits, own_size, mean = bits[pick], sizes[pick], attributes.mean_similarity[attribute]
    if space.single[attribute]:
        same, other = (1.0, 0.0) if own_bits else (mean, mean)
        for slot in range(size):
            result[slot] = mean if not bits[slot] else same if bits[slot] == own_bits else other
        return
    own_rare = values_of(attributes, attribute, space.items[pick])[_count_bits(own_bits) :]
    for value in own_rare:
        _add_to_linked(space, value, 1.0, rare)
    for slot in range(size):
        overlap, rare[slot] = _count_bits(bits[slot] & own_bits) + rare[slot], 0.0
        union = max(own_size + sizes[slot] - overlap, 1.0)
        result[slot] = overlap / union if own_size * sizes[slot] > 0 else mean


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
def compare(
    space: Workspace, attributes: Attributes, entered: int, size: int, pick: int, cache: bool
) -> None:
    """Set `similarity` from the pick to the first `size` slots, and add to `summed_similarity`."""
    row = space.row_of[pick]
    is_new = row == 0
    if is_new and cache and space.rows_used[0] + 1 < len(space.rows):
        space.rows_used[0] += 1
        row = space.row_of[pick] = np.uint32(space.rows_used[0])
    similarity, summed = space.similarity, space.summed_similarity
    for attribute in range(len(space.bits)):
        # Without a row of their own, all attributes share one line, which stays in the cache.
        found, weight = space.rows[row, attribute if row else 0], space.weights[attribute]
        if is_new:
            if attributes.first_dimensions[attribute] < attributes.first_dimensions[attribute + 1]:
                cosine(space, attributes, entered, attribute, pick, found)
            else:
                jaccard(space, attributes, entered, attribute, pick, found)
        kept = 1.0 if attribute else 0.0
        for slot in range(size):
            similarity[slot] = kept * similarity[slot] + weight * found[slot]
            summed[slot] += found[slot]


@step
def fill(totals: Array, size: int, value: float) -> None:
    for slot in range(size):
        totals[slot] = value


@instruction
def larger(_typing: Any, _first: Any, _second: Any) -> Any:
    """The larger of two floats. A loop that takes it is vectorised, and one with `max` is not."""

    def emit(_context: Any, builder: Any, _signature: Any, pair: Any) -> Any:
        double = pair[0].type
        kind = ir.FunctionType(double, [double, double])
        maximum = builder.module.declare_intrinsic("llvm.maxnum", [double], kind)
        return builder.call(maximum, pair, fastmath=("nnan", "nsz"))

    return float64(float64, float64), emit


@instruction
def _count_bits(_typing: Any, word: Any) -> Any:
    return int64(word), lambda _context, builder, _signature, words: builder.ctpop(words[0])
