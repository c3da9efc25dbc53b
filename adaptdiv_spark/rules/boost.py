"""`rules.boost`: a number from the catalogue that is added to an item's relevance."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.rules.eligible import open_rows
from adaptdiv_spark.rules.rule import Columns, Rule, UserBatch
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.grouping import numbers_of

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config
    from adaptdiv_spark.dataset.dataset import Dataset


@dataclass(frozen=True)
class Boost(Rule):
    name = "boost"
    gains: Array

    class Settings(Section):
        boost: str | None = None
        """A Spark SQL number on the catalogue's columns, added to relevance: `"0.2 * margin"`."""

    @classmethod
    def columns(cls, config: "Config") -> Columns:
        boost = config.rules.boost
        return Columns({"rules.boost": (boost, "number")} if boost else {})

    @classmethod
    def of(cls, dataset: "Dataset", config: "Config") -> Self | None:
        """An item gets the least boost of its rows, and a product that of its best variant."""
        if not config.rules.boost:
            return None
        catalogue = dataset.inputs.catalogue
        boosts = catalogue.computed[config.rules.boost, "number"]
        rows = np.flatnonzero(np.asarray(boosts.is_valid()) & open_rows(dataset, config))
        numbers, listed = boosts.take(rows).to_numpy(), catalogue.listed_ids.take(rows)
        if len(odd := np.flatnonzero(~np.isfinite(numbers))):
            raise InputError(
                f"rules.boost is {numbers[odd[0]]} for the item {listed[odd[0]].as_py()!r}. Make "
                "it a number, or null for no boost."
            )
        variants = numbers_of(listed, listed)
        least, best = np.full(len(rows), np.inf), np.full(dataset.items + 1, -np.inf)
        np.minimum.at(least, variants, numbers)
        np.maximum.at(best, dataset.item_of_row[rows], least[variants])
        return cls(np.where(best > -np.inf, best, 0)[:-1])

    def item_gains(self) -> Array:
        return self.gains

    def counts(self, batch: UserBatch, lists: Array, sources: Array) -> dict[str, int]:
        signs = np.append(np.sign(self.gains), 0).astype(np.int8).take(lists)
        return {"raised": int(np.sum(signs > 0)), "lowered": int(np.sum(signs < 0))}
