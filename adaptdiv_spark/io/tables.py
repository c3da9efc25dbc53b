"""The input tables: where each is, how it is written, and what its columns mean."""

import codecs
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, ValidationInfo, field_validator, model_validator

from adaptdiv_spark.section import Section


class Table(Section):
    """The keys that every input table takes."""

    path: str | None = Field(None, min_length=1)
    """A file, folder, glob, URI, or Delta or Iceberg table. Relative to the working directory."""
    catalog_table: str | None = None
    """A table of Spark's catalog, in place of `path`."""
    format: Literal["text", "parquet", "json", "orc"] | None = None
    """By default the ending tells: `.parquet`, `.orc`, `.jsonl`, `.json`, or else text."""
    query: str | None = None
    """Spark SQL that reshapes the table first. It reads from `source`."""
    separator: str | None = Field(None, min_length=1)
    """By default the one of `::`, comma, semicolon, tab and `|` that yields the named columns."""
    columns: list[str] | None = Field(None, min_length=1)
    """The column names of a text file that has no header."""
    encoding: str = "utf-8"
    """Of a text file: any name that Python knows."""
    quoted: bool | None = None
    """Whether `"` encloses fields. By default yes; with tabs or `::` only if the first rows fit."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Needed only where a number such as `1,234` could mean either."""
    time_zone: str = "UTC"
    """The zone of dates and times that name none, such as `Asia/Tokyo`."""
    missing: list[str] = []
    """What stands for an empty field of a text file, or for no id in any table, such as `null`."""
    malformed_share: float = Field(0, ge=0, lt=1)
    """The share of rows that may be malformed. They are left out and counted."""

    _aliases: Mapping[str, str] = {}

    def known_as(self, aliases: Mapping[str, str]) -> Self:
        """The same table for a caller that knows some config keys by other names."""
        table = self.model_copy()
        table._aliases = aliases
        return table

    def alias(self, key: str) -> str:
        """What the caller knows a config key by, for messages: `items.item` may be `--item`."""
        return self._aliases.get(key, key)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError('unknown encoding; use a name such as "cp1252" or "utf-16"') from None

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            return name if name == "UTC" else ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError('unknown time zone; use a name such as "Europe/Paris"') from None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.path and self.catalog_table:
            raise ValueError("set either path or catalog_table, not both")
        return self

    def named_columns(self) -> dict[str, str]:
        """The column that each key names, for the keys that are set."""
        keys = ("user", "item", "value", "time", "score", "rank", "feature")
        return {key: name for key in keys if (name := getattr(self, key, None))}

    def id_columns(self) -> list[str]:
        return [name for key, name in self.named_columns().items() if key in ("user", "item")]


class UserTable(Table):
    user: str = "user"
    """The column of user ids: text or integers."""


class ItemTable(Table):
    item: str = "item"
    """The column of item ids: text or integers."""


class PairTable(ItemTable, UserTable):
    """One row for a user and an item."""


class Interactions(PairTable):
    """The log: one row each time a user met an item."""

    time: str | None = None
    """The column of times: ISO 8601, or epoch seconds or milliseconds."""
    time_format: str | None = None
    """A `strptime` pattern, such as `%d/%m/%Y`, for any other form. `%s` is an epoch number."""
    value: str | None = None
    """The column with a rating, a count, a click flag or a kind of event."""
    positive_from: float | None = None
    """For ratings: the lowest value that is positive."""
    value_scale: Literal["log", "linear"] | None = None
    """For counts: a positive row's weight is multiplied by ln(1 + value), or by the value."""
    event_weights: dict[str, float] | None = None
    """For kinds of event: the weight of each. Above 0 it is positive, and below 0 a dislike."""
    undoes: dict[str, str] | None = None
    """For kinds of event: `{ remove_from_cart = "add_to_cart" }` takes back one such event, and is
    no dislike. By default a kind that weighs below 0 undoes the kind that its name matches."""
    positive_weight: float = Field(1, gt=0)
    """The weight of a positive row."""
    other_weight: float = 0
    """The weight of any other row. Below 0 it is evidence against the item."""
    repeats: Literal["sum", "last"] = "sum"
    """Whether a user's rows for one item add up, or the latest stands alone."""
    as_of: datetime | None = None
    """Rows from this instant on are left out, for a backfill. `--as-of` sets it."""
    window_days: float | None = Field(None, gt=0)
    """Only so many days before `as_of`, or now, are learnt from. Older rows still bar items."""

    @field_validator("as_of", mode="before")
    @classmethod
    def _midnight(cls, day: Any) -> Any:
        return datetime.combine(day, time()) if type(day) is date else day

    @field_validator("as_of")
    @classmethod
    def _zoned(cls, instant: datetime | None, info: ValidationInfo) -> datetime | None:
        """An `as_of` that names no zone is on the log's clock."""
        if instant is None or instant.tzinfo:
            return instant
        return instant.replace(tzinfo=ZoneInfo(info.data.get("time_zone", "UTC"))).astimezone(UTC)

    @model_validator(mode="after")
    def _keys_have_their_columns(self) -> Self:
        needs = {
            "value": ("positive_from", "value_scale", "event_weights", "undoes"),
            "time": ("time_format", "as_of", "window_days"),
        }
        for column, keys in needs.items():
            for key in keys:
                if getattr(self, key) is not None and not getattr(self, column):
                    raise ValueError(f"{key} needs a {column} column; set {column}")
        if self.repeats == "last" and not self.time:
            raise ValueError('repeats = "last" needs a time column; set time')
        if self.event_weights and self.value_scale:
            raise ValueError("set either event_weights or value_scale, not both")
        if self.event_weights and (self.positive_weight, self.other_weight) != (1, 0):
            raise ValueError(
                "event_weights gives every row its weight; remove positive_weight and other_weight"
            )
        weights = {(kind.strip().casefold(), w) for kind, w in (self.event_weights or {}).items()}
        if len(weights) > len(dict(weights)):
            raise ValueError("event_weights has two weights for one kind; letter case is ignored")
        return self


class Items(ItemTable):
    """The catalogue. Only these items are recommended; without it, the log's items are."""

    title: str | None = None
    """The column by which people know an item. By default `title` or `name`, if there is one."""
    product: str | None = None
    """The column that joins sizes and colours into one item. The log is mapped to it."""


class Users(UserTable):
    """The users who get lists."""

    segment: str | None = None
    """The column, such as a country, by which trends and the fill are counted."""


class CandidateTable(PairTable):
    """Candidates from another recommender."""

    score: str = "score"
    """The column of scores."""
    lower_is_better: bool | None = None
    """True for ranks or distances. It must be set where the column looks like either."""
    probabilities: bool = False
    """Whether a score is the probability that the user takes the item, as `max_loss` needs."""


class ListTable(PairTable):
    """Finished lists."""

    rank: str = "rank"
    """The column of ranks. The lowest comes first."""
