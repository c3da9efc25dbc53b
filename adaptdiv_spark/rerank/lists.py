"""Lists as arrays: what the greedy loop fills."""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, totals_by_item

MODEL, POPULAR, RESERVED = range(3)
"""Where an item of a list came from. Reserve number r is `RESERVED + r`."""
SOURCE_NAMES = ("model", "popular", "reserve")


class Lists(NamedTuple):
    """One list for each user and setting. The first two axes are (users, settings)."""

    items: Array
    """(..., length) int32, with -1 in an empty place. A finished list has those at its end."""
    scores: Array
    """(..., length) each candidate's score. 0 for fill, and for new items in a reserve."""
    sources: Array
    """(..., length) int8. In an empty place: the reserve that is to fill it, if any."""
    sizes: Array
    similarity: Array
    """Summed over the list's unordered pairs and over attributes."""
    trace: Array
    """(..., length, 3) each pick's relevance, variety and price. Empty unless asked."""

    @classmethod
    def empty(cls, users: int, settings: int, length: int, trace: bool = False) -> "Lists":
        return cls(
            items=np.full((users, settings, length), -1, np.int32),
            scores=np.zeros((users, settings, length)),
            sources=np.zeros((users, settings, length), np.int8),
            sizes=np.zeros((users, settings), np.int32),
            similarity=np.zeros((users, settings)),
            trace=np.zeros((users * trace, settings, length, 3)),
        )

    @property
    def from_model(self) -> Array:
        """(users, settings): how many items of each list were the user's candidates."""
        return ((self.sources == MODEL) & (self.items >= 0)).sum(axis=-1)

    def exposure(self, items: int) -> Array:
        """(settings, items): the number of lists that hold each item."""
        return totals_by_item(self.items, items)

    def ild(self, attributes: int) -> Array:
        """Equation 12 for each list: (users, settings). NaN for a list shorter than 2."""
        pairs = self.sizes * (self.sizes - 1) / 2 * attributes
        return 1 - self.similarity / np.where(pairs > 0, pairs, np.nan)

    def close_gaps(self, users: Array, setting: int) -> None:
        """Move the items of these users' lists up into any empty places before them."""
        order = np.argsort(self.items[users, setting] < 0, axis=1, kind="stable")
        for column in (self.items, self.scores, self.sources, self.trace):
            if len(column):
                column[users, setting] = column[users[:, None], setting, order]
