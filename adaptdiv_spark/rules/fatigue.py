"""`[fatigue]`: what a user was shown and ignored sinks in their list, and can be barred."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, model_validator

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.io import times
from adaptdiv_spark.io.tables import Interactions, PairTable
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.rules.rule import BlockStep, Rule, UserBatch
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.grouping import Part, empty_part
from adaptdiv_spark.users.rows import Rows

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config
    from adaptdiv_spark.dataset.block import Block
    from adaptdiv_spark.dataset.catalogue import Catalogue
    from adaptdiv_spark.dataset.dataset import Dataset
    from adaptdiv_spark.dataset.job import Job
    from adaptdiv_spark.rerank.plan import Plan

MAX_SHOWINGS = 1_000
"""The most that `fatigue.runs` times `rerank.count` may be."""
_YEAR_1973 = 1e8
"""A smaller time only numbers a log's rows, and cannot be compared with that of a run."""


class ShownTable(PairTable):
    """Impressions: one row each time a user was shown an item."""

    time: str | None = None
    """The column of times, written as in `[interactions]`."""
    time_format: str | None = None
    """A `strptime` pattern, as in `[interactions]`."""
    window_days: float | None = Field(None, gt=0)
    """Showings more than this many days before `interactions.as_of`, or now, are forgotten."""

    @model_validator(mode="after")
    def _keys_have_their_column(self) -> Self:
        if (self.time_format or self.window_days) and not self.time:
            raise ValueError("time_format and window_days need a time column; set time")
        return self


class FatigueSettings(Section):
    """Variety from run to run: what a user was shown and ignored sinks, and can be barred."""

    runs: int | None = Field(None, ge=0, le=30)
    """Count the lists of this many of the last nights as shown. 0 turns fatigue off, also where
    `shown` is set."""
    penalty: float = Field(0.2, ge=0)
    """Taken from an item's relevance for each showing that drew no positive row."""
    max_shown: int | None = Field(None, ge=1)
    """An item with this many such showings is barred for the user."""
    shown: ShownTable | None = None
    """What users really saw, in place of `runs`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.runs and self.shown:
            raise ValueError("set either runs or shown, not both")
        if self.runs and (self.max_shown or 0) > self.runs:
            raise ValueError(
                f"{self.runs} runs never show an item {self.max_shown} times; lower max_shown, or "
                "raise runs"
            )
        return self

    @property
    def is_on(self) -> bool:
        has_showings = self.shown if self.runs is None else self.runs
        return bool(has_showings and (self.penalty or self.max_shown))

    @property
    def nights(self) -> int:
        """How many published runs it reads."""
        return (self.runs or 0) * self.is_on


@dataclass(frozen=True)
class Fatigue(Rule):
    """Its rows hold, by user and item, the number of showings that drew no positive row."""

    name = "fatigue"
    penalty: float
    max_shown: int | None
    runs: list[str] | None
    """The ids of the runs that it counts, the newest first. None with `fatigue.shown`."""

    @classmethod
    def check_config(cls, config: "Config") -> None:
        shown = config.fatigue.shown
        if (showings := (config.fatigue.runs or 0) * config.rerank.count) > MAX_SHOWINGS:
            raise ValueError(
                f"fatigue.runs times rerank.count is {showings:,}; the limit is {MAX_SHOWINGS:,}"
            )
        if shown and config.interactions.as_of and not shown.time:
            raise ValueError("as_of must cut fatigue.shown too; set fatigue.shown.time")

    @classmethod
    def source(cls, config: "Config") -> tuple[str, Any] | None:
        if not config.fatigue.is_on:
            return None
        if shown := config.fatigue.shown:  # read as a log, so that as_of cuts it too
            as_log = Interactions(**shown.model_dump(), as_of=config.interactions.as_of)
            return "fatigue.shown", as_log
        return "fatigue.runs", config.fatigue.runs

    @classmethod
    def step(cls, job: "Job", config: "Config", catalogue: "Catalogue") -> BlockStep:
        return partial(_ignored, config.fatigue.runs, config.interactions.time_zone)

    @classmethod
    def of(cls, dataset: "Dataset", config: "Config") -> Self | None:
        own = config.fatigue
        runs = None if own.shown else dataset.inputs.shown_runs[: own.runs]
        return cls(own.penalty, own.max_shown, runs) if own.is_on else None

    def barred(self, batch: UserBatch) -> Rows | None:
        if not (self.max_shown and (ignored := batch.tables.get(self.name))):
            return None
        return ignored.where(ignored.values >= self.max_shown)

    def user_gains(self, batch: UserBatch) -> Rows | None:
        ignored = batch.tables.get(self.name)
        return ignored and ignored.with_values(-self.penalty * ignored.values.astype(float))

    def counts(self, batch: UserBatch, lists: Array, sources: Any = None) -> dict[str, int]:
        ignored = batch.tables.get(self.name) or Rows.empty(len(lists))
        return {
            "users_with_ignored": int(np.count_nonzero(ignored.lengths)),
            "ignored_pairs": len(ignored.items),
            "barred_pairs": int(np.sum(ignored.values >= (self.max_shown or np.inf))),
        }

    def summary(self, counts: dict[str, Any], plan: "Plan", notes: list[str]) -> Any:
        return counts if self.runs is None else counts | {"runs": self.runs}


def _ignored(runs: int | None, zone: str, block: "Block", impressions: Part | None) -> Part:
    """A positive row answers every showing of its item up to its own time, on any shelf.

    Where the two have no times that can be compared, it answers them all.
    """
    if not (showings := block.shown if runs else impressions):
        return empty_part(len(block.keys))
    shown, item_ids = showings.rows, showings.item_ids
    if runs:  # other arms and shelves may look further back
        shown = shown.where(shown.values < runs)
    log = Rows.stack([part.rows for part in (block.log, block.earlier) if part])
    owners = log.owners[log.positive] % len(block.keys)
    starts = np.searchsorted(np.sort(owners), np.arange(len(block.keys) + 1))
    positive = log.gather(starts, np.flatnonzero(log.positive)[np.argsort(owners, kind="stable")])
    liked = Part(block.log.item_ids, positive).numbered_as(item_ids)
    shown_at = np.zeros(len(shown.items)) if shown.times is None else shown.times
    liked_at = np.full(len(liked.items), np.inf)
    if liked.times is not None and shown.times is not None:
        is_dated = liked.times >= (_YEAR_1973 if runs else -np.inf)
        liked_at = np.where(is_dated, times.last_instants(liked.times, zone), np.inf)

    starts = np.zeros(len(block.keys) + 1, np.int64)
    items, counts = (np.empty(len(shown.items) + 1, np.int32) for _ in range(2))
    scratch = (np.full(len(item_ids), -np.inf), np.zeros(len(item_ids), np.int32))
    _count(
        (shown.starts, shown.items, shown_at),
        (liked.starts, liked.items, liked_at),
        scratch,
        (starts, items, counts),
    )
    size = starts[-1]
    counts = counts[:size].astype(np.min_scalar_type(counts[:size].max(initial=0)))
    return Part(item_ids, Rows(starts, items[:size].copy(), counts, np.zeros(size, bool)))


@kernel
def _count(
    shown: tuple[Array, Array, Array],
    liked: tuple[Array, Array, Array],
    scratch: tuple[Array, Array],
    result: tuple[Array, Array, Array],
) -> None:
    shown_starts, shown_items, shown_at = shown
    liked_starts, liked_items, liked_at = liked
    (last_liked, showings), (starts, items, counts) = scratch, result
    size = 0
    for user in range(len(starts) - 1):
        for row in range(liked_starts[user], liked_starts[user + 1]):
            last_liked[liked_items[row]] = max(last_liked[liked_items[row]], liked_at[row])
        for row in range(shown_starts[user], shown_starts[user + 1]):
            item = items[size] = shown_items[row]
            ignored = shown_at[row] > last_liked[item]
            size += ignored & (showings[item] == 0)
            showings[item] += ignored
        for row in range(starts[user], size):
            counts[row], showings[items[row]] = showings[items[row]], 0
        for item in liked_items[liked_starts[user] : liked_starts[user + 1]]:
            last_liked[item] = -np.inf
        starts[user + 1] = size
