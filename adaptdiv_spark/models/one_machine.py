"""The size limits of the models that train on the driver."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.feedback import liked, renumbering, require_feedback
from adaptdiv_spark.models.interface import Trainer, TrainingData
from adaptdiv_spark.users.history import Users

MAX_MODEL_BYTES = 500 * 10**6
"""Every Python worker holds a copy of the model."""


class OneMachineTrainer(Trainer):
    """A model that learns from all histories at once, on the driver."""

    name: ClassVar[str]
    """The value of `candidates.model`, for messages."""
    max_rows: ClassVar[int] = 20_000_000

    @abstractmethod
    def model_bytes(self, data: TrainingData) -> int:
        """The most that the fitted model can take."""

    def check_size(self, data: TrainingData) -> None:
        rows = int(data.counts.seen.sum())
        instead = 'Set candidates.model = "blend" or "als", which have no such limit'
        if rows > self.max_rows:
            raise InputError(
                f"{self.name} trains on one machine, with a limit of {self.max_rows:,} pairs of a "
                f"user and an item, and the log has {rows:,}. {instead}, or train on a sample."
            )
        if (model_bytes := self.model_bytes(data)) > MAX_MODEL_BYTES:
            raise InputError(
                f"{self.name} would take {model_bytes / 1e6:,.0f} MB for {data.users:,} users and "
                f"{data.items:,} items, past the limit of {MAX_MODEL_BYTES / 1e6:,.0f} MB. "
                f"{instead}, or train on fewer users or items."
            )

    def collect(self, data: TrainingData, items: Array) -> Users:
        """The users who weigh an item above 0, with the marked `items` numbered from 0."""
        require_feedback(data, self.name)
        users = data.collect()
        users = users.take(np.flatnonzero(liked(users.history).lengths))
        return Users(users.keys, users.history.renumbered(renumbering(items)))
