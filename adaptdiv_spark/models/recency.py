"""Each user's rows in order of time. Neither item ids nor the input's order decide anything."""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.rows import Rows


class Timeline(NamedTuple):
    """(rows,) int32 each. A history without times is one instant."""

    order: Array
    """The rows, with each user's latest first."""
    later: Array
    """For each row, how many of the user's rows are later."""
    tied: Array
    """For each row, how many of the user's rows have its time, itself included."""

    @classmethod
    def of(cls, history: Rows, tie_breaks: Array | None = None) -> "Timeline":
        """`tie_breaks` are uint64, and order the rows of one instant."""
        rows = len(history.items)
        timeline = cls(np.arange(rows, dtype=np.int32), *np.empty((2, rows), np.int32))
        times = np.zeros(rows) if history.times is None else np.array(history.times, np.float64)
        ties = np.zeros(rows, np.uint64) if tie_breaks is None else tie_breaks.copy()
        _order(np.array(history.starts), times, ties, timeline)
        return timeline

    @property
    def ages(self) -> Array:
        """float32: the mean number of later rows, over all orders of the rows of an instant."""
        return self.later.astype(np.float32) + (self.tied.astype(np.float32) - 1) / 2


@kernel
def _order(starts: Array, times: Array, ties: Array, timeline: Timeline) -> None:
    """Shell's sort on each user's rows: most have a handful, and NumPy's would sort all as one."""
    order = timeline.order
    for user in range(len(starts) - 1):
        first, last = starts[user], starts[user + 1]
        gap = last - first
        while gap > 1:
            gap = 1 if gap < 16 else gap // 3 | 1
            for row in range(first + gap, last):
                time, tie, moved, place = times[row], ties[row], order[row], row
                while place - gap >= first:
                    up = place - gap
                    if (times[up], ties[up]) >= (time, tie):
                        break
                    times[place], ties[place], order[place] = times[up], ties[up], order[up]
                    place = up
                times[place], ties[place], order[place] = time, tie, moved
        opens = first
        for end in range(first + 1, last + 1):
            if end == last or times[end] != times[opens]:
                for row in order[opens:end]:
                    timeline.later[row], timeline.tied[row] = opens - first, end - opens
                opens = end
