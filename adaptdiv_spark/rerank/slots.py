"""Compares one item with the few dozen that may join a list, all at once.

Each of those has a *slot*. Loops over slots touch adjacent memory, so the compiler vectorises them.
This is the fast form of `attributes.similarity`, and gives the same values.
"""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, aligned_zeros
from adaptdiv_spark.items.attributes import COMMON_VALUES, Attributes, similarity
from adaptdiv_spark.kernel import step, view

_LINKS_AT_ONCE = 4


class Slots(NamedTuple):
    """Reused from user to user."""

    items: Array
    bits: Array
    """(attributes, slots) the common values as bits or, of a `single` attribute, the value + 1."""
    single: Array
    """(attributes,) whether no item has several values. Comparing those needs no division."""
    sizes: Array
    """(attributes, slots) the number of values."""
    first_links: Array
    """(values,) each rare value has a linked list of the slots that hold it. Link 0 ends it."""
    links: Array
    """(links, 3) the slot, the next link and the value. Row 0 holds the number in use."""
    shared: Array
    """(slots,) counts rare values in common, and is all 0 between uses."""

    @classmethod
    def allocate(cls, attributes: Attributes, slots: int) -> "Slots":
        most_values = attributes.sizes.max(axis=1, initial=0)
        return cls(
            items=aligned_zeros(slots, np.uint32),
            bits=aligned_zeros((len(most_values), slots), np.uint64),
            single=most_values == 1,
            sizes=aligned_zeros((len(most_values), slots)),
            first_links=np.zeros(attributes.first_values[-1], np.uint32),
            links=np.zeros((slots * int(most_values.sum()) + 1 + _LINKS_AT_ONCE, 3), np.uint32),
            shared=aligned_zeros(slots),
        )


@view
def values_of(attributes: Attributes, attribute: int, item: int) -> Array:
    runs = attributes.starts[attribute]
    return attributes.values[runs[item] : runs[item + 1]]


@step
def load(slots: Slots, attributes: Attributes, size: int) -> None:
    """Gather the values of the first `size` of `slots.items`, and forget earlier ones."""
    links, used, end = slots.links, 0, len(attributes.values) - 1
    for link in range(1, links[0, 0] + 1):
        slots.first_links[links[link, 2]] = 0
    for attribute in range(len(slots.bits)):
        starts, single = attributes.starts[attribute], slots.single[attribute]
        values = attributes.first_values[attribute + 1] - attributes.first_values[attribute]
        at_once = _LINKS_AT_ONCE if values > COMMON_VALUES else 0
        for slot in range(size):
            item = slots.items[slot]
            first, last = starts[item], starts[item + np.uint32(1)]
            slots.sizes[attribute, slot] = last - first
            if single:
                only = attributes.values[np.uint64(min(first, end))]
                slots.bits[attribute, slot] = (only + 1) * (last - first)
                continue
            bits = slots.bits[attribute, slot] = attributes.bits[attribute, item]
            first += _count_bits(bits)
            # Writing a few links too many costs less than a loop whose end cannot be foreseen.
            for number in range(max(last - first, at_once)):
                new, entry = np.uint64(used + number + 1), np.uint64(min(first + number, end))
                links[new, 0], links[new, 2] = slot, attributes.values[entry]
            used += last - first
    for link in range(1, used + 1):
        links[link, 1], slots.first_links[links[link, 2]] = slots.first_links[links[link, 2]], link
    links[0, 0] = used


@step
def compare(slots: Slots, attributes: Attributes, attribute: int, pick: int, result: Array) -> None:
    """Fill `result` with the similarity of the first slots to the slot `pick`."""
    bits, sizes, item = slots.bits[attribute], slots.sizes[attribute], slots.items[pick]
    own_bits, own_size, mean = bits[pick], sizes[pick], attributes.mean_similarity[attribute]
    if attributes.first_dimensions[attribute] < attributes.first_dimensions[attribute + 1]:
        for slot in range(len(result)):
            result[slot] = similarity(attributes, attribute, item, slots.items[slot])
    elif slots.single[attribute]:
        same, other = (1.0, 0.0) if own_bits else (mean, mean)
        for slot in range(len(result)):
            result[slot] = mean if not bits[slot] else same if bits[slot] == own_bits else other
    else:
        starts, rare = attributes.starts[attribute], slots.shared
        for entry in range(starts[item] + _count_bits(own_bits), starts[item + 1]):
            _add_to_linked(slots, attributes.values[entry], 1.0, rare)
        for slot in range(len(result)):
            shared, rare[slot] = _count_bits(bits[slot] & own_bits) + rare[slot], 0.0
            union = own_size + sizes[slot] - shared
            result[slot] = shared / union if own_size * sizes[slot] > 0 else mean


@step
def add_to_holders(
    slots: Slots, first_value: int, attribute: int, value: int, amount: float, totals: Array
) -> None:
    """Add `amount` to the total of each slot that has the value, which is one of an attribute
    whose values are numbered from `first_value`."""
    bits = slots.bits[attribute]
    if slots.single[attribute]:
        for slot in range(len(totals)):
            totals[slot] += amount if bits[slot] == np.uint64(value + 1) else 0.0
    elif value - first_value < COMMON_VALUES:
        flag = np.uint64(1) << np.uint64(value - first_value)
        for slot in range(len(totals)):
            totals[slot] += amount if bits[slot] & flag else 0.0
    else:
        _add_to_linked(slots, value, amount, totals)


@step
def _add_to_linked(slots: Slots, value: int, amount: float, totals: Array) -> None:
    link = slots.first_links[value]
    while link:
        if slots.links[link, 0] < len(totals):
            totals[slots.links[link, 0]] += amount
        link = slots.links[link, 1]


@step
def _count_bits(word: np.uint64) -> np.int64:
    """The compiler knows this formula, and emits the processor's one instruction for it."""
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    pairs = np.uint64(0x3333333333333333)
    word = (word & pairs) + ((word >> np.uint64(2)) & pairs)
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56))
