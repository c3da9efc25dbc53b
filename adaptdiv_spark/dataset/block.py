"""A block: some users, with all that the job's tables say of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.io.tables import Interactions
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.rules.rule import Disliked, MetEarlier, UserBatch
from adaptdiv_spark.users.grouping import Part, empty_part, numbers_of
from adaptdiv_spark.users.history import Users, merge_repeats, standing_rows
from adaptdiv_spark.users.profiles import LogStatistics
from adaptdiv_spark.users.rows import Rows

Exclusion = Literal["all", "positive", "none"]
CANDIDATES = "candidates.file"
BATCH_FIELDS = ("keys", "history", "disliked", "earlier", "users", "segments", "tables", "log")
"""The fields that `Block.served` and a `BatchReader` read."""


@dataclass(frozen=True, slots=True)
class Block:
    """Each `Part` has a run of rows for every user. None stands for a table that the job lacks."""

    ids: pa.StringArray
    keys: Array
    """(users,) the hashes of the ids, ascending."""
    log: Part
    """The log's own rows. Empty unless a later step needs them."""
    history: Part
    """The log with repeats merged."""
    disliked: Part
    """Items that the user must not get, because of what they did with them."""
    test: Part
    """After a split, each user's distinct positive held-out items."""
    statistics: LogStatistics
    """Of the whole log, before any split."""
    earlier: Part | None = None
    """The log's rows that only bar items, and are not learnt from: those before the window, and
    those that lack a time that the job needs. Its items are numbered as the log's."""
    users: Part | None = None
    """Rows for each user who is to get a list."""
    segments: Part | None = None
    """Its items are the values of `users.segment`. A user has one row or none."""
    lists: Part | None = None
    """Somebody else's lists, to be measured. The values are ranks."""
    tables: dict[str, Part | Rows] = field(default_factory=dict)
    """Files of candidates and the rows of rules, by the config key that each comes from."""
    shown: Part | None = None
    """A row for each place in the lists of published runs, while rules make their rows."""
    user_columns: dict[str, Part] = field(default_factory=dict)
    """The columns of `[users]` that rules read, while they make their rows. Items are cells."""
    split_rows: tuple[int, int] = (0, 0)
    """After a split, the rows to learn from and the rows held out."""
    tallies: dict[str, Tally] = field(default_factory=dict)
    errors: list[AdaptdivError] = field(default_factory=list)
    """What reading met. Both travel with block 0."""

    @classmethod
    def of(cls, ids: pa.StringArray, keys: Array, **fields: Any) -> "Block":
        """A block in which the fields that are not given are empty."""
        for name in ("log", "history", "disliked", "test"):
            fields.setdefault(name, empty_part(len(ids)))
        return cls(ids, keys, statistics=LogStatistics.of(fields["log"].rows), **fields)

    @property
    def parts(self) -> dict[str, Part]:
        """Those of `tables` that hold items."""
        return {key: one for key, one in self.tables.items() if isinstance(one, Part)}

    @property
    def candidate_files(self) -> list[Part]:
        """Those of all arms and shelves."""
        return [part for key, part in self.parts.items() if key.endswith(CANDIDATES)]

    def served(self) -> Array:
        """The places of the users who get a list: those of `[users]`, or else all with any row."""
        parts = [self.users] if self.users else [self.history, *self.candidate_files]
        return np.flatnonzero(np.sum([part.rows.lengths for part in parts], axis=0))

    def segment_numbers(self, names: pa.StringArray) -> Array:
        """(users,) the place of each user's segment among the names, or -1."""
        numbers = np.full(len(self.keys), -1, np.int32)
        if self.segments:
            rows = self.segments.rows
            numbers[rows.owners] = numbers_of(self.segments.item_ids, names)[rows.items]
        return numbers


def with_history(block: Block, log: Interactions, keep_log: bool) -> Block:
    """The block with the `history` and `disliked` of its log."""
    ids, nothing = block.log.item_ids, empty_part(len(block.keys))
    earlier = block.earlier.rows if block.earlier else None
    rows, disliked = standing_rows(block.log.rows, log, earlier)
    return replace(
        block,
        history=Part(ids, merge_repeats(rows, log.repeats)),
        disliked=Part(ids, disliked) if len(disliked.items) else nothing,
        log=block.log if keep_log else nothing,
    )


class BatchReader(NamedTuple):
    """Turns a block into the batch of all its users, as one shelf of one arm sees them."""

    item_ids: pa.StringArray
    tables: Mapping[str, str]
    """The keys in `Block.tables`, by the name of a rule, or `candidates`."""
    exclude: Exclusion
    segments: pa.StringArray | None
    with_log: bool

    def __call__(self, block: Block) -> UserBatch:
        found = {name: block.tables.get(key) for name, key in self.tables.items()}
        found[Disliked.name] = block.disliked
        if (earlier := block.earlier) and self.exclude != "none":
            excluded = earlier.rows.where(earlier.rows.positive | (self.exclude == "all"))
            found[MetEarlier.name] = Part(earlier.item_ids, excluded)
        tables = {
            name: one.numbered_as(self.item_ids) if isinstance(one, Part) else one
            for name, one in found.items()
            if one
        }
        return UserBatch(
            users_of(block, self.item_ids),
            tables.pop("candidates", None),
            tables=tables,
            segments=None if self.segments is None else block.segment_numbers(self.segments),
            log=block.log.numbered_as(self.item_ids) if self.with_log else None,
        )


def users_of(block: Block, item_ids: pa.StringArray) -> Users:
    return Users(block.keys, block.history.numbered_as(item_ids))
