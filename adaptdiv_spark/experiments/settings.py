"""An A/B test: its arms, and which arm each user is in."""

import hashlib
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.hashing import uniform
from adaptdiv_spark.section import Overrides, Section, Tree

MAX_ARMS = 16


class Arm(Overrides):
    """One group of users, and the keys in which its lists differ from the config's."""

    share: float = Field(gt=0, le=1)
    """Its share of the users. The arms' shares add up to 1."""
    shelves: dict[str, Tree | Literal[False]] | None = None
    """Laid over `[shelves]`. `{ new = false }` drops a shelf, and `{}` all of them."""


class Experiment(Section):
    """An A/B test. One run serves every arm, and lists get an `arm` column."""

    name: str = Field(min_length=1)
    """With the user's id, it fixes their arm. To change the arms or their shares, change it."""
    arms: dict[str, Arm] = Field(min_length=1, max_length=MAX_ARMS)

    @model_validator(mode="after")
    def _shares_add_up(self) -> Self:
        if abs((total := sum(self.shares.values())) - 1) > 1e-3:
            raise ValueError(f"the arms' shares add up to {total:g}; make them add up to 1")
        return self

    @property
    def shares(self) -> dict[str, float]:
        """By arm, in order of name, so that the order in the config moves no user."""
        return {name: self.arms[name].share for name in sorted(self.arms)}

    def arms_of(self, keys: Array) -> Array:
        """Each user's arm, as a place in `shares`. `keys` are `hash_ids` of the users' ids.

        Nothing else enters, not even the seed. This must give the same arms in every version.
        """
        salt = int.from_bytes(hashlib.sha256(self.name.encode()).digest()[:7], "big")
        bounds = np.cumsum(list(self.shares.values()))
        return np.searchsorted(bounds[:-1] / bounds[-1], uniform(keys, salt), "right")
