"""Somebody else's scores: their nesting, their direction and their masks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.engine.interface import Batches, Engine
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.cells import folded, words_of
from adaptdiv_spark.io.scans import Reading, Scan
from adaptdiv_spark.io.tables import CandidateTable
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.users.rows import Rows

_HIGHER = re.compile(r"(score|rating|pred|prob|sim|relevance|affinity|confidence).*")
_PLACES = re.compile(r"rank(s|ing)?|rnk|rn|pos|position|place|order|ordinal|slot|rownum(ber)?")
_COSTS = re.compile(r"dist|distances?|loss|cost|error|dissimilarity|l2|euclidean")
_SMALLEST_MASK = 999
_MASK_GAP = 100
_CANDIDATES_A_ROW = 10  # a first guess: the shuffle counts them


@dataclass
class UnnestedScan(Scan):
    """One row for each element of an array of structs, as `recommendForAllUsers` gives them."""

    inner: Scan
    column: str
    fields: list[str]
    """The names under which the structs' fields are offered."""
    schema: pa.Schema
    rows: int

    @classmethod
    def if_nested(cls, scan: Scan, table: CandidateTable) -> Scan:
        arrays = [
            column
            for column in scan.schema
            if pa.types.is_struct(getattr(column.type, "value_type", column.type))
            and hasattr(column.type, "value_field")
        ]
        if len(arrays) != 1 or folded(table.item) in map(folded, scan.schema.names):
            return scan
        inner = list(arrays[0].type.value_type)
        names = [field.name for field in inner]
        if table.score == "score" and "score" not in map(folded, names):
            names = ["score" if name == "rating" else name for name in names]
        outer = [one for one in scan.schema if one.name not in (arrays[0].name, *names)]
        schema = pa.schema([*outer, *map(pa.Field.with_name, inner, names)])
        return cls(scan, arrays[0].name, names, schema, scan.rows * _CANDIDATES_A_ROW)

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        outer = [name for name in columns if name not in self.fields]
        return [
            Reading(source, partial(_unnested, tables, self.column, self.fields, list(columns)))
            for source, tables in self.inner.start(engine, [*outer, self.column])
        ]

    def unsplit(self) -> Self:
        return replace(self, inner=self.inner.unsplit())


def check_direction(name: str, key: str, table: CandidateTable) -> None:
    """Refuse a column whose name says that lower is better, unless the config says which."""
    words = words_of(table.score)
    places = not _named_as_scores(table) and any(map(_PLACES.fullmatch, words))
    if table.lower_is_better is None and (places or any(map(_COSTS.fullmatch, words))):
        raise InputError(_ask_direction(name, key, table))


def doubt_direction(scored: Rows, name: str, key: str, table: CandidateTable, tally: Tally) -> None:
    """Count the users whose scores are 1 to n, or 0 to n - 1: ranks under another name."""
    if table.lower_is_better is not None or _named_as_scores(table):
        return
    lengths = scored.lengths[scored.lengths > 0]
    lowest, highest, total = (
        _of_each_user(combine, scored, scored.values) for combine in (np.fmin, np.fmax, np.add)
    )
    ranked = np.isin(lowest, (0, 1)) & (highest - lowest == lengths - 1)
    ranked &= (2 * total == (lowest + highest) * lengths) & (lengths > 2)
    several = int(np.sum(lengths > 2))
    tally.doubt("ranks", int(ranked.sum()), several, _ask_direction(name, key, table))


def masked(scored: Rows) -> Array:
    """(rows,) bool: a user's lowest scores, where they are such as -9999 or -1e9, and lie a hundred
    times further below the others than those lie from one another or from 0."""
    values = scored.values
    if values.min(initial=0) > -_SMALLEST_MASK:
        return np.zeros(len(values), bool)

    def spread(combine: np.ufunc, each: Array) -> Array:
        return np.repeat(_of_each_user(combine, scored, each), scored.lengths[scored.lengths > 0])

    depth = np.maximum(-spread(np.fmin, values), 1)
    at_bottom = values <= -0.999 * depth  # a mask may have been added to the score
    others = np.where(at_bottom, np.nan, values)
    low, high = spread(np.fmin, others), spread(np.fmax, others)
    is_round = (np.abs(np.log10(depth) - np.log10(depth).round()) < 1e-3) | (depth >= 2**15)
    far = depth > _MASK_GAP * np.maximum(high - low, np.abs(low))
    return at_bottom & is_round & far & (depth >= _SMALLEST_MASK)


def _unnested(
    tables: Any, column: str, fields: list[str], columns: list[str], batches: Batches, tally: Tally
) -> Iterator[pa.Table]:
    for rows in tables(batches, tally):
        arrays = rows[column].combine_chunks()
        lengths = pc.list_value_length(arrays).fill_null(0).to_numpy()
        tally.leave_out("no candidates", np.sum(lengths == 0))
        owners = np.repeat(np.arange(len(rows)), lengths)
        inner = dict(zip(fields, arrays.flatten().flatten(), strict=True))
        yield pa.table(
            {name: inner[name] if name in inner else rows[name].take(owners) for name in columns}
        )


def _of_each_user(combine: np.ufunc, rows: Rows, values: Array) -> Array:
    """For the users who have rows."""
    return combine.reduceat(values, rows.starts[:-1][rows.lengths > 0])


def _named_as_scores(table: CandidateTable) -> bool:
    return any(map(_HIGHER.fullmatch, words_of(table.score)))


def _ask_direction(name: str, key: str, table: CandidateTable) -> str:
    setting = table.alias(f"{key}.lower_is_better")
    return (
        f"{name}: column {table.score!r} looks like ranks or distances. Set {setting} "
        "to true if the lowest is the best, or else to false."
    )
