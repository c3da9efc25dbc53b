"""Reads the catalogue and the attributes' tables to the driver."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, expressions
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.opening import OpenTable
from adaptdiv_spark.items.columns import (
    AttributeSource,
    FeatureTable,
    Pairs,
    read_attribute,
    values_of_column,
)
from adaptdiv_spark.rules.registry import RULES
from adaptdiv_spark.users.grouping import Products

MAX_ITEMS = 5_000_000


@dataclass(frozen=True)
class Catalogue:
    """What the config's tables say of items. Without `[items]`, `ids` is None.

    The arrays have an entry for each row of the table, so an item may repeat.
    """

    ids: pa.StringArray | None = None
    """With `items.product`, these are the products."""
    titles: pa.StringArray | None = None
    products: Products | None = None
    product_type: pa.DataType | None = None
    columns: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    """Those that rules or the caller asked for, by the name that they used."""
    computed: dict[tuple[str, expressions.Result], pa.Array] = field(default_factory=dict)
    """The value of each expression of the rules of any arm or shelf."""
    attributes: dict[str, Pairs] = field(default_factory=dict)
    features: dict[str, Pairs] = field(default_factory=dict)

    @property
    def listed_ids(self) -> pa.StringArray:
        """Each row's own id, which with `items.product` is that of a variant."""
        return self.products.variants if self.products else self.ids


def read_catalogue(job: Job, columns: Sequence[str] = ()) -> Catalogue:
    """`columns` are read beside those that the config names."""
    catalogue = _read_items(job, columns) if job.config.items else Catalogue()
    for name, source in job.config.attribute_sources.items():
        if source.table and source.column:
            table = job.open(f"attributes.{name}.table", source.table, [source.column])
            [column] = table.find({f"attributes.{name}.column": source.column}).values()
            ids, rows = _collect(job, table, [column])
            ids = catalogue.products.of(ids) if catalogue.products else ids
            known = catalogue.titles and catalogue.titles.take(pc.index_in(ids, catalogue.ids))
            catalogue.attributes[name] = read_attribute(job, name, table, rows, column, ids, known)
        if source.features:
            key = f"attributes.{name}.features"
            catalogue.features[name] = _read_features(job, key, source.features)
    return catalogue


def _read_items(job: Job, further: Sequence[str]) -> Catalogue:
    config, items = job.config, job.config.items
    assert items is not None
    needs = [rule.columns(one) for one in (config, *config.variants.values()) for rule in RULES]
    sql = {expression: key for need in needs for key, expression in need.expressions.items()}
    asked = {name: key for need in needs for key, name in need.of_items.items()}
    asked |= {name: f"--columns {name}" for name in further}
    own = {name: one.column for name, one in config.attribute_sources.items() if not one.table}
    wanted = {f"attributes.{name}.column": column for name, column in own.items() if column}
    wanted |= {"items.product": items.product} if items.product else {}

    named = [name for text, _ in sql for name in expressions.names_in(text)]
    table = job.open("items", items, [*wanted.values(), *asked, *named])
    present = table.scan.schema.names
    title = items.title or next((n for n in present if folded(n) in ("title", "name")), None)
    columns = table.find(wanted | ({"items.title": title} if title else {}))
    spelt = {name: table.find({key: name})[key] for name, key in asked.items()}
    tested = [name for text, _ in sql for name in expressions.columns_in(text, present)]
    ids, rows = _collect(job, table, [*columns.values(), *spelt.values(), *tested])

    products = product_type = None
    if items.product:
        products = _products(table, ids, rows[columns["items.product"]])
        product_type = rows[columns["items.product"]].type
        # Whoever takes a product's title from its first row gets that of its own row, if any.
        order = np.argsort(np.asarray(pc.not_equal(*products)), kind="stable")
        products, rows = Products(*(one.take(order) for one in products)), rows.take(order)
        ids = products.products
    titles = rows[columns["items.title"]].cast(pa.string()).combine_chunks() if title else None
    computed = {one: _compute(job, table, rows, key, *one) for one, key in sql.items()}
    return Catalogue(
        ids,
        titles,
        products,
        product_type,
        columns={name: rows[column] for name, column in spelt.items()},
        computed=computed,
        attributes={
            name: read_attribute(job, name, table, rows, column, ids, titles)
            for name in own
            if (column := columns.get(f"attributes.{name}.column"))
        },
    )


def _products(table: OpenTable, ids: pa.StringArray, column: pa.ChunkedArray) -> Products:
    """An item that names no product in any of its rows is a product itself."""
    if not (cells.is_id(column.type) or column.null_count == len(column)):
        raise InputError(
            f"{table.name}: the column of items.product holds {column.type}, and ids are text or "
            "integers. Cast it with items.query."
        )
    named = cells.ids(column.cast(pa.string()), table.table.missing)
    products = Products(ids.filter(named.is_valid()), named.drop_null()).of(ids)
    if len(odd := pc.indices_nonzero(pc.not_equal(named, products))):
        item, first, second = (one[odd[0].as_py()].as_py() for one in (ids, products, named))
        raise InputError(
            f"{table.name} puts the item {item!r} in two products, {first!r} and {second!r}. "
            "Check items.product, or keep one row with items.query."
        )
    return Products(ids, products)


def _collect(job: Job, table: OpenTable, columns: list[str]) -> tuple[pa.StringArray, pa.Table]:
    """The rows that have an item id, and those ids."""
    item = table.roles()["item"]
    rows, tally = table.collect(job.engine, [item, *columns])
    ids = cells.ids(rows[item], table.table.missing)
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
    # Today is the day of `as_of`, which is written on the log's clock.
    has_zone = "time_zone" in table.table.model_fields_set
    try:
        return expressions.evaluate(
            expression,
            rows,
            result,
            partial(job.engine.sql_on, key="It"),
            now=job.now,
            zone=(table.table if has_zone else job.config.interactions).time_zone,
            decimal=table.decimal,
            table=table.name,
            key=table.key,
        )
    except InputError as error:
        present = ", ".join(table.scan.schema.names[:30])
        raise InputError(f"{key}, on {table.name} with the columns {present}: {error}") from None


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
