"""What a rule is, and what it is told of users.

To add a rule, subclass `Rule` in a file of its own, override the hooks that it needs, and name it
in `registry.RULES`. Reading, the re-ranker, `explain` and the run's summary need no change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config
    from adaptdiv_spark.dataset.block import Block
    from adaptdiv_spark.dataset.catalogue import Catalogue
    from adaptdiv_spark.dataset.dataset import Dataset
    from adaptdiv_spark.dataset.job import Job
    from adaptdiv_spark.io.expressions import Result
    from adaptdiv_spark.rerank.plan import Plan

BlockStep = Callable[["Block", Part | None], Part | Rows | None]


@dataclass(frozen=True)
class UserBatch:
    """Some users, with all that the re-ranker is told of each. What the job lacks is None."""

    users: Users
    candidates: Rows | None = None
    tables: Mapping[str, Rows] = field(default_factory=dict)
    """Each rule's rows for these users, by the rule's name."""
    taken: Rows | None = None
    """The items on each user's earlier shelves. They are always barred."""
    segments: Array | None = None
    """(users,) each user's place in `Dataset.segments`, or -1."""
    log: Rows | None = None
    """The log's own rows, with repeats and times, where the model needs them."""

    @classmethod
    def stack(cls, parts: Sequence["UserBatch"]) -> "UserBatch":
        first = parts[0]
        tables = {name: Rows.stack([one.tables[name] for one in parts]) for name in first.tables}
        rows: dict[str, Any] = {
            name: Rows.stack([getattr(one, name) for one in parts]) for name in first._own_rows()
        }
        if first.segments is not None:
            rows["segments"] = np.concatenate([one.segments for one in parts])
        return cls(Users.stack([one.users for one in parts]), tables=tables, **rows)

    def take(self, users: Array) -> "UserBatch":
        tables = {name: rows.take(users) for name, rows in self.tables.items()}
        rows: dict[str, Any] = {name: own.take(users) for name, own in self._own_rows().items()}
        if self.segments is not None:
            rows["segments"] = self.segments[users]
        return UserBatch(self.users.take(users), tables=tables, **rows)

    def _own_rows(self) -> dict[str, Rows]:
        return {name: rows for name, rows in vars(self).items() if isinstance(rows, Rows)}


class Columns(NamedTuple):
    """What a rule reads of the catalogue and of `[users]`, each by the config key that asks."""

    expressions: Mapping[str, tuple[str, "Result"]] = {}
    """SQL on the catalogue. `Catalogue.computed` then has its value for each row."""
    of_items: Mapping[str, str] = {}
    """These go into `Catalogue.columns`."""
    of_users: Mapping[str, str] = {}
    """These go into `Block.user_columns`, for the rule's `step`."""


class Rule:
    """The class methods say what to read and check. An instance is the rule at work.

    Every hook is optional. `config` is that of one shelf of one arm.
    """

    name: ClassVar[str]
    """Its heading in `explain` and in `run.json`."""
    Settings: ClassVar[type[Section]] = Section
    """Its keys in `[rules]`."""

    @classmethod
    def check_config(cls, config: "Config") -> None:
        """Raise `ValueError` if its keys do not agree with other sections."""

    @classmethod
    def columns(cls, config: "Config") -> Columns:
        return Columns()

    @classmethod
    def source(cls, config: "Config") -> tuple[str, Any] | None:
        """For a rule with rows for each user: the config key that they come from, and its value.

        A `Table` is read into the blocks. Arms and shelves with equal values share the rows.
        """
        return None

    @classmethod
    def step(cls, job: "Job", config: "Config", catalogue: "Catalogue") -> BlockStep:
        """What makes those rows, from a block that still has its log and the table as read.

        They come back as `batch.tables[name]`, a `Part` with the dataset's numbers for its items.
        """
        return lambda _block, table: table

    @classmethod
    def check(cls, dataset: "Dataset", config: "Config") -> None:
        """Raise `InputError`, before any training, if the rule cannot hold on this data."""

    @classmethod
    def of(cls, dataset: "Dataset", config: "Config") -> Self | None:
        """The rule at work, or None where the config does not ask for it."""
        return None

    def barred(self, batch: UserBatch) -> Rows | None:
        """Items that single users must not get. Bars apply before the candidate cut."""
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
        """(items,) added to relevance for everybody, after the candidate cut."""
        return None

    def user_gains(self, batch: UserBatch) -> Rows | None:
        """Values added to relevance for single users."""
        return None

    def counts(self, batch: UserBatch, lists: Array, sources: Array) -> dict[str, Any]:
        """What the rule did to these (users, length) lists. The batches' counts are added up."""
        return {}

    def summary(self, counts: dict[str, Any], plan: "Plan", notes: list[str]) -> Any:
        """Its entry in `run.json`, from everybody's counts. It may add to the run's notes."""
        return counts


class Bar(Rule):
    """Bars the items of the table that has its name."""

    def barred(self, batch: UserBatch) -> Rows | None:
        return batch.tables.get(self.name)


class Disliked(Bar):
    name = "disliked"


class MetEarlier(Bar):
    """What `candidates.exclude` leaves out of the rows that are too old to learn from."""

    name = "history before the window"


class OnEarlierShelf(Rule):
    name = "earlier shelves"

    def barred(self, batch: UserBatch) -> Rows | None:
        return batch.taken
