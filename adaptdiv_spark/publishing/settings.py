"""Where a run is published, what it must pass first, and how its lists are judged afterwards."""

from typing import Self

from pydantic import Field, field_validator

from adaptdiv_spark.section import Section


class Output(Section):
    """Where runs and models go."""

    path: str = Field("out", min_length=1)
    """A folder or URI."""
    profiles: bool = False
    """Also write each user's length, entropy, quadrant and weight on each attribute."""
    report_user_ids: bool = False
    """Name the users whose lists report.html shows as samples. By default they are numbered."""
    keep_runs: int | None = Field(None, ge=1)
    """After publishing, delete all but this many runs, and those that `fatigue` and `readout`
    need. By default every run is kept."""
    catalog_table: str | None = None
    """A table of Spark's catalog, such as `shop.lists`, that shows the lists of `LATEST`."""

    @field_validator("catalog_table")
    @classmethod
    def _plain_name(cls, name: str | None) -> str | None:
        if name is not None and not all(part.isidentifier() for part in name.split(".")):
            raise ValueError("use letters, digits and underscores, as in shop.lists")
        return name

    @property
    def of_similar(self) -> Self:
        """Where `adaptdiv similar` publishes."""
        own = {"path": f"{self.path}/similar", "profiles": False, "catalog_table": None}
        return self.model_copy(update=own)


class Gates(Section):
    """Checks that a run must pass before it is published. A share of 1 lets everything pass."""

    max_age_hours: float | None = Field(None, gt=0)
    """The most by which the log's newest row may precede the run's start, or `as_of`."""
    max_row_drop: float = Field(0.5, ge=0, le=1)
    """The largest share by which the log's usable rows may fall since the last run."""
    max_item_drop: float = Field(0.5, ge=0, le=1)
    """The largest share by which the eligible items may fall since the last run."""
    max_user_drop: float = Field(0.5, ge=0, le=1)
    """The largest share by which the users who get a list may fall since the last run."""
    max_short_share: float = Field(1, ge=0, le=1)
    """The largest share of users whose list is short or empty."""
    max_popular_share: float = Field(1, ge=0, le=1)
    """The largest share of users who get popular items only."""
    max_list_change: float | None = Field(None, ge=0, le=1)
    """The largest share of returning users' items that may be new since the last run."""


class ReadoutSettings(Section):
    """How `readout` compares the arms of an experiment."""

    value: str | None = Field(None, min_length=1)
    """A SQL number on the log's columns, summed for each user: `"Quantity * UnitPrice"`. The
    verdict then rests on it, and else on the number of positive rows."""
