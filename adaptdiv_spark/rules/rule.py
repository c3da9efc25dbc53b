"""Rules: small pieces that bar items or add to their relevance.

To add one, subclass `Rule`, override what it does, and build it from the config in
`recommendation/rules.py`. The re-ranker, `explain` and the run's summary need no change.

Some users, with all that the re-ranker is told of each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.hashing import mix
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


@dataclass(frozen=True)
class UserBatch:
    """A table that the job lacks is `None`."""

    users: Users
    candidates: Rows | None = None
    blocked: Rows | None = None
    disliked: Rows | None = None
    ignored: Rows | None = None
    """For fatigue: by item, the number of showings that drew no positive row."""
    traits: Rows | None = None
    """For `rules.match`: each user's values. Its `items` are rows of `Match.holders`."""

    @classmethod
    def stack(cls, parts: Sequence["UserBatch"]) -> "UserBatch":
        tables = zip(*(part._tables() for part in parts), strict=True)
        stacked = (Rows.stack(rows) if rows[0] else None for rows in tables)
        return cls(Users.stack([part.users for part in parts]), *stacked)

    def take(self, users: Array) -> "UserBatch":
        taken = (rows and rows.take(users) for rows in self._tables())
        return UserBatch(self.users.take(users), *taken)

    def _tables(self) -> list[Rows | None]:
        return [getattr(self, field.name) for field in fields(self)[1:]]


class Rule:
    """Bars apply before the candidate cut, and gains after it. Each hook is optional."""

    name: ClassVar[str]
    """Its heading in `explain` and in `run.json`."""

    def barred(self, batch: UserBatch) -> Rows | None:
        """Items that single users must not get."""
        return None

    def group_keys(self, batch: UserBatch) -> Array | None:
        """(users,) uint64, for a rule that bars too many items to list by user.

        Users with the same key are allowed the same items.
        """
        return None

    def allowed(self, batch: UserBatch, user: int) -> Array:
        """(items,) bool. With `group_keys`, it is asked for one user of each group."""
        raise NotImplementedError

    def item_gains(self) -> Array | None:
        """(items,) added to relevance for everybody."""
        return None

    def user_gains(self, batch: UserBatch) -> Rows | None:
        """Values added to relevance for single users."""
        return None

    def counts(self, batch: UserBatch, lists: Array) -> dict[str, int]:
        """What the rule did to these (users, length) lists. The summary adds the batches up."""
        return {}


class Blocked(Rule):
    name = "blocked"

    def barred(self, batch: UserBatch) -> Rows | None:
        return batch.blocked


class Disliked(Rule):
    name = "disliked"

    def barred(self, batch: UserBatch) -> Rows | None:
        return batch.disliked


@dataclass(frozen=True)
class Match(Rule):
    """A user gets only items that have every one of the user's values."""

    name = "match"
    holders: sparse.csr_matrix
    """(values + 1, items), over all matched columns. No item has the last value, which stands for
    a missing one and for any that the catalogue lacks."""

    def group_keys(self, batch: UserBatch) -> Array:
        assert batch.traits
        sums = np.cumsum(mix(batch.traits.items.astype(np.uint64), 1))
        return np.diff(np.r_[np.uint64(0), sums][batch.traits.starts])

    def allowed(self, batch: UserBatch, user: int) -> Array:
        assert batch.traits
        values = batch.traits.items[batch.traits.starts[user] : batch.traits.starts[user + 1]]
        starts, items = self.holders.indptr, self.holders.indices
        shared = np.zeros(self.holders.shape[1], np.int32)
        for value in values:
            shared[items[starts[value] : starts[value + 1]]] += 1
        return shared == max(len(values), 1)

    def counts(self, batch: UserBatch, lists: Array) -> dict[str, int]:
        assert batch.traits
        unknown = batch.traits.where(batch.traits.items == self.holders.shape[0] - 1)
        return {"users_with_unknown_value": int(np.count_nonzero(unknown.lengths))}


@dataclass(frozen=True)
class Boost(Rule):
    name = "boost"
    gains: Array

    def item_gains(self) -> Array:
        return self.gains

    def counts(self, batch: UserBatch, lists: Array) -> dict[str, int]:
        signs = np.append(np.sign(self.gains), 0).astype(np.int8).take(lists)
        return {"raised": int(np.sum(signs > 0)), "lowered": int(np.sum(signs < 0))}


@dataclass(frozen=True)
class Fatigue(Rule):
    """Each ignored showing costs an item `penalty`, and `max_shown` of them bar it."""

    name = "fatigue"
    penalty: float
    max_shown: int | None

    def barred(self, batch: UserBatch) -> Rows | None:
        if not (self.max_shown and (ignored := batch.ignored)):
            return None
        return ignored.where(ignored.values >= self.max_shown)

    def user_gains(self, batch: UserBatch) -> Rows | None:
        ignored = batch.ignored
        return ignored and ignored.with_values(-self.penalty * ignored.values.astype(float))

    def counts(self, batch: UserBatch, lists: Array) -> dict[str, int]:
        ignored = batch.ignored or Rows.empty(len(lists))
        return {
            "users_with_ignored": int(np.count_nonzero(ignored.lengths)),
            "ignored_pairs": len(ignored.items),
            "barred_pairs": int(np.sum(ignored.values >= (self.max_shown or np.inf))),
        }
