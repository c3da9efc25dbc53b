"""An attribute of any kind, from its column."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.io.opening import OpenTable
from adaptdiv_spark.items import columns as read
from adaptdiv_spark.items import kinds
from adaptdiv_spark.users.grouping import numbers_of

MAX_VALUES = 2_000_000


class Pairs(NamedTuple):
    """Items and their values, or values and their features: one entry a pair."""

    owners: pa.StringArray
    values: pa.StringArray
    vectors: Array | None = None
    """(pairs, dimensions), of a number, vector or text."""

    def matrix(self, owners: pa.StringArray) -> tuple[sparse.csr_matrix, pa.StringArray]:
        """A 0/1 matrix with a row for each of `owners`, and its columns' values in text order."""
        rows = numbers_of(self.owners, owners)
        values = self.values.filter(rows >= 0)
        distinct = values.unique().sort()
        entries = (
            np.ones(len(values), np.float32),
            (rows[rows >= 0], numbers_of(values, distinct)),
        )
        return sparse.csr_matrix(entries, (len(owners), len(distinct))).sign(), distinct


def read_attribute(
    job: Job,
    name: str,
    table: OpenTable,
    rows: pa.Table,
    column: str,
    ids: pa.StringArray,
    titles: pa.StringArray | None,
) -> Pairs:
    """`ids` and `titles` are those of the rows."""
    source, seed = job.config.attributes[name], job.config.seed
    cells, what = rows[column], f"{table.name}, column {column!r},"
    kind = read.kind_of_column(cells, source, table.decimal, what, table.key)
    if kind == "values":
        places, found = read.values_of_column(cells, source, table.decimal, what, table.key)
    elif kind == "number":
        places, found = read.numbers_of_column(cells, source, table.decimal, what, table.key)
    elif kind == "vector":
        places, found = read.vectors_of_column(cells, source, ids, what, table.key)
    else:
        places, found = read.texts_of_column(cells, source, what, table.key)

    def titles_of(some: Array) -> list[str]:
        own = ids.take(places[some])
        return (own if titles is None else pc.coalesce(titles.take(places[some]), own)).to_pylist()

    owners = ids.take(places)
    if kind == "values" or not len(owners):
        pairs = Pairs(owners, found if len(owners) else owners)
    elif kind == "number":
        pairs = _pairs(owners, kinds.of_numbers(found, source.clusters))
        if source.bucket:
            pairs = pairs._replace(values=read.buckets_of(found, source.bucket))
    elif kind == "vector":
        keys = hash_ids(owners)
        pairs = _pairs(owners, kinds.of_vectors(found, keys, titles_of, source.clusters, seed))
    else:
        pairs = _pairs(owners, kinds.of_texts(found, hash_ids(owners), source.clusters, seed))
    if not 0 < (count := pc.count_distinct(pairs.values).as_py()) <= MAX_VALUES:
        raise InputError(
            f"{what} gives attributes.{name} {count:,} values; it must have 1 to "
            f"{MAX_VALUES:,}. Check its kind, pattern, separator and missing, or bucket it."
        )
    return pairs


def _pairs(owners: pa.StringArray, described: kinds.Described) -> Pairs:
    kept = described.labels >= 0
    values = pa.array(described.names, pa.string()).take(described.labels[kept])
    return Pairs(owners.filter(kept), values, described.vectors[kept])
