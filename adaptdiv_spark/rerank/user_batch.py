"""Some users, with all that the re-ranker is told of each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from adaptdiv_spark.arrays import Array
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
