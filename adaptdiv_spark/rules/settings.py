"""The shop's own rules for its lists, and fatigue."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from adaptdiv_spark.io.tables import PairTable
from adaptdiv_spark.section import Section

MAX_RESERVES = 16
MAX_FATIGUE_RUNS = 30

Count = Annotated[int, Field(ge=1)]


class Reserve(Section):
    """Places in each list for certain items: pins, new items, or "at least one of these"."""

    where: str = Field(min_length=1)
    """A Spark SQL condition on the catalogue's columns: `"age_days < 30"`."""
    count: Count = 1
    """The least number of such items in a list, where the user may have that many. With `ranks`,
    the default is their number."""
    ranks: list[Count] = []
    """The ranks that such items take. Without any, a list that lacks them ends with them."""

    @model_validator(mode="before")
    @classmethod
    def _count_follows_ranks(cls, keys: Any) -> Any:
        ranks = keys.get("ranks") if isinstance(keys, dict) else None
        return {"count": len(ranks), **keys} if ranks and isinstance(ranks, list) else keys

    @model_validator(mode="after")
    def _ranks_fit_the_count(self) -> Self:
        if len(self.ranks) > self.count:
            raise ValueError(f"{len(self.ranks)} ranks need a count of as many; raise count")
        return self


class Rules(Section):
    """The shop's rules. They hold for every list, popular fill included."""

    max_per_value: dict[str, Count] = {}
    """By attribute, the most items of one value in a list: `{ brand = 2 }`."""
    eligible: str | None = None
    """A Spark SQL condition on the catalogue's columns that an item must meet: `"in_stock"`."""
    match: dict[str, str] = {}
    """`{ country = "markets" }`: a user gets only items that have the user's `country`, a column
    of `[users]`, among their `markets`, a column of the catalogue."""
    boost: str | None = None
    """A Spark SQL number on the catalogue's columns, added to relevance: `"0.2 * margin"`."""
    blocked: PairTable | None = None
    """A table of users and the items that they must not get."""
    reserve: list[Reserve] = Field([], max_length=MAX_RESERVES)
    """Write `[[rules.reserve]]` above each reserve."""

    @property
    def expressions(self) -> dict[str, str]:
        """The rules' Spark SQL, by key."""
        found = {"rules.eligible": self.eligible, "rules.boost": self.boost}
        found |= {f"rules.reserve.{n}.where": one.where for n, one in enumerate(self.reserve)}
        return {key: text for key, text in found.items() if text}

    @model_validator(mode="after")
    def _no_rank_is_reserved_twice(self) -> Self:
        ranks = [rank for reserve in self.reserve for rank in reserve.ranks]
        if twice := [rank for rank in ranks if ranks.count(rank) > 1]:
            raise ValueError(f"reserve names rank {twice[0]} twice; give each rank to one reserve")
        return self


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


class Fatigue(Section):
    """Variety from run to run: what a user was shown and ignored sinks, and can be barred."""

    runs: int = Field(0, ge=0, le=MAX_FATIGUE_RUNS)
    """Count each list of this many of the last published runs as shown."""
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
        return bool((self.runs or self.shown) and (self.penalty or self.max_shown))
