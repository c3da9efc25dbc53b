"""Lists of similar items: each item is served as a user whose whole history is that item."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.lookalikes import Lookalikes, LookalikeSource
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import Batches, BlockTable, Feed, with_fields
from adaptdiv_spark.hashing import hash_ids, mix
from adaptdiv_spark.lists.making import Recommendations, serve
from adaptdiv_spark.models.interface import Shared, Total
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.users.grouping import Part, empty_part
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

_ITEMS_A_BLOCK = 8192
_SALT = 0x51A11A
"""So that a model does not take item 7 for its user 7."""
_COLUMNS = {"user": "item", "item": "similar", "rank": "rank", "score": "score"}


def similar_items(dataset: Dataset, model: TrainedModel) -> Recommendations:
    """A list for every item of the catalogue, also for one that is not eligible itself."""
    return serve(_ItemsAsUsers(dataset), model, _for_items)


def similar_table(result: Recommendations) -> BlockTable:
    """`item`, `similar`, `rank`, `score`."""
    table = result.list_table()
    schema = pa.schema({new: table.schema.field(old).type for old, new in _COLUMNS.items()})
    return table._replace(rows=partial(_renamed, table.rows), schema=schema)


class _ItemsAsUsers(Dataset):
    """Its blocks hold the items. What is learnt, such as embeddings, still comes from the log."""

    def __init__(self, log: Dataset) -> None:
        vars(self).update(vars(log))
        self._log, ids = log, log.item_ids.filter(log.in_catalogue)
        count = 2 ** int(np.ceil(np.log2(max(len(ids) / _ITEMS_A_BLOCK, 1))))
        feed = Feed(count, partial(_deal, ids, count))
        self.blocks = log.job.engine.shuffle([feed], count, _block_of, Block)
        id_types = dict.fromkeys(("user", "item"), log.inputs.id_types["item"])
        self.inputs = replace(log.inputs, id_types=id_types, exclude="all")
        self.users = len(ids)

    def sum(self, work: Callable[[Users, Shared], Total], shared: Shared) -> Total:
        return self._log.sum(work, shared)

    def embeddings(self) -> Array:
        return self._log.embeddings()

    def adopt_embeddings(self, vectors: Array, item_ids: pa.StringArray) -> None:
        self._log.adopt_embeddings(vectors, item_ids)


def _deal(ids: pa.StringArray, count: int, tasks: Batches) -> Iterator[tuple[int, pa.Table]]:
    for number in (number for batch in tasks for number in batch["id"].to_pylist()):
        yield number, pa.table({"id": ids.take(np.arange(number, len(ids), count))})


def _block_of(pieces: list[pa.Table]) -> Block:
    items = pieces[0]["id"].combine_chunks()
    keys, count = mix(hash_ids(items), _SALT), len(items)
    order = np.argsort(keys, kind="stable").astype(np.int32)
    itself = Rows(np.arange(count + 1), order, np.ones(count, np.float32), np.ones(count, bool))
    own = {"ids": items.take(order), "keys": keys[order], "history": Part(items, itself)}
    absent = dict.fromkeys(field.name for field in fields(Block))
    return with_fields(Block, absent | own | {"disliked": empty_part(count)})


def _for_items(plan: Plan) -> Plan:
    """No item has a quadrant, so the summary is to say nothing on adaptation."""
    rerank = plan.rerank.model_copy(update={"adaptation": "none"})
    importance = plan.item_side.importance
    index = Lookalikes.of(plan.attributes, importance, plan.popularity, plan.popular_items)
    return replace(plan, rerank=rerank, fallback=partial(LookalikeSource, index))


def _renamed(rows: Callable[[Any, Any], pa.Table], block: Any, shared: Any) -> pa.Table:
    return rows(block, shared).select(list(_COLUMNS)).rename_columns(list(_COLUMNS.values()))
