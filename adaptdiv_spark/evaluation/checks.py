"""Finds inputs on which accuracy would mislead.

These are test items that no list could hold, files whose maker has seen the test items, and given
lists that repeat an item or match nothing.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import BATCH_FIELDS, BatchReader, Block
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.measuring import all_item_ids, relevant_of, users_to_test
from adaptdiv_spark.rules.eligible import eligible_items
from adaptdiv_spark.rules.registry import BARS
from adaptdiv_spark.rules.rule import MetEarlier
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.rows import Rows

_WORTH_A_NOTE = 0.01
_HITS_BY_CHANCE = 5
"""Where items drawn at random would hit so often, hitting none is no bad luck: e^-5 is 0.7%."""
_CAUSES = {
    "catalogue": "are outside the catalogue (items), or without one are new to the log",
    "eligible": "fail rules.eligible",
    "barred": "were disliked, or are in rules.blocked",
    "exclude": 'are in the user\'s history (to recommend again, set candidates.exclude = "none")',
    "among": "are outside the user's history (candidates.among)",
}


class Reach(NamedTuple):
    """Counts of relevant pairs of user and item."""

    relevant: int
    out_of_reach: dict[str, int]
    """By the first of `_CAUSES` that applies."""
    in_file: int
    """Those among the candidates of a file, or in given lists."""
    by_chance: float
    """What `in_file` would be if as many items were drawn at random."""


class _Shared(NamedTuple):
    read: BatchReader
    all_ids: pa.StringArray
    in_catalogue: Array
    eligible: Array
    only_history: bool


def check_reach(dataset: TrainingPart, config: Config) -> None:
    """Note the share of test items that no list of the config can hold, with the causes.

    Raises if candidates or lists from a file avoid the test items, as they do when their maker
    has seen them. `config` is the job's, or that of one of its shelves.
    """
    job, all_ids, read = dataset.job, all_item_ids(dataset), dataset.batch_reader(config)
    masks = (dataset.in_catalogue, eligible_items(dataset, config))
    in_catalogue, eligible = (np.pad(mask, (0, len(all_ids) + 1 - dataset.items)) for mask in masks)
    shared = _Shared(read, all_ids, in_catalogue, eligible, config.candidates.among == "history")
    reach: Reach = dataset.blocks.only("test", "lists", *BATCH_FIELDS).sum(_reach, shared)
    if key := "evaluate.lists" if config.evaluate.lists else read.tables.get("candidates"):
        _check_unseen(dataset, job.tables[key].name, reach)
    share = sum(reach.out_of_reach.values()) / reach.relevant
    # A shelf is meant to hold only some of the items.
    if share >= _WORTH_A_NOTE and not (config.evaluate.lists or job.config.shelves):
        causes = [f"{n:,} {_CAUSES[cause]}" for cause, n in reach.out_of_reach.items() if n]
        job.notes.append(
            f"No list could hold {share:.0%} of the {reach.relevant:,} test items, which count as "
            f"misses: {'; '.join(causes)}."
        )


def _check_unseen(dataset: TrainingPart, name: str, reach: Reach) -> None:
    cause = (
        "A model that was trained on the whole log leaves out what users have, test items "
        "included. Train it on the training part alone, and give the rest as split.test_path."
    )
    finding = f"{name} has none of its users' test items."
    if not reach.in_file and reach.by_chance >= _HITS_BY_CHANCE:
        raise InputError(f"{finding} Chance alone would give {reach.by_chance:,.0f}. {cause}")
    if not reach.in_file:
        dataset.job.notes.append(f"{finding} {cause}")
    elif dataset.cut.method != "file":
        dataset.job.notes.append(
            f"The test part was cut from the log. Accuracy is right only if {name} was made "
            "without those rows, which split.test_path makes sure of."
        )


def _reach(block: Block, shared: _Shared) -> Reach:
    tested, batch = users_to_test(block), shared.read(block)
    relevant, history = relevant_of(block, shared.all_ids).take(tested), batch.users.history

    def pairs_of(rows: Rows) -> Array:
        return rows.owners.astype(np.int64) * len(shared.eligible) + rows.items

    def among(*tables: Rows | None) -> Array:
        """For each relevant pair of user and item, whether any of the tables has it."""
        held = [pairs_of(rows.take(tested)) for rows in tables if rows]
        return np.isin(pairs_of(relevant), np.concatenate([[-1], *held]))

    excluded = {"all": history, "positive": history.where(history.positive), "none": None}
    marks = {
        "catalogue": ~shared.in_catalogue[relevant.items],
        "eligible": ~shared.eligible[relevant.items],
        "exclude": among(excluded[shared.read.exclude], MetEarlier().barred(batch)),
        "barred": among(*(rule.barred(batch) for rule in BARS)),
        "among": ~among(history) & shared.only_history,
    }
    causes, within = {}, np.ones(len(relevant.items), bool)
    for cause, marked in marks.items():
        causes[cause] = int(np.sum(within & marked))
        within &= ~marked
    given = block.lists.numbered_as(shared.all_ids) if block.lists else batch.candidates
    drawn = given.lengths[tested][relevant.owners[within]].sum() if given else 0
    return Reach(len(within), causes, int(among(given).sum()), drawn / shared.in_catalogue.sum())


def check_lists(dataset: TrainingPart) -> None:
    """Refuse lists that repeat an item, or that have no item of the log."""
    name = dataset.job.tables["evaluate.lists"].name
    repeats, tested_items = dataset.blocks.only("ids", "lists", "test").sum(
        _repeats_and_tested, None
    )
    items = dataset.job.config.items
    if repeats and not (items and items.product):  # two sizes of a product count once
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


def _repeats_and_tested(block: Block, _: None) -> tuple[list[tuple[str, str]], int]:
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
