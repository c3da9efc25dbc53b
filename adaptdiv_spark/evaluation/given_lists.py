"""Somebody else's finished lists: checked, cut to length, and laid out as the job's own are."""

from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import places_of
from adaptdiv_spark.config import Config, load_config
from adaptdiv_spark.config.loading import tree_of
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.metrics.list_batch import variety_of
from adaptdiv_spark.rerank.greedy import Lists
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.rows import Rows


def only_measuring(config: Config, rerank: dict[str, Any]) -> Config:
    """For a job that recommends nothing: no model or rule may cost it time or an extra."""
    tree = tree_of(config)
    for section in ("rules", "fatigue", "exposure", "experiment"):
        tree.pop(section, None)
    kept = {"exclude": config.candidates.exclude, "among": config.candidates.among}
    tree["candidates"] = {"model": "popularity", "count": rerank["count"], **kept}
    tree["rerank"] = {"min_profile": config.rerank.min_profile, **rerank}
    return load_config(tree)


def check_lists(dataset: Dataset) -> None:
    """Refuse lists that repeat an item, or that have no item of the log."""
    name = dataset.job.tables["evaluate.lists"].name
    repeats, tested_items = dataset.blocks.only("ids", "lists", "test").sum(_findings, None)
    if repeats:
        user, item = repeats[0]
        raise InputError(
            f"{name} has the item {item!r} twice in the list of user {user!r}. Keep one row for "
            "each user and item."
        )
    ids = dataset.table_counts["lists"].items.ids
    if not tested_items and (numbers_of(ids, dataset.item_ids) < 0).all():
        raise InputError(
            f"No item id of {name} is in the log. It has ids such as {ids[:3].to_pylist()}, the "
            f"log {dataset.item_ids[:3].to_pylist()}. Check evaluate.lists.item, or make the ids "
            "alike with a query."
        )


def all_item_ids(dataset: Dataset) -> pa.StringArray:
    """The dataset's items, and after them those that only the given lists have."""
    if "lists" not in dataset.table_counts:
        return dataset.item_ids
    listed = dataset.table_counts["lists"].items.ids
    others = listed.filter(numbers_of(listed, dataset.item_ids) < 0)
    return pa.concat_arrays([dataset.item_ids, others.sort()])


def as_lists(ranked: Rows, plan: Plan) -> Lists:
    """Rows whose values are ranks, as the lists of one setting."""
    ranked, length = ranked.sorted_by(ranked.values), plan.rerank.count
    ranked = ranked.where(places_of(ranked.starts) < length)
    lists = Lists.empty(ranked.users, 1, length)
    lists.items[ranked.owners, 0, places_of(ranked.starts)] = ranked.items
    lists.sizes[:, 0] = ranked.lengths
    pairs = ranked.lengths * (ranked.lengths - 1) / 2
    lists.similarity[:, 0] = np.nansum(1 - variety_of(ranked, plan.attributes), axis=1) * pairs
    return lists


def _findings(block: Block, _: None) -> tuple[list[tuple[str, str]], int]:
    """A user and item that the lists repeat, if any, and how many of their items are tested."""
    lists, test = block.lists, block.test
    assert lists
    repeats = [
        (
            block.ids[lists.rows.owners[row]].as_py(),
            lists.item_ids[lists.rows.items[row]].as_py(),
        )
        for row in np.flatnonzero(~lists.rows.first_of_repeats())[:1]
    ]
    items = np.count_nonzero(numbers_of(lists.item_ids, test.item_ids) >= 0)
    return repeats, int(items)
