"""One pass that finds which items the blocks hold, and how many users have each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.models.interface import ItemCounts
from adaptdiv_spark.users.grouping import Part, numbers_of
from adaptdiv_spark.users.profiles import LogStatistics

_COUNTS = ("seen", "weighted", "positive")
_FIELDS = ("history", "users", "segments", "lists")


@dataclass(frozen=True)
class ItemTotals:
    """Counts by item id. Adding two pools their users."""

    table: pa.Table

    @classmethod
    def of(cls, part: Part) -> "ItemTotals":
        rows, items = part.rows, len(part.item_ids)
        seen = np.bincount(rows.items, minlength=items)
        counts = [seen] + [
            seen if kept.all() else np.bincount(rows.items[kept], minlength=items)
            for kept in (rows.values > 0, rows.positive)
        ]
        return cls(pa.table([part.item_ids, *counts], ["id", *_COUNTS]).filter(seen > 0))

    def __add__(self, other: "ItemTotals") -> "ItemTotals":
        both = pa.concat_tables([self.table, other.table]).group_by("id", use_threads=False)
        # The chunks are slices of one buffer, which pickle would copy whole for each of them.
        summed = both.aggregate([(name, "sum") for name in _COUNTS]).combine_chunks()
        return ItemTotals(summed.rename_columns({f"{name}_sum": name for name in _COUNTS}))

    @property
    def ids(self) -> pa.StringArray:
        return self.table["id"].combine_chunks()

    def counts(self, item_ids: pa.StringArray) -> ItemCounts:
        places = numbers_of(item_ids, self.ids)
        return ItemCounts(*(np.r_[self.table[name].to_numpy(), 0][places] for name in _COUNTS))


class TableCounts(NamedTuple):
    """What the blocks hold of one table."""

    items: ItemTotals
    users: int
    users_with_history: int
    example_users: list[str]
    statistics: LogStatistics | None = None
    """Of `history` alone: the shape of the whole log that it comes from."""


def count_tables(blocks: Blocks[Block]) -> dict[str, TableCounts]:
    """By a block's field or its key in `tables`: `history`, and the others that the job has."""
    return blocks.only("ids", "statistics", "tables", *_FIELDS).sum(_count_block, None)


def _count_block(block: Block, _: None) -> dict[str, TableCounts]:
    has_history, found = block.history.rows.lengths > 0, {}
    for name, part in ({name: getattr(block, name) for name in _FIELDS} | block.parts).items():
        if part:
            present = part.rows.lengths > 0
            example = block.ids.take(np.flatnonzero(present)[:1]).to_pylist()
            counts = int(present.sum()), int((present & has_history).sum())
            found[name] = TableCounts(ItemTotals.of(part), *counts, example)
    if "candidates.file" in found:  # OLD
        found["candidates"] = found["candidates.file"]
    return found | {"history": found["history"]._replace(statistics=block.statistics)}
