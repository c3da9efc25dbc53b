"""Finds inputs on which accuracy would mislead.

These are test items that no list could hold, files whose maker has seen the test items, and given
lists that repeat an item or match nothing.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.users.grouping import Part, numbers_of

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
    item_ids: pa.StringArray
    in_catalogue: Array
    eligible: Array
    exclude: str
    only_history: bool


def check_reach(dataset: TrainingPart) -> None:
    """Note the share of test items that no list of the config can hold, with the causes.

    Raises if candidates or lists from a file avoid the test items, as they do when their maker
    has seen them.
    """
    job, only_history = dataset.job, dataset.job.config.candidates.among == "history"
    masks = (dataset.in_catalogue, dataset.eligible)
    exclude = job.config.candidates.exclude_for(dataset.inputs.exclude)
    shared = _Shared(dataset.item_ids, *masks, exclude, only_history)
    parts = ("users", "test", "history", "disliked", "blocked", "candidates", "lists")
    reach: Reach = dataset.blocks.only(*parts).sum(_reach, shared)
    if given := job.tables.get("evaluate.lists") or job.tables.get("candidates.file"):
        _check_unseen(dataset, given.name, reach)
    # A shelf is meant to hold only some of the items.
    share = sum(reach.out_of_reach.values()) / reach.relevant
    if share >= _WORTH_A_NOTE and not (job.config.evaluate.lists or job.config.shelves):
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
    assert block.users
    test, items = block.test, len(block.test.item_ids)
    tested = np.flatnonzero(block.users.rows.lengths * test.rows.lengths)
    relevant = test.rows.take(tested)
    numbers = numbers_of(test.item_ids, shared.item_ids)[relevant.items]
    pairs = relevant.owners.astype(np.int64) * items + relevant.items
    nothing = np.zeros(len(pairs), bool)

    def among(part: Part | None, only_positive: bool = False) -> Array:
        """For each relevant pair, whether the part has it. A part's pairs ascend."""
        if not part:
            return nothing
        rows = Part(part.item_ids, part.rows.take(tested)).numbered_as(test.item_ids)
        rows = rows.where(rows.positive) if only_positive else rows
        held = rows.owners.astype(np.int64) * items + rows.items
        return np.r_[held, -1][np.searchsorted(held, pairs)] == pairs

    marks = {
        "catalogue": ~np.r_[shared.in_catalogue, False][numbers],
        "eligible": ~shared.eligible[numbers],
        "barred": among(block.disliked) | among(block.blocked),
        "exclude": nothing
        if shared.exclude == "none"
        else among(block.history, shared.exclude == "positive"),
        "among": ~among(block.history) if shared.only_history else nothing,
    }
    causes, within = {}, ~nothing
    for cause, marked in marks.items():
        causes[cause] = int(np.sum(within & marked))
        within &= ~marked
    given = block.lists or block.candidates
    drawn = given.rows.lengths[tested][relevant.owners[within]].sum() if given else 0
    return Reach(len(numbers), causes, int(among(given).sum()), drawn / shared.in_catalogue.sum())


def check_lists(dataset: TrainingPart) -> None:
    """Refuse lists that repeat an item, or that have no item of the log."""
    name = dataset.job.tables["evaluate.lists"].name
    repeats, tested_items = dataset.blocks.only("ids", "lists", "test").sum(
        _repeats_and_tested, None
    )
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
