"""A model as somebody outside the package would write it. docs/models.md shows the same."""

from dataclasses import dataclass

import numpy as np

from adaptdiv_spark.models.interface import ALL, Model, Trainer


@dataclass(frozen=True)
class RarityModel(Model):
    scores: np.ndarray

    def encode(self, users):
        return users.keys

    def score(self, encoded, items=ALL):
        return np.tile(self.scores[items], (len(encoded), 1))


class Rarity(Trainer):
    model_type = RarityModel

    power: float = 1

    def fit(self, data):
        users = data.sum(users_by_item, data.items)
        return RarityModel(users > 0, ((1.0 + users) ** -self.power).astype(np.float32))


def users_by_item(users, items):
    return np.bincount(users.history.items, minlength=items)
