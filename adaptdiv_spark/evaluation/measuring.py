"""One pass that makes several lists for every user and sums up their metrics."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.evaluation import given_lists
from adaptdiv_spark.exposure.solver import AFTER, BEFORE, settle
from adaptdiv_spark.lists.planning import USER_BATCH_PARTS, served_users, user_batch_of
from adaptdiv_spark.lists.summary import Sample, samples_of
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch
from adaptdiv_spark.metrics.results import Results, Sums
from adaptdiv_spark.rerank.greedy import Lists
from adaptdiv_spark.rerank.reranker import Plan, Reranker
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.rows import Rows

LISTS_AT_ONCE = 2**18

Samples = dict[int, list[Sample]]
"""By an entry's first column, some users' lists in that column and the next."""


class Entry(NamedTuple):
    """One model's candidates, and a column of results for each setting."""

    plan: Plan
    settings: SettingArrays | None
    """None for the blocks' own `lists`."""
    columns: Sequence[str]


class Measurement(NamedTuple):
    results: Results
    samples: Samples


class _Shared(NamedTuple):
    entries: Sequence[Entry]
    names: Sequence[str]
    pairs: Sequence[tuple[int, int]]
    item_stats: ItemStats
    item_ids: pa.StringArray
    all_ids: pa.StringArray


def metric_names(config: Config, eild: bool) -> list[str]:
    """Every metric that the config gives a meaning. Raises if one of the user's own is absent."""
    has = {None: True, "attributes": bool(config.attribute_sources), "embeddings": eild}
    wanted, tune = config.evaluate, config.tune
    keys = [*metrics.METRICS, *wanted.metrics, *wanted.choose_by, tune.accuracy, tune.diversity]
    keys = [key for key in dict.fromkeys(keys) if has[metrics.find(key).needs]]
    accuracy = [key for key in keys if metrics.find(key).of == "hits"]
    cutoffs = sorted(k for k in set(wanted.cutoffs) if k < config.rerank.count)
    shorter = [f"{key}@{cutoff}" for key in accuracy for cutoff in cutoffs]
    return list(dict.fromkeys([*accuracy, *shorter, *keys]))


def measure(
    dataset: Dataset,
    entries: Sequence[Entry],
    names: Sequence[str],
    pairs: Sequence[tuple[int, int]] = (),
) -> Measurement:
    """The named metrics of every column, with a paired test for each pair of columns.

    The entries' plans have the same attributes, and the same length of list.
    """
    item_stats, job = item_stats_of(dataset, entries[0].plan, names), dataset.job
    ids = (dataset.item_ids, given_lists.all_item_ids(dataset))
    with job.stage("measure"):
        blocks = dataset.blocks.only("ids", "test", "lists", *USER_BATCH_PARTS)
        sums, samples = blocks.sum(_measure_block, _Shared(entries, names, pairs, item_stats, *ids))
    columns = [name for entry in entries for name in entry.columns]
    attributes = list(job.config.attribute_sources)
    return Measurement(Results(columns, names, attributes, item_stats, sums), samples)


def measure_settled(
    dataset: Dataset, plan: Plan, config: Config, columns: Sequence[str], names: Sequence[str]
) -> tuple[Entry, Measurement]:
    """The candidates' own order, and the lists that a run of the config would publish."""

    def make(settings: SettingArrays) -> tuple[Measurement, Array, int]:
        measured = measure(dataset, [Entry(plan, settings, columns)], names, [(AFTER, BEFORE)])
        sums = measured.results.sums
        return measured, sums.exposure, sums.lists[AFTER]

    settings, measured = settle(dataset, plan, config, make)
    return Entry(plan, settings, columns), measured


def item_stats_of(dataset: Dataset, plan: Plan, names: Sequence[str]) -> ItemStats:
    embeds = any(metrics.find(name).needs == "embeddings" for name in names)
    others = (0, len(given_lists.all_item_ids(dataset)) - dataset.items)
    return ItemStats(
        length=plan.rerank.count,
        attributes=plan.attributes,
        in_catalogue=np.pad(dataset.in_catalogue, others),
        popularity=np.pad(dataset.counts.weighted * dataset.in_catalogue, others),
        vectors=np.pad(dataset.embeddings(), (others, (0, 0))) if embeds else None,
        eild_discount=dataset.job.config.evaluate.eild_discount,
    )


def relevant_of(block: Block, item_ids: pa.StringArray) -> Rows:
    """Items that no list can hold stay, under one further number: they count against recall."""
    numbers = numbers_of(block.test.item_ids, item_ids)
    return block.test.rows.renumbered(np.where(numbers < 0, len(item_ids), numbers))


def list_batch_of(
    item_stats: ItemStats, reranker: Reranker, made: Sequence[Lists], relevant: Rows
) -> ListBatch:
    parts = [(lists.items, lists.sizes, lists.ild(reranker.entropy.shape[1])) for lists in made]
    items, sizes, ild = parts[0] if len(made) == 1 else map(np.hstack, zip(*parts, strict=True))
    return ListBatch(item_stats, items, sizes, ild, reranker.profiles, relevant)


def _measure_block(block: Block, shared: _Shared) -> tuple[Sums, Samples] | None:
    return reduce(add, _measure_in_turns(block, shared), None)


def _measure_in_turns(block: Block, shared: _Shared) -> Iterator[tuple[Sums, Samples]]:
    served, relevant = served_users(block), relevant_of(block, shared.all_ids)
    at_once = max(LISTS_AT_ONCE // sum(len(entry.columns) for entry in shared.entries), 1)
    for first in range(0, len(served), at_once):
        users = served[first : first + at_once]
        batch, made = user_batch_of(block, shared.item_ids, users), []
        for plan, settings, _ in shared.entries:
            reranker = Reranker(plan, batch)
            if settings is None:
                assert block.lists
                ranked = block.lists.numbered_as(shared.all_ids).take(users)
                made.append(given_lists.as_lists(ranked, plan))
            else:
                made.append(reranker.lists(settings))
        lists = list_batch_of(shared.item_stats, reranker, made, relevant.take(users))
        cold: Array = batch.users.history.lengths == 0
        sums = Sums.of(lists, shared.names, shared.pairs, cold, reranker.quadrants)
        samples, column = {}, 0
        for entry in shared.entries:
            if not first and len(entry.columns) > 1:
                both = lists.lists[:, column : column + 2]
                samples[column] = samples_of(reranker, both, block.ids.take(users))
            column += len(entry.columns)
        yield sums, samples
