"""One pass that sums up what the users of each arm did after they got their lists."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.histories import with_history
from adaptdiv_spark.evaluation.given_lists import as_lists
from adaptdiv_spark.experiments.comparison import Activity, ArmSums
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.users.grouping import Part, empty_part, numbers_of
from adaptdiv_spark.users.history import cancel_disliked
from adaptdiv_spark.users.profiles import entropies, profiles_of
from adaptdiv_spark.users.rows import Rows


class Periods(NamedTuple):
    """(runs,) each, in seconds and ascending: when each run's lists were live."""

    starts: Array
    ends: Array

    def run_at(self, times: Array) -> Array:
        """-1 where none was live."""
        runs = np.searchsorted(self.starts, times, "right") - 1
        return np.where(times < self.ends[runs], runs, -1)


class _Shared(NamedTuple):
    plan: Plan
    item_ids: pa.StringArray
    experiment: Experiment
    periods: Periods


def cut_at_start(block: Block, config: Config, periods: Periods, earliest: float) -> Block:
    """The history is of the rows from `earliest` up to the experiment.

    `test` gets the positive rows of its periods, from each user's first list on. Of a user with no
    such row, `shown` keeps only that list.
    """
    log, listed = block.log.rows, block.shown or empty_part(len(block.keys))
    times, shown = _times(log), listed.rows
    before = log.where((earliest <= times) & (times < periods.starts[0]))
    first_runs, served = np.full(log.users, len(periods.starts)), shown.lengths > 0
    first_runs[served] = np.minimum.reduceat(shown.values, shown.starts[:-1][served])
    runs = periods.run_at(times)
    later = log.where(runs >= first_runs[log.owners])
    if later.disliked is not None:
        later = replace(cancel_disliked(later, later.disliked), disliked=None)
    liked = later.where(later.positive)
    needed = (liked.lengths > 0)[shown.owners] | (shown.values == first_runs[shown.owners])
    block = replace(
        block,
        log=Part(block.log.item_ids, before),
        test=Part(block.log.item_ids, liked),
        shown=Part(listed.item_ids, shown.where(needed)),
        split_rows=(len(before.items), int(np.sum(runs >= 0))),
    )
    return with_history(block, config.interactions.repeats, config.needs_embeddings)


def sum_arms(dataset: Dataset, experiment: Experiment, periods: Periods) -> ArmSums:
    """The blocks were cut by `cut_at_start`, and their `shown` has the runs' lists."""
    shared = _Shared(make_plan(dataset, None), dataset.item_ids, experiment, periods)
    with dataset.job.stage("measure"):
        return dataset.blocks.only("keys", "history", "test", "shown").sum(_sum_block, shared)


def _sum_block(block: Block, shared: _Shared) -> ArmSums | None:
    plan, item_ids, experiment, periods = shared
    if not (block.shown and len(served := np.flatnonzero(block.shown.rows.lengths))):
        return None
    shown, liked = block.shown.rows.take(served), block.test.rows.take(served)
    listed_ids = block.shown.item_ids

    def keys(rows: Rows, runs: Array, items: Array) -> Array:
        """One number for each user, run and item. An item that no list has is -1."""
        user_runs = rows.owners.astype(np.int64) * len(periods.starts) + runs
        return user_runs * (len(listed_ids) + 1) + items

    items = numbers_of(block.test.item_ids, listed_ids)[liked.items]
    wanted = keys(liked, periods.run_at(_times(liked)), items)
    active = shown.where(np.repeat(liked.lengths > 0, shown.lengths))
    was_listed = np.isin(wanted, keys(active, active.values, active.items))
    chosen = Part(block.test.item_ids, liked).numbered_as(item_ids)
    did = Activity(liked.lengths, liked.where(was_listed).lengths, _variety(chosen, plan))

    history = block.history.numbered_as(item_ids).take(served)
    profiles = profiles_of(history, plan.in_catalogue)
    quadrants = plan.population.quadrants(profiles.lengths, entropies(profiles, plan.attributes))
    arms = experiment.arms_of(block.keys[served])
    return ArmSums.of(did, arms, len(experiment.arms), history.lengths == 0, quadrants)


def _variety(chosen: Rows, plan: Plan) -> Array:
    """The ILD of each user's latest distinct catalogue items, as many as the plan's lists hold."""
    chosen = chosen.where(plan.in_catalogue[chosen.items])
    latest = chosen.with_values(_times(chosen)).highest_of_repeats()
    lists = as_lists(latest.with_values(-latest.values), plan)
    return lists.ild(len(plan.attributes.starts))[:, 0]


def _times(rows: Rows) -> Array:
    return np.empty(0) if rows.times is None else rows.times
