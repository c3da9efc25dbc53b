"""One pass that makes several lists for every user and sums up their metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array, places_of
from adaptdiv_spark.candidates import training
from adaptdiv_spark.candidates.settings import Candidates
from adaptdiv_spark.config import Config, load_config, tree_of
from adaptdiv_spark.dataset.block import BATCH_FIELDS, Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.exposure.solver import AFTER, BEFORE, Outcome, Solver
from adaptdiv_spark.hashing import uniform
from adaptdiv_spark.lists.planning import Shelf, batch_after, fill_shelves, make_plan
from adaptdiv_spark.lists.summary import Sample, samples_of
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch, variety_of
from adaptdiv_spark.metrics.results import Pair, Results, Sums
from adaptdiv_spark.rerank.lists import Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.history import decay
from adaptdiv_spark.users.rows import Rows

LISTS_AT_ONCE = 2**18
OWN_ITEMS = "own items"
"""The baseline that gives users what they have had most, and most lately."""
_OWN_ITEMS_HALF_LIFE_DAYS = 90


class Columns(NamedTuple):
    """One model's candidates, and a column of results for each setting."""

    plan: Plan
    settings: SettingArrays | None
    """None for the blocks' own `lists`."""
    names: Sequence[str]

    @classmethod
    def unranked(cls, plan: Plan, name: str) -> "Columns":
        """The candidates' own order, which needs no more of them than a list holds."""
        return cls(replace(plan, depth=plan.rerank.count), SettingArrays.of([None]), [name])


class Measurement(NamedTuple):
    results: Results
    samples: dict[int, list[Sample]]
    """By the first of a model's columns, some users' lists in that column and the next."""
    outcomes: dict[int, Outcome]
    """By the same, what the solver needs to know of the model's lists."""
    settings: SettingArrays | None = None
    budgets: Sequence[dict[str, Any]] = ()
    """From `measure_solved`: the solved settings, and `Solution.figures` for each."""


class _Shared(NamedTuple):
    columns: Sequence[Columns]
    names: Sequence[str]
    pairs: Sequence[Pair]
    baselines: range
    earlier: Sequence[Shelf]
    sample: float | None
    item_stats: ItemStats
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
    columns: Sequence[Columns],
    names: Sequence[str],
    pairs: Sequence[Pair] = (),
    baselines: Sequence[Columns] = (),
    earlier: Sequence[Shelf] = (),
    sample: float | None = None,
) -> Measurement:
    """The named metrics of every column, with a paired test for each pair of columns.

    All plans have the same attributes, and the same length of list. No list holds an item of
    its user's `earlier` shelves. With `sample`, only that share of the tested users get lists.
    """
    item_stats, job = item_stats_of(dataset, columns[0].plan, names), dataset.job
    titles = [name for one in (*columns, *baselines) for name in one.names]
    last = range(len(titles) - len(baselines), len(titles))
    shared = _Shared(
        [*columns, *baselines],
        names,
        pairs,
        last,
        earlier,
        sample,
        item_stats,
        all_item_ids(dataset),
    )
    with job.stage("measure"):
        blocks = dataset.blocks.only("ids", "test", "lists", *BATCH_FIELDS)
        sums, *by_model = blocks.sum(_measure_block, shared)
    attributes = list(job.config.attribute_sources)
    return Measurement(Results(titles, names, attributes, item_stats, sums, last), *by_model)


def measure_solved(
    dataset: Dataset,
    plan: Plan,
    settings: Mapping[str, tuple[Rerank, Exposure]],
    names: Sequence[str],
    pairs: Sequence[Pair] = (),
    baselines: Sequence[Columns] = (),
    first_name: str = "candidates",
    earlier: Sequence[Shelf] = (),
) -> Measurement:
    """The candidates' own order, and then the lists of each setting, which are compared with it.

    The first setting's are those that a run would publish. The others keep a cap only as far as the
    solver's sample shows.
    """
    wanted = list(settings.values())
    cap = wanted[0][1].max_share
    with dataset.job.stage("solve"), Solver(dataset, plan, cap, earlier) as solver:
        first, *others = solver.solve(wanted)
    pairs = [*((column, BEFORE) for column in range(AFTER, AFTER + len(wanted))), *pairs]
    while True:
        arrays = [first.settings, *(other.settings.take([AFTER]) for other in others)]
        columns = Columns(plan, stacked := SettingArrays.stack(arrays), [first_name, *settings])
        measured = measure(dataset, [columns], names, pairs, baselines, earlier)
        if not (corrected := first.corrected(measured.outcomes[0], dataset)):
            break
        first = corrected
    budgets = [
        solution.figures(Outcome(*(sums[[BEFORE, column]] for sums in measured.outcomes[0])))
        for column, solution in enumerate([first, *others], AFTER)
    ]
    return measured._replace(settings=stacked, budgets=budgets)


def baselines_of(dataset: Dataset, plan: Plan, config: Config) -> list[Columns]:
    """What a team could serve with no model at all, under the same rules."""

    def baseline(name: str, model: str) -> Columns:
        keys = config.candidates.model_dump(include={"exclude", "among"})
        simple = config.model_copy(update={"candidates": Candidates(model=model, **keys)})
        trained = None if name == OWN_ITEMS else training.fit(dataset, simple)
        return Columns.unranked(make_plan(dataset, trained, simple, like=plan), name)

    models = {"trending": "trending"} if config.interactions.time else {}
    models["popular"] = "popularity"
    if plan.sourcing.exclude == "none":
        models[OWN_ITEMS] = "popularity"
    return [baseline(*pair) for pair in models.items()]


def only_measuring(config: Config, rerank: dict[str, Any]) -> Config:
    """For a job that recommends nothing: no model or rule may cost it time or an extra."""
    tree = tree_of(config)
    for section in ("rules", "fatigue", "exposure", "experiment", "shelves"):
        tree.pop(section, None)
    kept = {"exclude": config.candidates.exclude, "among": config.candidates.among}
    tree["candidates"] = {"model": "popularity", "count": rerank["count"], **kept}
    tree["rerank"] = {"min_profile": config.rerank.min_profile, **rerank}
    return load_config(tree)


def item_stats_of(dataset: Dataset, plan: Plan, names: Sequence[str]) -> ItemStats:
    embeds = any(metrics.find(name).needs == "embeddings" for name in names)
    others = (0, len(all_item_ids(dataset)) - dataset.items)
    return ItemStats(
        length=plan.rerank.count,
        attributes=plan.attributes,
        in_catalogue=np.pad(dataset.in_catalogue, others),
        popularity=np.pad(dataset.counts.weighted * dataset.in_catalogue, others),
        vectors=np.pad(dataset.embeddings(), (others, (0, 0))) if embeds else None,
        eild_discount=dataset.job.config.evaluate.eild_discount,
    )


def users_to_test(block: Block, share: float = 1, seed: int = 0) -> Array:
    """The places of the users who get a list and have a relevant item, or of a share of them."""
    users = block.served()
    return users[
        (block.test.rows.lengths[users] > 0) & (uniform(block.keys[users], seed + 2) < share)
    ]


def relevant_of(block: Block, item_ids: pa.StringArray) -> Rows:
    """Items that no list can hold stay, under one further number: they count against recall."""
    numbers = numbers_of(block.test.item_ids, item_ids)
    return block.test.rows.renumbered(np.where(numbers < 0, len(item_ids), numbers))


def list_batch_of(
    item_stats: ItemStats, reranker: BatchReranker, made: Sequence[Lists], relevant: Rows
) -> ListBatch:
    parts = [(lists.items, lists.sizes, lists.ild(reranker.entropy.shape[1])) for lists in made]
    items, sizes, ild = parts[0] if len(made) == 1 else map(np.hstack, zip(*parts, strict=True))
    return ListBatch(item_stats, items, sizes, ild, reranker.profiles, relevant)


def all_item_ids(dataset: Dataset) -> pa.StringArray:
    """The dataset's items, and after them those that only the given lists have."""
    if "lists" not in dataset.table_counts:
        return dataset.item_ids
    listed = dataset.table_counts["lists"].items.ids
    others = listed.filter(numbers_of(listed, dataset.item_ids) < 0)
    return pa.concat_arrays([dataset.item_ids, others.sort()])


def as_lists(ranked: Rows, plan: Plan) -> Lists:
    """Rows whose values are ranks, as the lists of one setting."""
    ranked = ranked.with_values(-ranked.values).highest_of_repeats()
    ranked, length = ranked.sorted_by(-ranked.values), plan.rerank.count
    ranked = ranked.where(places_of(ranked.starts) < length)
    lists = Lists.empty(ranked.users, 1, length)
    lists.items[ranked.owners, 0, places_of(ranked.starts)] = ranked.items
    lists.sizes[:, 0] = ranked.lengths
    pairs = ranked.lengths * (ranked.lengths - 1) / 2
    lists.similarity[:, 0] = np.nansum(1 - variety_of(ranked, plan.attributes), axis=1) * pairs
    return lists


def _measure_block(block: Block, shared: _Shared) -> Any:
    return reduce(add, _measure_in_turns(block, shared), None)


def _measure_in_turns(block: Block, shared: _Shared) -> Iterator[tuple[Any, ...]]:
    """For a bounded number of users at a time, the parts of a `Measurement`."""
    seed, relevant = shared.columns[0].plan.seed, relevant_of(block, shared.all_ids)
    served = users_to_test(block, shared.sample, seed) if shared.sample else block.served()
    at_once = max(LISTS_AT_ONCE // sum(len(one.names) for one in shared.columns), 1)
    for first in range(0, len(served), at_once):
        users = served[first : first + at_once]
        filled = fill_shelves(block, users, shared.earlier)
        made, samples, outcomes, column = [], {}, {}, 0
        for plan, settings, names in shared.columns:
            batch = batch_after(filled, block, plan, users)
            if OWN_ITEMS in names:
                batch = replace(batch, candidates=_own_items(batch.users.history))
            reranker = BatchReranker(plan, batch)
            if settings is None:
                assert block.lists
                made.append(as_lists(block.lists.numbered_as(shared.all_ids).take(users), plan))
            else:
                made.append(reranker.lists(settings))
            if len(names) > 1:
                outcomes[column] = Outcome.of(made[-1], len(plan.eligible))
                both = made[-1].items[:, : AFTER + 1]
                samples[column] = [] if first else samples_of(reranker, both, block.ids.take(users))
            column += len(names)
        lists = list_batch_of(shared.item_stats, reranker, made, relevant.take(users))
        cold: Array = batch.users.history.lengths == 0
        sums = Sums.of(
            lists, shared.names, shared.pairs, shared.baselines, cold, reranker.quadrants
        )
        yield sums, samples, outcomes


def _own_items(history: Rows) -> Rows:
    liked = history.where(history.positive)
    return liked if liked.times is None else decay(liked, _OWN_ITEMS_HALF_LIFE_DAYS, "days")
