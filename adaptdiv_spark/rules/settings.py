"""The shop's own rules for its lists, and fatigue."""

from typing import Self

from pydantic import Field, model_validator

from adaptdiv_spark.io.tables import PairTable
from adaptdiv_spark.rules.registry import Rules  # noqa: F401
from adaptdiv_spark.section import Section

MAX_FATIGUE_RUNS = 30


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
