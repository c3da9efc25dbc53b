"""`rules.eligible`: the items that anybody may get. Also how an item's rows vote on a condition."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.rules.rule import Columns, Rule
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.grouping import numbers_of

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config
    from adaptdiv_spark.dataset.dataset import Dataset

_KEY = "rules.eligible"


class Eligible(Rule):
    """It works through the mask of `eligible_items`, which every source of candidates takes."""

    name = "eligible"

    class Settings(Section):
        eligible: str | None = None
        """A Spark SQL condition on the catalogue's columns that an item must meet: `"in_stock"`."""
        rows: Literal["any", "all"] | None = None
        """Where an item has several rows that disagree on a condition, how many must meet it."""

    @classmethod
    def columns(cls, config: "Config") -> Columns:
        return Columns({_KEY: (config.rules.eligible, "flag")} if config.rules.eligible else {})

    @classmethod
    def check(cls, dataset: "Dataset", config: "Config") -> None:
        """One shelf, such as that of new items, may be empty while others are not."""
        if eligible_items(dataset, config).any():
            return
        job = dataset.job
        name = job.tables.get("items", job.tables["interactions"]).name
        finding = f"No item of {name} meets {_KEY}, {config.rules.eligible!r}"
        for arm in job.config.arms.values():
            if not any(eligible_items(dataset, one).any() for one in arm.variants.values()):
                raise InputError(f"{finding}. Check the condition.")
        job.notes.append(f"{finding}, so that shelf is empty.")


def eligible_items(dataset: "Dataset", config: "Config") -> Array:
    """(items,) bool."""
    if not config.rules.eligible:
        return dataset.in_catalogue
    return items_meeting(dataset, config, _KEY, config.rules.eligible)


def open_rows(dataset: "Dataset", config: "Config") -> Array:
    """(catalogue rows,) bool: those that do not fail `rules.eligible`.

    Other rules read only these, so that a size which is sold out opens no market and fills no
    reserve for its product.
    """
    catalogue, condition = dataset.inputs.catalogue, config.rules.eligible
    if not condition:
        return np.ones(len(catalogue.listed_ids), bool)
    return np.asarray(catalogue.computed[condition, "flag"].fill_null(True))


def items_meeting(dataset: "Dataset", config: "Config", key: str, condition: str) -> Array:
    """(items,) bool. A row where the condition is null does not vote, and an item needs a vote.

    A product meets the condition if any of its variants does.
    """
    catalogue = dataset.inputs.catalogue
    votes = catalogue.computed[condition, "flag"]
    counted = True if key == _KEY else open_rows(dataset, config)
    ayes = np.asarray(votes.fill_null(False)) & counted
    noes = ~np.asarray(votes.fill_null(True)) & counted
    listed: pa.StringArray = catalogue.listed_ids
    opposed = ayes & (numbers_of(listed, listed.filter(noes)) >= 0)
    if opposed.any() and not config.rules.rows:
        raise InputError(
            f"{dataset.job.tables['items'].name} has rows of one item that disagree on {key}, "
            f"{condition!r}: {len(listed.filter(opposed).unique()):,} items, such as "
            f'{listed[opposed.argmax()].as_py()!r}. Set rules.rows = "any" if one row that meets '
            'it is enough, as with sizes in stock, or rules.rows = "all".'
        )
    meeting = ayes & ~opposed if config.rules.rows == "all" else ayes
    return np.isin(np.arange(dataset.items), dataset.item_of_row[meeting])
