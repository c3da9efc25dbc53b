"""Publishes a "you may also like" list for each item, apart from the users' lists.

Each item is served as a user whose whole history is that item.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark.candidates import training
from adaptdiv_spark.candidates.lookalikes import Lookalikes, LookalikeSource, RelatedSource
from adaptdiv_spark.candidates.sources import Source
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Batches, Feed
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import hash_ids, mix
from adaptdiv_spark.io.scans import task_numbers
from adaptdiv_spark.lists.making import serve
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.publishing.publish import publish
from adaptdiv_spark.publishing.runs import Run
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rules.fatigue import FatigueSettings
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.rows import Rows
from adaptdiv_spark.workflows.check import checked_dataset

_ITEMS_A_BLOCK = 8192
_SALT = 0x51A11A
"""So that a model does not take item 7 for its user 7."""
_COLUMNS = {"user": "item", "item": "similar", "rank": "rank", "score": "score"}
_RELEVANCE_WEIGHT = 0.8
"""Unless the config sets one: similar items are similar first, and varied second."""


def similar(job: Job, model: TrainedModel | None = None) -> Run:
    """A list for every item of the catalogue, also for one that is not eligible itself."""
    if (name := job.config.candidates.model) in ("file", "trending", "popularity", "random"):
        raise InputError(
            f'candidates.model is "{name}", which does not relate one item to another. For similar '
            "items, name a model that does, as with --set candidates.model=blend."
        )
    config = training.config_for(model, job.config) if model else job.config
    job = job.with_config(_config_for_items(config))
    log = checked_dataset(job, trains=not model, publishes=True)
    model = training.first_stage_of(model) if model else training.fit(log)
    assert model
    result = serve(_items_as_users(log, model), model, partial(_plan_for_items, config))
    table = result.list_table()
    schema = pa.schema({new: table.schema.field(old).type for old, new in _COLUMNS.items()})
    return publish(result, table._replace(rows=partial(_renamed, table.rows), schema=schema))


def _config_for_items(config: Config) -> Config:
    """Without all that concerns single users."""
    rerank = config.rerank
    weight = _RELEVANCE_WEIGHT if rerank.relevance_weight is None else rerank.relevance_weight
    # The defaults that lead away from the item are off: the fill, and the push to even exposure.
    # A reserve needs the fill, for an item that is related to none of the reserved ones.
    asked = "fill" in rerank.model_fields_set or config.rules.reserve
    fill = "popular" if asked and rerank.fill != "none" else "none"
    # What is trending says nothing on what is similar, so `ranked` gives only its first stage.
    model = "blend" if config.candidates.model == "ranked" else config.candidates.model
    candidates = {"model": model, "exclude": "all", "among": "catalogue"}
    variety = {"relevance_weight": weight, "max_loss": None}
    changes: dict[str, dict[str, Any]] = {
        "candidates": candidates | {"half_life_days": None, "half_life_items": None},
        "rerank": variety | {"adaptation": "none", "fill": fill},
        "rules": {"match": {}, "blocked": None},
        "exposure": {"strength": config.exposure.strength or 0},
    }
    sections = {name: getattr(config, name).model_copy(update=own) for name, own in changes.items()}
    sections |= {"users": None, "shelves": {}, "experiment": None, "fatigue": FatigueSettings()}
    return config.model_copy(update=sections | {"output": config.output.of_similar})


def _items_as_users(log: Dataset, model: TrainedModel) -> Dataset:
    """Its blocks hold the items. Counts and embeddings still come from the log."""
    ids = log.item_ids.filter(log.in_catalogue)
    count = 2 ** int(np.ceil(np.log2(max(len(ids) / _ITEMS_A_BLOCK, 1))))
    feed = Feed(count, partial(_deal, ids, count))
    blocks = log.job.engine.shuffle([feed], count, _block_of, Block)
    id_types = dict.fromkeys(("user", "item"), log.inputs.id_types["item"])
    inputs, counted = replace(log.inputs, id_types=id_types), log.counted._replace(users=len(ids))
    unsaved = log.job.config.needs_embeddings and model.embeddings is None
    return Dataset(log.job, inputs, blocks, counted, log.embeddings() if unsaved else None)


def _deal(ids: pa.StringArray, count: int, tasks: Batches) -> Iterator[tuple[int, pa.Table]]:
    for number in task_numbers(tasks):
        yield number, pa.table({"id": ids.take(np.arange(number, len(ids), count))})


def _block_of(tables: list[pa.Table]) -> Block:
    items = tables[0]["id"].combine_chunks()
    keys, count = mix(hash_ids(items), _SALT), len(items)
    order = np.argsort(keys, kind="stable").astype(np.int32)
    itself = Rows(np.arange(count + 1), order, np.ones(count, np.float32), np.ones(count, bool))
    return Block.of(items.take(order), keys[order], history=Part(items, itself))


@dataclass(frozen=True)
class _RelatedSourcing(Sourcing):
    def candidates(self, batch: UserBatch) -> Source:
        return RelatedSource(super().candidates(batch))


def _plan_for_items(config: Config, plan: Plan) -> Plan:
    own, importance = plan.sourcing, plan.item_side.importance
    index = Lookalikes.of(plan.attributes, importance, own.popularity, own.popular_items)
    if not config.exposure.max_share:  # a cap must have other items to turn to, related or not
        own = _RelatedSourcing(**{field.name: getattr(own, field.name) for field in fields(own)})
    return replace(plan, sourcing=replace(own, fallback=partial(LookalikeSource, index)))


def _renamed(rows: Callable[[Any, Any], pa.Table], block: Any, shared: Any) -> pa.Table:
    return rows(block, shared).select(list(_COLUMNS)).rename_columns(list(_COLUMNS.values()))
