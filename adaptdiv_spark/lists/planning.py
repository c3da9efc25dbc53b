"""Makes the plans that every block is re-ranked with, and fills a block's shelves by them."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.settings import MAX_CANDIDATES
from adaptdiv_spark.candidates.training import sourcing_of
from adaptdiv_spark.config.schema import Config, Variant
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.exposure import depth_for
from adaptdiv_spark.items.attributes import Attributes, lay_out
from adaptdiv_spark.items.building import attributes_of
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.rerank.gains import ItemSide
from adaptdiv_spark.rerank.lists import Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.rules.max_per_value import caps_of
from adaptdiv_spark.rules.registry import rules_of
from adaptdiv_spark.rules.reserve import reserves_of
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Histogram, Population, profiles_of
from adaptdiv_spark.users.rows import Rows

MAX_BROADCAST_BYTES = 2**30
_KINDS = ("values", "counts")
PLACES_AT_ONCE = 2**20
"""The most users x list length that one reranker is given."""

Models = Mapping[str, TrainedModel]
"""A run's models, by the names that `model_names` gives them."""


class Shelf(NamedTuple):
    """All that one shelf's lists are made with. A config without shelves has one such list."""

    plan: Plan
    settings: SettingArrays
    """The last row gives the lists that are served."""


def model_names(config: Config) -> dict[Variant, str]:
    """The folder of each variant's model within a run: "model" for the config's own, then
    "model-2" and so on. Variants share a model where its settings are equal. A file has none."""
    kinds, names = [(config.candidates.model, config.candidates.model_settings)], {}
    for variant, own in config.variants.items():
        if own.candidates.trainer:
            if (kind := (own.candidates.model, own.candidates.model_settings)) not in kinds:
                kinds.append(kind)
            names[variant] = f"model-{kinds.index(kind) + 1}" if kinds.index(kind) else "model"
    return names


def make_plans(dataset: Dataset, models: Models) -> dict[Variant, Plan]:
    """A plan for each shelf of each arm of the job's config. They share what they can."""
    config, plans = dataset.job.config, dict[Variant, Plan]()
    names, experiment = model_names(config), config.experiment
    for variant, own in config.variants.items():
        model = models[names[variant]] if variant in names else None
        plan = make_plan(dataset, model, own, like=next(iter(plans.values()), None))
        if experiment:
            serves = partial(_is_in_arm, experiment, variant.arm)
            plan = replace(plan, serves=serves, share=experiment.shares[variant.arm])
        plans[variant] = plan
    _check_size(plans)
    return plans


def make_plan(
    dataset: Dataset,
    trained: TrainedModel | None,
    config: Config | None = None,
    like: Plan | None = None,
) -> Plan:
    """Lay out the attributes and find the medians, or take them from a plan that is `like` it."""
    job, config = dataset.job, config or dataset.job.config
    if like:
        attributes = like.attributes
    else:
        if trained and trained.embeddings is not None:
            dataset.adopt_embeddings(trained.embeddings, trained.item_ids)
        with job.stage("attributes"):
            attributes = lay_out(attributes_of(dataset, config), dataset.items, config.seed)
    if like and like.population.min_profile == config.rerank.min_profile:
        population = like.population
    else:
        population = _population_of(dataset, attributes, config.rerank.min_profile)
    return Plan(
        rerank=config.rerank,
        depth=_depth(config),
        seed=config.seed,
        sourcing=sourcing_of(dataset, trained, config),
        attributes=attributes,
        item_side=_item_side(dataset, config, attributes),
        population=population,
        in_catalogue=dataset.in_catalogue,
        rules=rules_of(dataset, config),
        reserves=reserves_of(dataset, config),
        read=dataset.batch_reader(config),
    )


def user_batch_of(block: Block, plan: Plan, users: Array) -> UserBatch:
    """The block's users at the given places, which ascend."""
    assert plan.read
    everyone = plan.read(block)
    return everyone if len(users) == len(block.keys) else everyone.take(users)


def served_users(block: Block, plan: Plan | None = None) -> Array:
    """The places of the users who get a list. With the plan of an arm, only those in the arm."""
    served = block.served()
    return served[plan.serves(block.keys[served])] if plan and plan.serves else served


def batches_of(block: Block, plans: Sequence[Plan]) -> list[Array]:
    """The users of one arm, whose shelves have these plans, a bounded number at a time.

    There is at least one batch, if need be with no users.
    """
    served, length = served_users(block, plans[0]), sum(plan.rerank.count for plan in plans)
    return np.array_split(served, len(served) * length // PLACES_AT_ONCE + 1)


def fill_shelves(
    block: Block, users: Array, shelves: Sequence[Shelf], trace: bool = False
) -> list[tuple[BatchReranker, Lists]]:
    """These users' lists on each shelf in turn. No shelf repeats an item of an earlier one."""
    filled: list[tuple[BatchReranker, Lists]] = []
    for plan, settings in shelves:
        reranker = BatchReranker(plan, batch_after(filled, block, plan, users))
        filled.append((reranker, reranker.lists(settings, trace=trace)))
    return filled


def batch_after(
    filled: Sequence[tuple[BatchReranker, Lists]], block: Block, plan: Plan, users: Array
) -> UserBatch:
    """The users, for the shelf that follows those that `fill_shelves` has filled."""
    batch = user_batch_of(block, plan, users)
    if not filled:
        return batch
    served = np.hstack([lists.items[:, -1] for _, lists in filled])
    return replace(batch, taken=Rows.of_padded(served))


def _is_in_arm(experiment: Experiment, arm: str, keys: Array) -> Array:
    return experiment.arms_of(keys) == list(experiment.shares).index(arm)


def _depth(config: Config) -> int:
    deep_enough = min(depth_for(config.exposure, config.rerank.count), MAX_CANDIDATES)
    return max(config.candidates.count, deep_enough)


def _population_of(dataset: Dataset, attributes: Attributes, shortest: int) -> Population:
    """It is counted once for a dataset, and a run saves it with the dataset's other totals."""

    def count() -> dict[str, Array]:
        with dataset.job.stage("profile"):
            found = dataset.sum(_population, (attributes, dataset.in_catalogue, shortest))
        histograms = enumerate([found.lengths, *found.entropies])
        return {f"{kind} {n}": getattr(one, kind) for n, one in histograms for kind in _KINDS}

    arrays = dataset.totals(f"population {shortest}", count)
    lengths, *entropies = (
        Histogram(*(arrays[f"{kind} {n}"] for kind in _KINDS)) for n in range(len(arrays) // 2)
    )
    return Population(shortest, lengths, tuple(entropies))


def _population(users: Users, shared: tuple[Attributes, Array, int]) -> Population:
    attributes, in_catalogue, min_profile = shared
    return Population.of(profiles_of(users.history, in_catalogue), attributes, min_profile)


def _item_side(dataset: Dataset, config: Config, attributes: Attributes) -> ItemSide:
    sources = config.attribute_sources
    importance = np.array([source.importance for source in sources.values()], float)
    profiles = dataset.counts.weighted * dataset.in_catalogue
    return ItemSide.of(attributes, profiles, importance, caps_of(config), dataset.item_keys)


def _check_size(plans: Mapping[Variant, Plan]) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickle.dumps(plans, protocol=5, buffer_callback=buffers.append)  # copies no array
    size = sum(buffer.raw().nbytes for buffer in buffers)
    if size > MAX_BROADCAST_BYTES:
        raise InputError(
            f"The models and the attributes take {size / 2**30:.1f} GB, and every task holds a "
            f"copy; the limit is {MAX_BROADCAST_BYTES / 2**30:.0f} GB. Use fewer factors, items "
            "or attributes."
        )
