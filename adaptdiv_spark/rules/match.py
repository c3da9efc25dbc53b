"""`rules.match`: a user gets only items that have every one of the user's values.

The values of all matched columns are numbered in one sequence, as the catalogue has them. One
further number stands for a user's value that is missing, or that the catalogue lacks.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import mix
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.items.columns import AttributeSource, values_of_column
from adaptdiv_spark.rules.eligible import open_rows
from adaptdiv_spark.rules.rule import BlockStep, Columns, Rule, UserBatch
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.rows import Rows

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config
    from adaptdiv_spark.dataset.block import Block
    from adaptdiv_spark.dataset.catalogue import Catalogue
    from adaptdiv_spark.dataset.dataset import Dataset
    from adaptdiv_spark.dataset.job import Job

_SEPARATORS = "|;,"


@dataclass(frozen=True)
class Match(Rule):
    name = "match"
    holders: sparse.csr_matrix
    """(values + 1, items)."""

    class Settings(Section):
        match: dict[str, str] = {}
        """`{ country = "markets" }`: a user gets only items that have the user's `country`, a
        column of `[users]`, among their `markets`, a column of the catalogue."""

    @classmethod
    def columns(cls, config: "Config") -> Columns:
        keys = {f"rules.match.{own}": own for own in config.rules.match}
        return Columns({}, {key: config.rules.match[own] for key, own in keys.items()}, keys)

    @classmethod
    def source(cls, config: "Config") -> tuple[str, list[tuple[str, str]]] | None:
        return ("rules.match", list(config.rules.match.items())) if config.rules.match else None

    @classmethod
    def step(cls, job: "Job", config: "Config", catalogue: "Catalogue") -> BlockStep:
        return partial(_users_values, value_names(job, config, catalogue))

    @classmethod
    def check(cls, dataset: "Dataset", config: "Config") -> None:
        if not config.rules.match:
            return
        names, tables = (
            value_names(dataset.job, config, dataset.inputs.catalogue),
            dataset.job.tables,
        )
        shared = (dataset.inputs.tables_of(config)[cls.name], sum(map(len, names.values())) + 1)
        users, first = dataset.blocks.only("tables").sum(_users_by_value, shared), 0
        for own, values in names.items():
            if not users[first : (first := first + len(values))].any():
                raise InputError(
                    f"No value of column {own!r} in {tables['users'].name} is in column "
                    f"{config.rules.match[own]!r} of {tables['items'].name}, which has values such "
                    f"as {values[:3].to_pylist()}. Check rules.match, or make the values alike "
                    "with a query."
                )

    @classmethod
    def of(cls, dataset: "Dataset", config: "Config") -> Self | None:
        if not config.rules.match:
            return None
        catalogue, holders = dataset.inputs.catalogue, []
        items = np.where(open_rows(dataset, config), dataset.item_of_row, -1)
        for column in config.rules.match.values():
            rows, values = _items_values(dataset.job, catalogue, column)
            names, kept = values.unique().sort(), items[rows] >= 0
            cells = (np.ones(kept.sum()), (numbers_of(values, names)[kept], items[rows[kept]]))
            holders.append(sparse.csr_matrix(cells, (len(names), dataset.items)))
        nobody = sparse.csr_matrix((1, dataset.items))
        return cls(sparse.vstack([*holders, nobody], "csr", np.float32))

    def group_keys(self, batch: UserBatch) -> Array:
        values = batch.tables[self.name]
        sums = np.cumsum(mix(values.items.astype(np.uint64), 1))
        return np.diff(np.r_[np.uint64(0), sums][values.starts])

    def allowed(self, batch: UserBatch, user: int) -> Array:
        values = batch.tables[self.name]
        own = values.items[values.starts[user] : values.starts[user + 1]]
        starts, items = self.holders.indptr, self.holders.indices
        shared = np.zeros(self.holders.shape[1], np.int32)
        for value in own:
            shared[items[starts[value] : starts[value + 1]]] += 1
        return shared == max(len(own), 1)

    def counts(self, batch: UserBatch, lists: Array, sources: Array) -> dict[str, int]:
        values = batch.tables[self.name]
        unknown = values.where(values.items == self.holders.shape[0] - 1)
        return {"users_with_unknown_value": int(np.count_nonzero(unknown.lengths))}


def _items_values(job: "Job", catalogue: "Catalogue", column: str) -> tuple[Array, pa.StringArray]:
    """Rows of the catalogue, once for each of their values: the whole cell, and its parts.

    An attribute on the same column may name the separator. Else each cell is split at any of the
    usual ones, in turn, so that `Korea, Republic of|Japan` has both countries.
    """
    sources = [one for one in job.config.attribute_sources.values() if not one.table]
    named = [one.separator for one in sources if folded(one.column or "") == folded(column)]
    what, key = f"{job.tables['items'].name}, column {column!r},", "items"
    source = AttributeSource(column=column)
    rows, values = values_of_column(catalogue.columns[column], source, None, what, key)
    for separator in [mark for mark in named if mark][:1] or _SEPARATORS:
        joined = np.flatnonzero(pc.match_substring(values, separator))
        split = AttributeSource(column=column, separator=separator)
        places, parts = values_of_column(
            pa.chunked_array([values.take(joined)]), split, None, what, key
        )
        rows, values = np.r_[rows, rows[joined[places]]], pa.concat_arrays([values, parts])
    return rows, values


def value_names(job: "Job", config: "Config", catalogue: "Catalogue") -> dict[str, pa.StringArray]:
    """By the users' column, the values that items have, in the order of their numbers."""
    matched = config.rules.match.items()
    return {own: _items_values(job, catalogue, other)[1].unique().sort() for own, other in matched}


def _users_values(names: dict[str, pa.StringArray], block: "Block", _: object) -> Rows:
    unknown, first, numbers = sum(map(len, names.values())), 0, []
    for column, known in names.items():
        cells = block.user_columns[column]
        found = numbers_of(cells.item_ids, known)
        numbers.append(np.where(found < 0, unknown, first + found)[cells.rows.items])
        first += len(known)
    values = np.stack(numbers, axis=1).ravel().astype(np.int32)
    everyone = np.ones(len(values), bool)
    return Rows(cells.rows.starts * len(names), values, everyone, everyone)


def _users_by_value(block: "Block", shared: tuple[str, int]) -> Array:
    key, values = shared
    rows = block.tables[key]
    assert isinstance(rows, Rows)
    return np.bincount(rows.items, minlength=values)
