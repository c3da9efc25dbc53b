"""Says why one user's published list is what it is, by making it again with a trace."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import load_config
from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.data.inputs import read_inputs
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.data.tables import open_table
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.publishing.models import load_model
from adaptdiv_spark.publishing.runs import latest_run
from adaptdiv_spark.reading import cells
from adaptdiv_spark.reading.tally import Tally
from adaptdiv_spark.recommendation.exposure import restored_settings
from adaptdiv_spark.recommendation.planning import USER_BATCH_PARTS, make_plan, reranker_of
from adaptdiv_spark.redaction import restored
from adaptdiv_spark.rerank.greedy import Lists
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import SettingArrays


class Taste(NamedTuple):
    """The user on one attribute."""

    attribute: str
    entropy: float
    median: float | None
    quadrant: int | None
    weight: float
    values: list[tuple[str, int]]
    """The profile's values with their counts, commonest first."""


class Pick(NamedTuple):
    item: str
    title: str
    source: str
    rank_before: int | None
    """Its place among the candidates or, for a user without any, the popular items."""
    relevance: float
    variety: float
    """The objective's diversity term when the item was picked."""
    price: float
    new_values: dict[str, list[str]]
    """By attribute, the values that no earlier pick has."""


@dataclass(frozen=True)
class Explanation:
    user: str
    run: str
    profile: list[str]
    """Titles, heaviest first."""
    median_length: float | None
    tastes: list[Taste]
    picks: list[Pick]


class _Trace(NamedTuple):
    profile: Array
    entropy: Array
    quadrants: Array
    weights: Array
    candidates: Array
    lists: Lists


def explain(job: Job, user: str) -> Explanation:
    """Explain a list of the run that `LATEST` names, under that run's own config and model."""
    run = latest_run(job.storage, job.config.output.path)
    if not (published := _published_list(job, run.lists, user)):
        raise InputError(f"{run.folder} has no list for user {user!r}. Check the id.")

    job.config = load_config(restored(run.record["config"], job.config.model_dump(mode="json")))
    job.started = datetime.fromisoformat(run.record["started"])  # a window counts from then
    dataset = Dataset(job, read_inputs(job))
    model = (
        load_model(job.storage, f"{run.folder}/model") if job.config.candidates.trainer else None
    )
    plan, settings = make_plan(dataset, model), _settings(dataset, run.folder)
    shared = (plan, dataset.item_ids, settings, user)
    trace = dataset.blocks.only("ids", *USER_BATCH_PARTS).sum(_trace, shared)
    picks = _picks(dataset, trace, settings) if trace else []
    if [pick.item for pick in picks] != published:
        raise InputError(
            f"The input has changed since run {run.id}, and no longer gives the list that user "
            f"{user!r} got. Restore the input, or run again and explain the new list."
        )
    median_length, tastes = plan.population.lengths.median(), _tastes(dataset, plan, trace)
    return Explanation(user, run.id, dataset.titles(trace.profile), median_length, tastes, picks)


def _published_list(job: Job, folder: str, user: str) -> list[str]:
    def of_user(tables: Iterator[pa.Table], _: Tally) -> Iterator[tuple[int, str]]:
        for rows in tables:
            own = rows.filter(pc.equal(cells.ids(rows["user"]), user))
            yield from zip(own["rank"].to_pylist(), cells.ids(own["item"]).to_pylist(), strict=True)

    scan = open_table(job.engine, "lists", Table(path=folder)).scan
    readings = scan.start(job.engine, ["user", "item", "rank"])
    found = [row for reading in readings for row in job.engine.collect(reading.feed(of_user))]
    return [item for _, item in sorted(found)]


def _settings(dataset: Dataset, folder: str) -> SettingArrays:
    storage, path = dataset.job.storage, f"{folder}/prices.json"
    saved = json.loads(storage.read(path)) if storage.exists(path) else None
    return restored_settings(dataset.job.config, saved, dataset.item_ids)


def _trace(block: Block, shared: tuple[Plan, pa.StringArray, SettingArrays, str]) -> _Trace | None:
    plan, item_ids, settings, user = shared
    if (place := block.ids.index(user).as_py()) < 0:
        return None
    served, reranker = reranker_of(block, plan, item_ids)
    if place not in served:
        return None
    row = np.searchsorted(served, [place])
    # The user is scored among the same neighbours as in the run, so that rounding is the same too.
    pool = next(
        pool.take(pool.users == row) for pool in reranker.first_pools() if row in pool.users
    )
    lists, profile = reranker.lists(settings, [pool], trace=True), reranker.profiles.take(row)
    return _Trace(
        profile=profile.sorted_by(-profile.values).items,
        entropy=reranker.entropy[row[0]],
        quadrants=reranker.quadrants[row[0]],
        weights=reranker.weights(plan.rerank)[row[0]],
        candidates=pool.items[0, : pool.sizes[0]],
        lists=Lists(*(column[row[0], 0] for column in lists)),
    )


def _tastes(dataset: Dataset, plan: Plan, trace: _Trace) -> list[Taste]:
    return [
        Taste(
            attribute=name,
            entropy=float(trace.entropy[number]),
            median=plan.population.entropies[number].median(),
            quadrant=int(trace.quadrants[number]) or None,
            weight=float(trace.weights[number]),
            values=Counter(_values(dataset, name, trace.profile)).most_common(),
        )
        for number, name in enumerate(dataset.job.config.attribute_sources)
    ]


def _picks(dataset: Dataset, trace: _Trace, settings: SettingArrays) -> list[Pick]:
    items, picks = trace.lists.items[: trace.lists.sizes], []
    ranks = {item: rank for rank, item in enumerate(trace.candidates, 1)}
    for place, (item, title) in enumerate(zip(items, dataset.titles(items), strict=True)):
        new_values = {
            name: sorted(
                {*_values(dataset, name, item[None])} - {*_values(dataset, name, items[:place])}
            )
            for name in dataset.attribute_values
        }
        relevance, variety = trace.lists.trace[place].tolist()
        picks.append(
            Pick(
                item=dataset.item_ids[item].as_py(),
                title=title,
                source="model" if place < trace.lists.from_model else "popular",
                rank_before=ranks.get(item),
                relevance=relevance,
                variety=variety,
                price=float(settings.prices[0, item]) if settings.prices.size else 0.0,
                new_values={name: values for name, values in new_values.items() if values},
            )
        )
    return picks


def _values(dataset: Dataset, attribute: str, items: Array) -> list[str]:
    """One entry for each item and value. An embedding has no values to name."""
    if attribute not in dataset.attribute_values:
        return []
    holds, values = dataset.attribute_values[attribute]
    return values.take(holds[items].indices).to_pylist()
