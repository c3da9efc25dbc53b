"""Puts together the item side that every block is re-ranked with."""

import pickle

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.config.candidates import MAX_CANDIDATES
from adaptdiv_spark.data.dataset import Dataset, users_of
from adaptdiv_spark.engine.spark.blocks import Block
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.items.attributes import Attribute, Attributes, lay_out
from adaptdiv_spark.items.clusters import cluster, merge_values
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.rerank.exposure import depth_for
from adaptdiv_spark.rerank.greedy import ItemSide
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
from adaptdiv_spark.rerank.sources import PlacedModel
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Population, profiles_of

MAX_BROADCAST_BYTES = 2**30
USER_BATCH_PARTS = ("keys", "history", "candidates", "blocked", "users")
"""The parts of a block that `reranker_of` reads."""

_EMBEDDING_CLUSTERS = 20


def make_plan(dataset: Dataset, trained: TrainedModel | None, config: Config | None = None) -> Plan:
    """Lay out the attributes and, in one pass over the blocks, find the medians."""
    job, config = dataset.job, config or dataset.job.config
    if trained and trained.embeddings is not None:
        dataset.adopt_embeddings(trained.embeddings, trained.item_ids)
    with job.stage("profile"):
        attributes = lay_out(_attributes(dataset, config), dataset.items, config.seed)
        shared = (attributes, dataset.in_catalogue, config.rerank.min_profile)
        population = dataset.sum(_population, shared)
    deep_enough = min(depth_for(config.exposure, config.rerank.count), MAX_CANDIDATES)
    plan = Plan(
        rerank=config.rerank,
        depth=max(config.candidates.count, deep_enough),
        exclude=config.candidates.exclude or dataset.inputs.exclude,
        only_history=config.candidates.among == "history",
        half_life=config.candidates.half_life,
        seed=config.seed,
        model=_place(trained, dataset) if trained else None,
        attributes=attributes,
        item_side=_item_side(dataset, config, attributes),
        population=population,
        in_catalogue=dataset.in_catalogue,
        eligible=dataset.eligible,
        popularity=dataset.counts.positive,
    )
    _check_size(plan)
    return plan


def user_batch_of(block: Block, item_ids: pa.StringArray, users: Array) -> UserBatch:
    """The block's users at the given places, which ascend."""
    others = (
        block[name].numbered_as(item_ids) if name in block else None
        for name in ("candidates", "blocked")
    )
    everyone = UserBatch(users_of(block, item_ids), *others)
    return everyone if len(users) == len(block["keys"]) else everyone.take(users)


def served_users(block: Block) -> Array:
    """The places of the users who get a list: those of `[users]`, or else all with any row."""
    names = ["users"] if "users" in block else {"history", "candidates"}.intersection(block)
    return np.flatnonzero(np.sum([block[name].rows.lengths for name in names], axis=0))


def reranker_of(block: Block, plan: Plan, item_ids: pa.StringArray) -> tuple[Array, Reranker]:
    """The served users' places, and their reranker."""
    served = served_users(block)
    return served, Reranker(plan, user_batch_of(block, item_ids, served))


def _population(users: Users, shared: tuple[Attributes, Array, int]) -> Population:
    attributes, in_catalogue, min_profile = shared
    return Population.of(profiles_of(users.history, in_catalogue), attributes, min_profile)


def _attributes(dataset: Dataset, config: Config) -> list[Attribute]:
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


def _item_side(dataset: Dataset, config: Config, attributes: Attributes) -> ItemSide:
    sources = config.attribute_sources
    importance = np.array([source.importance for source in sources.values()], float)
    caps = [config.rules.max_per_value.get(name, 0) for name in sources]
    return ItemSide.of(attributes, dataset.counts.weighted * dataset.in_catalogue, importance, caps)


def _place(trained: TrainedModel, dataset: Dataset) -> PlacedModel:
    numbers = numbers_of(dataset.item_ids, trained.item_ids)
    if (numbers[dataset.counts.seen > 0] < 0).all():
        raise InputError(
            f"The model knows no item of {dataset.job.tables['interactions'].name}. It has ids "
            f"such as {trained.item_ids[:3].to_pylist()}, today's data "
            f"{dataset.item_ids[:3].to_pylist()}. Train again, or name another model."
        )
    return PlacedModel(trained.model, numbers, numbers_of(trained.item_ids, dataset.item_ids))


def _check_size(plan: Plan) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickle.dumps(plan, protocol=5, buffer_callback=buffers.append)  # lists the arrays, copies none
    size = sum(buffer.raw().nbytes for buffer in buffers)
    if size > MAX_BROADCAST_BYTES:
        raise InputError(
            f"The model and the attributes take {size / 2**30:.1f} GB, and every task holds a "
            f"copy; the limit is {MAX_BROADCAST_BYTES / 2**30:.0f} GB. Use fewer factors, items "
            "or attributes."
        )
