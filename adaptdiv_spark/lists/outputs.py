"""The published tables, `recommendations` and `profiles`: their columns and their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.schema import Config, Variant
from adaptdiv_spark.dataset.block import BATCH_FIELDS, Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks, BlockTable
from adaptdiv_spark.io import cells
from adaptdiv_spark.lists.planning import batches_of, user_batch_of
from adaptdiv_spark.lists.summary import RunTotals
from adaptdiv_spark.rerank.lists import MODEL, RESERVED, SOURCE_NAMES, Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker


class BlockLists(NamedTuple):
    """The published lists of one block, each array in the smallest type that holds it exactly.

    A user's shelves stand side by side in one row.
    """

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
        cls, ids: pa.StringArray, shelves: Sequence[Lists], arm: int, length: int, catalogue: int
    ) -> "BlockLists":
        """Rows are padded to `length`. `catalogue` is the number of the dataset's items."""
        sources = np.minimum(np.hstack([lists.sources[:, -1] for lists in shelves]), RESERVED)
        scores = np.hstack([lists.scores[:, -1] for lists in shelves]) * (sources == MODEL)
        short = scores.astype(np.float32)
        scores = short if (short == scores).all() else scores
        items = np.hstack([lists.items[:, -1] for lists in shelves])
        items = items.astype(np.int16 if catalogue < 2**15 else np.int32)
        if missing := length - items.shape[1]:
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
    totals: RunTotals


class _Layout(NamedTuple):
    """What each place of a row of `BlockLists` stands for, in each arm: (arms, length)."""

    ranks: Array
    shelves: Array
    """Places in `names["shelf"]`."""
    names: dict[str, pa.StringArray]
    """The values of the columns `arm` and `shelf`, where the lists have them."""

    @classmethod
    def of(cls, config: Config) -> "_Layout":
        variants, arms = config.variants, list(config.arms)
        shelves = list(dict.fromkeys(variant.shelf for variant in variants))
        ranks, numbers = np.zeros((2, len(arms), config.page_length), np.int32)
        for (arm, shelf), own in variants.items():
            row, count = arms.index(arm), own.rerank.count
            places = np.count_nonzero(ranks[row]) + np.arange(count)
            ranks[row, places], numbers[row, places] = np.arange(count) + 1, shelves.index(shelf)
        columns = {"arm": arms, "shelf": shelves}
        return cls(
            ranks, numbers, {key: pa.array(all_) for key, all_ in columns.items() if any(all_)}
        )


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
    layout = _Layout.of(dataset.job.config)
    columns |= dict.fromkeys(layout.names, pa.string())
    shared = (user_type, item_ids, np.cumsum(dataset.in_catalogue, dtype=np.int32) - 1, layout)
    return BlockTable(blocks.only("lists"), _list_rows, shared, pa.schema(columns))


def profile_table(
    dataset: Dataset, plans: dict[Variant, Plan], user_type: pa.DataType
) -> BlockTable:
    """The weights are those of each arm's first shelf."""
    firsts = {variant.arm: plan for variant, plan in reversed(plans.items())}
    columns = {
        "user": user_type,
        "attribute": pa.string(),
        "length": pa.int32(),
        "entropy": pa.float64(),
        "quadrant": pa.int32(),
        "weight": pa.float64(),
    }
    shared = (
        list(firsts.values()),
        user_type,
        list(dataset.job.config.attribute_sources),
    )
    blocks = dataset.blocks.only("ids", *BATCH_FIELDS)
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
    block: ServedBlock, shared: tuple[pa.DataType, pa.Array, Array, _Layout]
) -> pa.Table:
    user_type, catalogue_ids, catalogue_numbers, layout = shared
    lists = block.lists
    filled = lists.items >= 0
    chosen = slice(None) if filled.all() else filled.ravel()
    owners = np.repeat(np.arange(len(filled), dtype=np.int32), filled.shape[1])[chosen]
    items, scores, sources = (part.ravel()[chosen] for part in lists[1:4])
    ranks, shelves = (part[lists.arms].ravel()[chosen] for part in layout[:2])
    columns = {
        "user": _encoded(owners, lists.ids.cast(user_type)),
        "item": _encoded(catalogue_numbers.take(items), catalogue_ids),
        "rank": ranks,
        "score": pa.array(scores.astype(np.float64), mask=sources != MODEL),
        "source": _encoded(sources, pa.array(SOURCE_NAMES)),
    }
    for key, names in layout.names.items():
        columns[key] = _encoded(shelves if key == "shelf" else lists.arms.take(owners), names)
    return pa.table(columns)


def _profile_rows(block: Block, shared: tuple[list[Plan], pa.DataType, list[str]]) -> pa.Table:
    plans, user_type, names = shared
    tables = [
        _profiles_of(
            BatchReranker(plan, user_batch_of(block, plan, users)),
            block.ids.take(users).cast(user_type),
            pa.array(names, pa.string()),
        )
        for plan in plans
        for users in batches_of(block, [plan])
    ]
    return pa.concat_tables(tables)


def _profiles_of(reranker: BatchReranker, ids: pa.Array, names: pa.StringArray) -> pa.Table:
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
