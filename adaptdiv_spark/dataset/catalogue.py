"""Reads the catalogue and the attributes' tables to the driver."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.attributes import Pairs, read_attribute
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, expressions
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.opening import OpenTable
from adaptdiv_spark.items.columns import AttributeSource, FeatureTable, values_of_column
from adaptdiv_spark.users.grouping import numbers_of

MAX_ITEMS = 5_000_000
_MATCH_SEPARATORS = "|;,"


@dataclass(frozen=True)
class Catalogue:
    """What the config's tables say of items. Without `[items]`, `ids` is None."""

    ids: pa.StringArray | None = None
    """One entry for each row of the table, so an item may repeat."""
    titles: pa.StringArray | None = None
    ineligible: pa.StringArray = field(default_factory=lambda: pa.array([], pa.string()))
    boost: Array | None = None
    """`rules.boost` for each row."""
    reserved: list[pa.StringArray] = field(default_factory=list)
    """For each of `rules.reserve`, the items that meet its condition in all their rows."""
    matched: dict[str, Pairs] = field(default_factory=dict)
    """By the users' column of `rules.match`, the items' values in their `spelling`."""
    attributes: dict[str, Pairs] = field(default_factory=dict)
    features: dict[str, Pairs] = field(default_factory=dict)

    def boosts(self, item_ids: pa.StringArray) -> Array:
        """(items,) `rules.boost`, the least of an item's rows. 0 where there is none."""
        least = np.full(len(item_ids) + 1, np.inf)
        if self.boost is not None:
            np.minimum.at(least, numbers_of(self.ids, item_ids), self.boost)
        return np.where(least < np.inf, least, 0)[:-1]


def read_catalogue(job: Job) -> Catalogue:
    catalogue = _read_items(job) if job.config.items else Catalogue()
    for name, source in job.config.attribute_sources.items():
        if source.table and source.column:
            table = job.open(f"attributes.{name}.table", source.table, [source.column])
            [column] = table.find({f"attributes.{name}.column": source.column}).values()
            ids, rows = _collect(job, table, [column])
            known = catalogue.titles and catalogue.titles.take(pc.index_in(ids, catalogue.ids))
            catalogue.attributes[name] = read_attribute(job, name, table, rows, column, ids, known)
        if source.features:
            key = f"attributes.{name}.features"
            catalogue.features[name] = _read_features(job, key, source.features)
    return catalogue


def _read_items(job: Job) -> Catalogue:
    items, rules, sources = job.config.items, job.config.rules, job.config.attribute_sources
    assert items is not None
    own = {name: source.column for name, source in sources.items() if not source.table}
    wanted = {f"attributes.{name}.column": column for name, column in own.items() if column}
    wanted |= {f"rules.match.{name}": column for name, column in rules.match.items()}
    table = job.open("items", items, list(wanted.values()))
    present = table.scan.schema.names
    title = items.title or next((n for n in present if folded(n) in ("title", "name")), None)
    columns = table.find(wanted | ({"items.title": title} if title else {}))
    tested = expressions.columns_in("\n".join(rules.expressions.values()), present)
    ids, rows = _collect(job, table, [*columns.values(), *tested])
    titles = rows[columns["items.title"]].cast(pa.string()).combine_chunks() if title else None
    compute = partial(_compute, job, table, rows)

    def failing(key: str, condition: str) -> pa.StringArray:
        return ids.filter(pc.invert(compute(key, condition, "flag").fill_null(False)))

    return Catalogue(
        ids,
        titles,
        ineligible=failing("rules.eligible", rules.eligible) if rules.eligible else ids[:0],
        boost=_finite(compute("rules.boost", rules.boost, "number"), ids) if rules.boost else None,
        reserved=[
            ids.filter(numbers_of(ids, failing("rules.reserve.where", one.where)) < 0).unique()
            for one in rules.reserve
        ],
        matched={
            name: _read_match(table, rows, columns[f"rules.match.{name}"], ids, sources.values())
            for name in rules.match
        },
        attributes={
            name: read_attribute(job, name, table, rows, column, ids, titles)
            for name in own
            if (column := columns.get(f"attributes.{name}.column"))
        },
    )


def _collect(job: Job, table: OpenTable, columns: list[str]) -> tuple[pa.StringArray, pa.Table]:
    """The rows that have an item id, and those ids."""
    item = table.roles()["item"]
    rows, tally = table.collect(job.engine, [item, *columns])
    ids = cells.ids(rows[item])
    tally.kept -= ids.null_count
    tally.leave_out("no item id", ids.null_count)
    job.tallies[table.key] = tally
    if ids.null_count:
        ids, rows = ids.drop_null(), rows.filter(ids.is_valid())
    if not len(ids):
        raise InputError(f"{table.name} has no row with an item id. Check {table.key}.")
    if (
        folded(last := ids[-1].as_py()) in ("total", "totals", "grand total")
        and not table.table.query
    ):
        raise InputError(
            f"{table.name} ends with a row {last!r}, which looks like a spreadsheet's totals. "
            f'Remove it or, if it is an item, set {table.key}.query = "SELECT * FROM source".'
        )
    if len(ids) > MAX_ITEMS and (count := pc.count_distinct(ids).as_py()) > MAX_ITEMS:
        raise InputError(
            f"{table.name} has {count:,} items; the limit is {MAX_ITEMS:,}. Keep those that can be "
            f"recommended with {table.key}.query."
        )
    return ids, rows


def _compute(
    job: Job,
    table: OpenTable,
    rows: pa.Table,
    key: str,
    expression: str,
    result: expressions.Result,
) -> pa.Array:
    try:
        return expressions.evaluate(
            expression,
            rows,
            result,
            partial(job.engine.sql_on, key="It"),
            decimal=table.decimal,
            table=table.name,
            key=table.key,
        )
    except InputError as error:
        present = ", ".join(table.scan.schema.names[:30])
        raise InputError(f"{key}, on {table.name} with the columns {present}: {error}") from None


def _finite(boosts: pa.Array, ids: pa.StringArray) -> Array:
    numbers = boosts.fill_null(0).to_numpy()
    if len(odd := np.flatnonzero(~np.isfinite(numbers))):
        raise InputError(
            f"rules.boost is {numbers[odd[0]]} for the item {ids[odd[0]].as_py()!r}. Make it a "
            "number, or null for no boost."
        )
    return numbers


def _read_match(
    table: OpenTable,
    rows: pa.Table,
    column: str,
    ids: pa.StringArray,
    sources: Iterable[AttributeSource],
) -> Pairs:
    """Each cell, and its parts: by the separator of an attribute on the column, or a usual one."""
    same = [one for one in sources if not one.table and folded(one.column or "") == folded(column)]
    what, whole = f"{table.name}, column {column!r},", AttributeSource(column=column)
    places, values = values_of_column(rows[column], whole, None, what, table.key)
    usual = [mark for mark in _MATCH_SEPARATORS if pc.match_substring(values, mark).true_count]
    if separators := [one.separator for one in same if one.separator] + usual:
        split = AttributeSource(column=column, separator=separators[0])
        more_places, parts = values_of_column(rows[column], split, None, what, table.key)
        places, values = np.r_[places, more_places], pa.concat_arrays([values, parts])
    return Pairs(ids.take(places), values)


def _read_features(job: Job, key: str, features: FeatureTable) -> Pairs:
    table = job.open(key, features)
    columns = table.roles()
    rows, job.tallies[key] = table.collect(job.engine, list(columns.values()))
    plain = AttributeSource(column="value")
    (value_rows, values), (feature_rows, found) = (
        values_of_column(rows[columns[role]], plain, None, table.name, key)
        for role in ("value", "feature")
    )
    _, in_values, in_found = np.intersect1d(value_rows, feature_rows, return_indices=True)
    return Pairs(values.take(in_values), found.take(in_found))
