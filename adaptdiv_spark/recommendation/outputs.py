"""The published tables, `recommendations` and `profiles`: their columns and their rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks, BlockTable
from adaptdiv_spark.reading import cells
from adaptdiv_spark.recommendation.planning import USER_BATCH_PARTS, reranker_of
from adaptdiv_spark.recommendation.summary import Totals
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.users.rows import Rows


class BlockLists(NamedTuple):
    """The published lists of one block."""

    ids: pa.StringArray
    items: Array
    """(users, length) the dataset's item numbers, padded with -1."""
    scores: Array
    from_model: Array


@dataclass(frozen=True, slots=True)
class ServedBlock:
    lists: BlockLists
    totals: Totals


def list_table(dataset: Dataset, blocks: Blocks[ServedBlock], user_type: pa.DataType) -> BlockTable:
    item_ids, kind = dataset.item_ids.filter(dataset.in_catalogue), dataset.inputs.id_types["item"]
    item_ids = item_ids.cast(id_type(kind, fits(item_ids, kind)))
    columns = {
        "user": user_type,
        "item": item_ids.type,
        "rank": pa.int32(),
        "score": pa.float64(),
        "source": pa.string(),
    }
    shared = (user_type, item_ids, np.cumsum(dataset.in_catalogue, dtype=np.int32) - 1)
    return BlockTable(blocks.only("lists"), _list_rows, shared, pa.schema(columns))


def profile_table(dataset: Dataset, plan: Plan, user_type: pa.DataType) -> BlockTable:
    columns = {
        "user": user_type,
        "attribute": pa.string(),
        "length": pa.int32(),
        "entropy": pa.float64(),
        "quadrant": pa.int32(),
        "weight": pa.float64(),
    }
    shared = (plan, dataset.item_ids, user_type, list(dataset.job.config.attribute_sources))
    blocks = dataset.blocks.only("ids", *USER_BATCH_PARTS)
    return BlockTable(blocks, _profile_rows, shared, pa.schema(columns))


def id_type(kind: pa.DataType, all_fit: bool) -> pa.DataType:
    """The log's type, unless another table brought an id that it cannot hold: then text."""
    if not all_fit or cells.is_text(kind):
        return pa.string()
    if pa.types.is_unsigned_integer(kind):  # Spark has none
        return pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    return kind


def fits(ids: pa.StringArray, kind: pa.DataType) -> bool:
    try:
        return cells.is_text(kind) or ids.cast(kind).cast(pa.string()).equals(ids)
    except pa.ArrowInvalid:
        return False


def _list_rows(block: ServedBlock, shared: tuple[pa.DataType, pa.Array, Array]) -> pa.Table:
    user_type, catalogue_ids, catalogue_numbers = shared
    lists = block.lists
    rows = Rows.of_padded(lists.items)
    owners, ranks = rows.owners, rows.values.astype(np.int32)
    popular = ranks > lists.from_model[owners]
    return pa.table(
        {
            "user": _encoded(owners, lists.ids.cast(user_type)),
            "item": _encoded(catalogue_numbers[rows.items], catalogue_ids),
            "rank": ranks,
            "score": pa.array(lists.scores[lists.items >= 0], mask=popular),
            "source": _encoded(popular.view(np.int8), pa.array(["model", "popular"])),
        }
    )


def _profile_rows(
    block: Block, shared: tuple[Plan, pa.StringArray, pa.DataType, list[str]]
) -> pa.Table:
    plan, item_ids, user_type, names = shared
    served, reranker = reranker_of(block, plan, item_ids)
    users, attributes = (places.ravel() for places in np.indices(reranker.entropy.shape, np.int32))
    quadrants = reranker.quadrants.ravel().astype(np.int32)
    return pa.table(
        {
            "user": _encoded(users, block.ids.take(served).cast(user_type)),
            "attribute": _encoded(attributes, pa.array(names, pa.string())),
            "length": reranker.profiles.lengths[users].astype(np.int32),
            "entropy": reranker.entropy.ravel(),
            "quadrant": pa.array(quadrants, mask=quadrants == 0),
            "weight": reranker.weights(plan.rerank).ravel(),
        }
    )


def _encoded(places: Array, values: pa.Array) -> pa.Array:
    """`values[places]`. Text is not copied for each row, unless few of the values are used."""
    if cells.is_text(values.type) and len(values) <= len(places):
        return pa.DictionaryArray.from_arrays(places, values, safe=False)
    return values.take(places)
