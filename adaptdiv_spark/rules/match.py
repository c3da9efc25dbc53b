"""The users' side of `rules.match`: their values in the matched columns of `[users]`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.attributes import Pairs
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.shuffling import Input
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.records import Reader
from adaptdiv_spark.items.columns import spelling
from adaptdiv_spark.users.grouping import Part, numbers_of
from adaptdiv_spark.users.rows import Rows

_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class TraitReader(Reader):
    """A record's `item` is the user's values, joined."""

    def measures(self, raw: pa.Table, _sieve: object) -> dict[str, Array]:
        columns = (raw[role].cast(pa.string()) for role in raw.column_names if role != "user")
        joined = pc.binary_join_element_wise(*columns, _SEPARATOR, null_handling="replace")
        return {"item": joined}


def with_matched_columns(users: Input, names: Sequence[str]) -> Input:
    """The input of `[users]`, reading these columns too."""
    table = users.table
    columns = table.find({f"rules.match.{name}": name for name in names})
    for column in columns.values():
        if pa.types.is_nested(table.scan.schema.field(column).type):
            raise InputError(
                f"{table.name}: column {column!r} holds several values in a cell, and rules.match "
                "takes one. Choose one with users.query."
            )
    reader = TraitReader(table.name, table.key, table.table, table.decimal)
    return Input(table, users.roles | columns, reader)


def value_names(matched: Mapping[str, Pairs]) -> list[pa.StringArray]:
    """Each matched column's values in the catalogue. In this order, they are numbered from 0."""
    return [pairs.values.unique().sort() for pairs in matched.values()]


def with_traits(block: Block, names: Sequence[pa.StringArray]) -> Block:
    """The block with the `traits` of its `users`. Any value not in `names` gets the next number."""
    assert block.users
    rows = block.users.rows.where(block.users.rows.first_of_repeats())
    cells = [text.split(_SEPARATOR) for text in block.users.item_ids.to_pylist()]
    unknown, first = sum(map(len, names)), 0
    numbers = np.empty((len(cells), len(names)), np.int32)
    for column, known in enumerate(names):
        found = numbers_of(pa.array([spelling(row[column]) for row in cells], pa.string()), known)
        numbers[:, column] = np.where(found < 0, unknown, first + found)
        first += len(known)
    values = numbers[rows.items].ravel()
    everyone = np.ones(len(values), bool)
    traits = Rows(rows.starts * len(names), values, everyone, everyone)
    listed = Part(pa.array([""]), replace(rows, items=np.zeros_like(rows.items)))
    return replace(block, users=listed, traits=traits)
