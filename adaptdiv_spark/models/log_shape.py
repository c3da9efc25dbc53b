"""The few figures of a log by which `graph` and `blend` set themselves."""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.draws import seeded_keys
from adaptdiv_spark.models.feedback import liked
from adaptdiv_spark.models.interface import TrainingData
from adaptdiv_spark.models.recency import Timeline
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

_RECENCIES = (0.5, 2)
_PRIOR_ECHOES = 20


class LogShape(NamedTuple):
    """Sums over the rows that weigh above 0."""

    rows: int
    users: int
    log_weights: float
    ordered_users: int
    """Those whose rows have more than one time."""
    echoes: int
    """How often two users of a block step from the same item to the same item."""
    shuffled_echoes: int
    """The same with every history shuffled."""

    @classmethod
    def of(cls, data: TrainingData) -> "LogShape":
        return data.sum(_shape_of, seeded_keys(data))

    @property
    def typical_weight(self) -> float:
        return float(np.exp(self.log_weights / self.rows))

    @property
    def recency(self) -> float:
        """The more the order of a history tells, the more its latest rows should count."""
        ratio = (self.echoes + _PRIOR_ECHOES) / (self.shuffled_echoes + _PRIOR_ECHOES)
        return float(np.clip(np.log2(ratio), *_RECENCIES))


def _shape_of(users: Users, item_keys: Array) -> LogShape:
    likes, ordered, echoes = liked(users.history), 0, [0, 0]
    if likes.times is not None:
        owners = likes.owners
        differs = likes.times != likes.times[likes.starts[owners]]
        ordered = int(np.count_nonzero(np.bincount(owners, differs)))
        draws = hashing.mix(users.keys[owners] ^ item_keys[likes.items])
        untimed = Rows(likes.starts, likes.items, likes.values, likes.positive)
        orders = (Timeline.of(rows, draws).order for rows in (likes, untimed))
        echoes = [_echoes(likes.items[order], owners) for order in orders]
    learners, logs = np.count_nonzero(likes.lengths), np.log(likes.values).sum(dtype=np.float64)
    return LogShape(len(likes.items), int(learners), float(logs), ordered, *echoes)


def _echoes(items: Array, owners: Array) -> int:
    steps = (items[1:].astype(np.int64) << 32 | items[:-1])[owners[1:] == owners[:-1]]
    counts = np.unique(steps, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2
