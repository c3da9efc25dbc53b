"""The config's attributes, from the catalogue's columns and from embeddings."""

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.items import kinds
from adaptdiv_spark.items.attributes import Attribute
from adaptdiv_spark.items.columns import AttributeSource, Pairs
from adaptdiv_spark.items.kinds import Count, cluster, leaders, membership, reduced, unit_rows
from adaptdiv_spark.users.grouping import numbers_of

_VALUES_A_NAME = 2
_FEW = 0.05
_ENOUGH_ITEMS = 20
"""Fewer may be all alike, or all different, by chance."""


def attributes_of(dataset: Dataset, config: Config) -> list[Attribute]:
    """In the order of `config.attribute_sources`."""
    return [
        _attribute(dataset, name, source, config.seed)._replace(keys=dataset.item_keys)
        for name, source in config.attribute_sources.items()
    ]


def check_attributes(dataset: Dataset, config: Config) -> None:
    """Stop where an attribute makes all items alike, or hardly any two: lists cannot vary on it."""
    variants = config.variants.values()
    capped = {name for own in variants for name in own.rules.max_per_value}
    varies = any(own.rerank.method != "none" for own in variants)
    for name, (holds, values) in dataset.attribute_values.items():
        source, holders = config.attributes[name], holds.getnnz(axis=0)
        having = np.count_nonzero(holds.getnnz(axis=1))
        if not (varies and source.importance and having) or name in capped:
            continue
        by_values = dataset.inputs.catalogue.attributes[name].vectors is None
        sharing = np.count_nonzero(holds @ (holders > 1))
        if (holders == having).all() and (by_values or not source.bucket):
            cause = f"every item that has a value has {values[0].as_py()[:40]!r}"
        elif by_values and not source.clusters and sharing < _FEW * having:
            cause = f"only {sharing:,} of {having:,} items share a value with another"
        else:
            continue
        message = (
            f"Lists cannot vary on attributes.{name}: in the column {source.column!r}, {cause}. "
            'Name another column, or say what it holds: separator = "|" for lists, kind = "text" '
            'for prose, kind = "number" or kind = "vector".'
        )
        if having >= _ENOUGH_ITEMS:
            raise InputError(message)
        dataset.job.notes.append(message)


def _attribute(dataset: Dataset, name: str, source: AttributeSource, seed: int) -> Attribute:
    if source.embedding:
        vectors = dataset.embeddings() * dataset.in_catalogue[:, None]
        # By their users, so that clusters divide what people meet, and a new item moves none.
        weights = dataset.counts.seen + 0.1
        units, labels, names = kinds.of_vectors(
            vectors, dataset.item_keys, dataset.titles, source.clusters, seed, weights
        )
        return Attribute(membership(labels), units, pa.array(names, pa.string()))
    holds, values = dataset.attribute_values[name]
    pairs = dataset.inputs.catalogue.attributes[name]
    if pairs.vectors is not None:
        return Attribute(holds, _vectors_by_item(dataset, pairs), values)
    if source.clusters:
        return _clustered(dataset, name, source.clusters, seed)
    return Attribute(holds, names=values)


def _vectors_by_item(dataset: Dataset, pairs: Pairs) -> Array:
    """An item with several rows points in their mean direction."""
    items = numbers_of(pairs.owners, dataset.item_ids)
    rows = np.flatnonzero((items >= 0) & dataset.in_catalogue[items])
    cells = (np.ones(len(rows), np.float32), (items[rows], rows))
    return unit_rows(sparse.csr_matrix(cells, (dataset.items, len(items))) @ pairs.vectors)


def _clustered(dataset: Dataset, name: str, count: Count, seed: int) -> Attribute:
    """Each cluster is named by its commonest values. A value outside every cluster is dropped."""
    holds, values = dataset.attribute_values[name]
    features, keys = _describe_values(dataset, name), hash_ids(values)
    labels = cluster(reduced(lambda rows: features[rows], keys, seed), keys, count, seed)
    commonest = leaders(labels, holds.getnnz(axis=0), _VALUES_A_NAME)
    names = [f"like {', '.join(values.take(own).to_pylist())}" for own in commonest]
    return Attribute((holds @ membership(labels)).sign(), names=pa.array(names, pa.string()))


def _describe_values(dataset: Dataset, name: str) -> sparse.csr_matrix:
    """(values, features): from the attribute's own table, or from what else their items have."""
    holds, values = dataset.attribute_values[name]
    if name in dataset.inputs.catalogue.features:
        features = dataset.inputs.catalogue.features[name].matrix(values)[0]
        if not features.nnz:
            raise InputError(f"attributes.{name}.features describes none of its values. Check it.")
        return features
    others = [matrix for other, (matrix, _) in dataset.attribute_values.items() if other != name]
    of_items = sparse.hstack(others) if others else sparse.csr_matrix(dataset.embeddings())
    return (holds.T @ of_items).tocsr()
