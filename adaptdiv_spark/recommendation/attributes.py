"""The config's attributes, from the catalogue's columns and from embeddings."""

from scipy import sparse

from adaptdiv_spark.config import Config
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.items.attributes import Attribute
from adaptdiv_spark.items.clusters import cluster, merge_values

_EMBEDDING_CLUSTERS = 20


def attributes_of(dataset: Dataset, config: Config) -> list[Attribute]:
    """In the order of `config.attribute_sources`."""
    attributes = []
    for name, source in config.attribute_sources.items():
        if source.embedding:
            vectors = dataset.embeddings() * dataset.in_catalogue[:, None]
            count = source.clusters or _EMBEDDING_CLUSTERS
            labels = cluster(sparse.csr_matrix(vectors), count, config.seed)
            holds = merge_values(sparse.identity(dataset.items, format="csr"), labels)
            attributes.append(Attribute(holds, vectors))
            continue
        holds = dataset.attribute_values[name][0]
        if source.clusters:
            labels = cluster(_describe_values(dataset, name), source.clusters, config.seed)
            holds = merge_values(holds, labels)
        attributes.append(Attribute(holds))
    return attributes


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
