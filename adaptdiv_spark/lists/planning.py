"""Puts together the item side that every block is re-ranked with."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.settings import MAX_CANDIDATES
from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset, users_of
from adaptdiv_spark.dataset.saved_counts import RecalledDataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.exposure.prices import depth_for
from adaptdiv_spark.items.attributes import Attributes, lay_out
from adaptdiv_spark.items.building import attributes_of
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.rerank.gains import ItemSide
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
from adaptdiv_spark.rules.building import reserves_of, rules_of
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Population, profiles_of

MAX_BROADCAST_BYTES = 2**30
USER_BATCH_PARTS = (
    "keys",
    "history",
    "disliked",
    "candidates",
    "blocked",
    "users",
    "ignored",
    "traits",
)
"""The fields of a block that `served_users` and `user_batch_of` read."""
PLACES_AT_ONCE = 2**20
"""The most users x list length that one reranker is given."""


def make_plan(dataset: Dataset, trained: TrainedModel | None, config: Config | None = None) -> Plan:
    """Lay out the attributes and, in one pass over the blocks, find the medians."""
    job, config = dataset.job, config or dataset.job.config
    if trained and trained.embeddings is not None:
        dataset.adopt_embeddings(trained.embeddings, trained.item_ids)
    with job.stage("attributes"):
        attributes = lay_out(attributes_of(dataset, config), dataset.items, config.seed)
    plan = Plan(
        rerank=config.rerank,
        depth=_depth(config),
        exclude=config.candidates.exclude or dataset.inputs.exclude,
        only_history=config.candidates.among == "history",
        half_life=config.candidates.half_life,
        seed=config.seed,
        model=_place(trained, dataset) if trained else None,
        attributes=attributes,
        item_side=_item_side(dataset, config, attributes),
        population=_population_of(dataset, attributes, config.rerank.min_profile),
        in_catalogue=dataset.in_catalogue,
        eligible=dataset.eligible,
        popularity=dataset.counts.positive,
        rules=rules_of(dataset, config),
        reserves=reserves_of(dataset, config),
    )
    _check_size(plan)
    return plan


def with_config(plan: Plan, dataset: Dataset, config: Config) -> Plan:
    """The plan for a config that differs in `rerank`, `exposure` and `fatigue`."""
    population, shortest = plan.population, config.rerank.min_profile
    if shortest != population.min_profile:
        population = _population_of(dataset, plan.attributes, shortest)
    return replace(
        plan,
        rerank=config.rerank,
        depth=_depth(config),
        population=population,
        rules=rules_of(dataset, config),
    )


def user_batch_of(block: Block, item_ids: pa.StringArray, users: Array) -> UserBatch:
    """The block's users at the given places, which ascend."""
    parts = (block.candidates, block.blocked, block.disliked, block.ignored)
    candidates, blocked, disliked, ignored = (p.numbered_as(item_ids) if p else None for p in parts)
    everyone = UserBatch(
        users_of(block, item_ids), candidates, blocked, disliked, ignored, block.traits
    )
    return everyone if len(users) == len(block.keys) else everyone.take(users)


def served_users(block: Block, plan: Plan | None = None) -> Array:
    """The places of the users who get a list: those of `[users]`, or else all with any row.

    With the plan of an arm, only those in the arm.
    """
    parts = [block.users] if block.users else filter(None, (block.history, block.candidates))
    served = np.flatnonzero(np.sum([part.rows.lengths for part in parts], axis=0))
    return served[plan.serves(block.keys[served])] if plan and plan.serves else served


def rerankers_of(
    block: Block, plans: Iterable[Plan], item_ids: pa.StringArray
) -> Iterator[tuple[int, Array, Reranker]]:
    """The served users, a bounded number at a time: their plan's number, places and reranker.

    Each plan comes at least once, if need be with no users.
    """
    everyone = user_batch_of(block, item_ids, np.arange(len(block.keys)))
    for number, plan in enumerate(plans):
        served = served_users(block, plan)
        for users in np.array_split(served, len(served) * plan.rerank.count // PLACES_AT_ONCE + 1):
            batch = everyone if len(users) == len(block.keys) else everyone.take(users)
            yield number, users, Reranker(plan, batch)


def _depth(config: Config) -> int:
    deep_enough = min(depth_for(config.exposure, config.rerank.count), MAX_CANDIDATES)
    return max(config.candidates.count, deep_enough)


def _population_of(dataset: Dataset, attributes: Attributes, shortest: int) -> Population:
    if isinstance(dataset, RecalledDataset):
        return dataset.population(shortest, len(attributes.starts))
    with dataset.job.stage("profile"):
        return dataset.sum(_population, (attributes, dataset.in_catalogue, shortest))


def _population(users: Users, shared: tuple[Attributes, Array, int]) -> Population:
    attributes, in_catalogue, min_profile = shared
    return Population.of(profiles_of(users.history, in_catalogue), attributes, min_profile)


def _item_side(dataset: Dataset, config: Config, attributes: Attributes) -> ItemSide:
    sources = config.attribute_sources
    importance = np.array([source.importance for source in sources.values()], float)
    caps = [config.rules.max_per_value.get(name, 0) for name in sources]
    profiles = dataset.counts.weighted * dataset.in_catalogue
    return ItemSide.of(attributes, profiles, importance, caps, dataset.item_keys)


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
