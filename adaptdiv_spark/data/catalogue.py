"""Reads the catalogue and the attributes' tables to the driver."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.attributes import AttributeSource, FeatureTable
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.data.tables import OpenTable
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading import cells
from adaptdiv_spark.reading.attribute_values import values_of_column
from adaptdiv_spark.reading.columns import folded
from adaptdiv_spark.users.grouping import numbers_of

MAX_ITEMS = 5_000_000
MAX_VALUES = 2_000_000


class Pairs(NamedTuple):
    """Items and their values, or values and their features: one entry a pair."""

    owners: pa.StringArray
    values: pa.StringArray

    def matrix(self, owners: pa.StringArray) -> tuple[sparse.csr_matrix, pa.StringArray]:
        """A 0/1 matrix with a row for each of `owners`, and its columns' values in text order."""
        rows = numbers_of(self.owners, owners)
        values = self.values.filter(rows >= 0)
        distinct = values.unique().sort()
        entries = (np.ones(len(values)), (rows[rows >= 0], numbers_of(values, distinct)))
        return sparse.csr_matrix(entries, (len(owners), len(distinct))).sign(), distinct


@dataclass(frozen=True)
class Catalogue:
    """What the config's tables say of items. Without `[items]`, `ids` is None."""

    ids: pa.StringArray | None
    """One entry for each row of the table, so an item may repeat."""
    titles: pa.StringArray | None
    ineligible: pa.StringArray
    attributes: dict[str, Pairs]
    features: dict[str, Pairs]


def read_catalogue(job: Job) -> Catalogue:
    config, sources = job.config, job.config.attribute_sources
    ids = titles = None
    ineligible = pa.array([], pa.string())
    attributes: dict[str, Pairs] = {}
    if items := config.items:
        own = {
            name: source for name, source in sources.items() if source.column and not source.table
        }
        table = job.open("items", items, [source.column or "" for source in own.values()])
        present = table.scan.schema.names
        title = next((name for name in present if folded(name) in ("title", "name")), None)
        title = table.find({"items.title": items.title})["items.title"] if items.title else title
        condition = config.rules.eligible or ""
        tested = [
            name for name in present if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", condition)
        ]
        ids, rows, attributes = _read_items(job, table, own, [*tested, *filter(None, [title])])
        titles = rows[title].cast(pa.string()).combine_chunks() if title else None
        if condition:
            ineligible = ids.filter(~_meets(job, table, rows, tested, condition))

    features = {}
    for name, source in sources.items():
        if source.table and source.column:
            table = job.open(f"attributes.{name}.table", source.table, [source.column])
            attributes |= _read_items(job, table, {name: source}, [])[2]
        if source.features:
            features[name] = _read_features(job, f"attributes.{name}.features", source.features)
    return Catalogue(ids, titles, ineligible, attributes, features)


def _read_items(
    job: Job, table: OpenTable, sources: dict[str, AttributeSource], others: list[str]
) -> tuple[pa.StringArray, pa.Table, dict[str, Pairs]]:
    item = table.roles()["item"]
    wanted = {f"attributes.{name}.column": source.column or "" for name, source in sources.items()}
    columns = table.find(wanted).values()
    rows, tally = table.collect(job.engine, [item, *columns, *others])
    ids = cells.ids(rows[item])
    tally.kept -= ids.null_count
    tally.leave_out("no item id", ids.null_count)
    job.tallies[table.key] = tally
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

    attributes = {}
    for (name, source), column in zip(sources.items(), columns, strict=True):
        what = f"{table.name}, column {column!r},"
        places, values = values_of_column(rows[column], source, table.decimal, what, table.key)
        if not 0 < (count := pc.count_distinct(values).as_py()) <= MAX_VALUES:
            raise InputError(
                f"{what} gives attributes.{name} {count:,} values; it must have 1 to "
                f"{MAX_VALUES:,}. Check its pattern, separator and missing, or bucket it."
            )
        attributes[name] = Pairs(ids.take(places), values)
    return ids, rows, attributes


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


def _meets(job: Job, table: OpenTable, rows: pa.Table, tested: list[str], condition: str) -> Array:
    """Which rows meet the condition. A null does not."""
    item = table.roles()["item"]
    columns = {name: rows[name] if name == item else _typed(rows[name], table) for name in tested}
    present = ", ".join(table.scan.schema.names)
    key = f"rules.eligible, on {table.name} with the columns {present}"
    typed = pa.table({"__row": np.arange(len(rows)), **columns})
    passing = job.engine.sql_on(typed, f"CAST(({condition}) AS boolean)", key)
    return passing.fill_null(False).to_numpy(zero_copy_only=False)


def _typed(column: pa.ChunkedArray, table: OpenTable) -> pa.Array | pa.ChunkedArray:
    """Text that holds only flags or numbers, as those, so that `price < 10` means what it says."""
    if not cells.is_text(column.type):
        return column
    values = cells.numbers(column, table.decimal, table.name, table.key)
    absent = np.isnan(values)
    if absent.sum() > column.null_count:
        return column
    written = {folded(text) for text in column.drop_null().unique()[:20].to_pylist()}
    is_flag = written <= set(cells.TRUTHS) or written in ({"1", "-1"}, {"-1"})
    return pa.array(values > 0 if is_flag else values, mask=absent)
