"""The published tables, `recommendations` and `profiles`: their columns and their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks, BlockTable
from adaptdiv_spark.io import cells
from adaptdiv_spark.lists.planning import USER_BATCH_PARTS, rerankers_of
from adaptdiv_spark.lists.summary import Totals
from adaptdiv_spark.rerank.lists import MODEL, RESERVED, SOURCE_NAMES, Lists
from adaptdiv_spark.rerank.reranker import Plan, Reranker


class BlockLists(NamedTuple):
    """The published lists of one block, each array in the smallest type that holds it exactly."""

    ids: pa.StringArray
    items: Array
    """(users, length) the dataset's item numbers, padded with -1."""
    scores: Array
    """(users, length) 0 where an item is not the model's."""
    sources: Array
    """(users, length) places in `SOURCE_NAMES`."""
    arms: Array
    """(users,) numbers."""

    @classmethod
    def of(
        cls, ids: pa.StringArray, lists: Lists, setting: int, arm: int, shape: tuple[int, int]
    ) -> "BlockLists":
        """`shape` is the length to pad the lists to, and the number of the dataset's items."""
        sources = np.minimum(lists.sources[:, setting], RESERVED)
        scores = np.where(sources == MODEL, lists.scores[:, setting], 0)
        short = scores.astype(np.float32)
        scores = short if (short == scores).all() else scores
        items = lists.items[:, setting].astype(np.int16 if shape[1] < 2**15 else np.int32)
        if missing := shape[0] - items.shape[1]:
            items, scores, sources = (
                np.pad(part, ((0, 0), (0, missing)), constant_values=-1)
                for part in (items, scores, sources)
            )
        return cls(ids, items, scores, sources, np.full(len(ids), arm, np.int8))

    @classmethod
    def stack(cls, parts: Sequence["BlockLists"]) -> "BlockLists":
        ids, *arrays = zip(*parts, strict=True)
        return (
            parts[0]
            if len(parts) == 1
            else cls(pa.concat_arrays(ids), *map(np.concatenate, arrays))
        )


@dataclass(frozen=True, slots=True)
class ServedBlock:
    lists: BlockLists
    totals: dict[str, Totals]
    """By arm."""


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
    arms = None
    if experiment := dataset.job.config.experiment:
        columns["arm"], arms = pa.string(), pa.array(list(experiment.shares))
    shared = (user_type, item_ids, np.cumsum(dataset.in_catalogue, dtype=np.int32) - 1, arms)
    return BlockTable(blocks.only("lists"), _list_rows, shared, pa.schema(columns))


def profile_table(
    dataset: Dataset, plans: Mapping[str, Plan], user_type: pa.DataType
) -> BlockTable:
    columns = {
        "user": user_type,
        "attribute": pa.string(),
        "length": pa.int32(),
        "entropy": pa.float64(),
        "quadrant": pa.int32(),
        "weight": pa.float64(),
    }
    shared = (
        list(plans.values()),
        dataset.item_ids,
        user_type,
        list(dataset.job.config.attribute_sources),
    )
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


def _list_rows(
    block: ServedBlock, shared: tuple[pa.DataType, pa.Array, Array, pa.Array | None]
) -> pa.Table:
    user_type, catalogue_ids, catalogue_numbers, arms = shared
    lists = block.lists
    filled = lists.items >= 0
    chosen = slice(None) if filled.all() else filled.ravel()
    owners, places = (axis.ravel()[chosen] for axis in np.indices(filled.shape, np.int32))
    items, scores, sources = (part.ravel()[chosen] for part in lists[1:4])
    columns = {
        "user": _encoded(owners, lists.ids.cast(user_type)),
        "item": _encoded(catalogue_numbers.take(items), catalogue_ids),
        "rank": places + 1,
        "score": pa.array(scores.astype(np.float64), mask=sources != MODEL),
        "source": _encoded(sources, pa.array(SOURCE_NAMES)),
    }
    if arms is not None:
        columns["arm"] = _encoded(lists.arms.take(owners), arms)
    return pa.table(columns)


def _profile_rows(
    block: Block, shared: tuple[list[Plan], pa.StringArray, pa.DataType, list[str]]
) -> pa.Table:
    plans, item_ids, user_type, names = shared
    tables = [
        _profiles_of(reranker, block.ids.take(users).cast(user_type), pa.array(names, pa.string()))
        for _, users, reranker in rerankers_of(block, plans, item_ids)
    ]
    return pa.concat_tables(tables)


def _profiles_of(reranker: Reranker, ids: pa.Array, names: pa.StringArray) -> pa.Table:
    users, attributes = (places.ravel() for places in np.indices(reranker.entropy.shape, np.int32))
    quadrants = reranker.quadrants.ravel().astype(np.int32)
    return pa.table(
        {
            "user": ids.take(users),
            "attribute": names.take(attributes),
            "length": reranker.profiles.lengths[users].astype(np.int32),
            "entropy": reranker.entropy.ravel(),
            "quadrant": pa.array(quadrants, mask=quadrants == 0),
            "weight": reranker.weights(reranker.plan.rerank).ravel(),
        }
    )


def _encoded(places: Array, values: pa.Array) -> pa.Array:
    """`values[places]`. Text is not copied for each row, unless few of the values are used."""
    if cells.is_text(values.type) and len(values) <= len(places):
        return pa.DictionaryArray.from_arrays(places, values, safe=False)
    return values.take(places)
