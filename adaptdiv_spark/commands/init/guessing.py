"""Guesses what a table's columns mean, from their names and a sample of their cells.

Only `init` guesses, and it writes each guess down for a person to read. A job never does.
"""
# ruff: noqa: SIM905 (as lists, the names would take a line each)

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading import cells, times

_PEOPLE = "user customer visitor client member reader listener account reviewer session".split()
_THINGS = (
    "item offer movie product book article track song video sku game recipe artist content"
).split()
_RATINGS = "rating stars score bookrating overall".split()
_COUNTS = "count plays playcount views clicks quantity weight".split()
_FLAGS = "wasclicked clicked click isclick feedback liked like label purchased".split()
_EVENTS = "event eventtype action interaction behavior behaviour type".split()

NAMES = {
    "user": [*(name + "id" for name in _PEOPLE), *_PEOPLE, "uid", "username"],
    "item": [*(name + "id" for name in _THINGS), *_THINGS, "iid", "asin", "isbn"],
    "time": (
        "timestamp time utcdate datetime date eventtime createdat ts unixreviewtime day"
    ).split(),
    "value": [*_RATINGS, *_FLAGS, *_EVENTS, *_COUNTS, "value"],
    "title": ["title", "name", *(thing + end for thing in _THINGS for end in ("title", "name"))],
    "attribute": (
        "genre genres category categories brand author authors artist tag tags keywords topic "
        "director directors publisher country language color colour"
    ).split(),
}
"""For each role its usual names, the likeliest first, as `plain` spells them."""

_EVENT_WEIGHTS = {
    r"dislike|unlike|remove|skip|hide|return|refund": -1,
    r"impression|shown": 0,
    r"purchase|buy|bought|order|transaction|checkout": 5,
    r"cart|basket|wish|fav|like|save|share": 3,
}
_MOST_KINDS_OF_EVENT = 30
_PLACEHOLDERS = {"(no genres listed)", "n/a", "na", "null", "none", "unknown", "-", "\\n"}
_LIST_SEPARATORS = ("|", ";", ",")
_YEAR_IN_TITLE = r"\((\d{4})\)\s*$"
_WRAPPED_LIST = r"^(?:WrappedArray\(|\[)(.*)[\])]$"
_RARE = 0.1
_LONGEST_VALUE = 40
_SECONDS_IN_1980 = 315_532_800


class Key(NamedTuple):
    """One line of a config."""

    name: str
    value: Any
    comment: str = ""
    active: bool = True
    """A key that is only suggested is written as a comment."""


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def spellings() -> list[str]:
    """The usual names in the ways that headers write them."""
    names = [name for usual in NAMES.values() for name in usual]
    stems = [*_PEOPLE, *_THINGS]
    return [*names, "id", *(f"{stem}{joint}id" for stem in stems for joint in "_- ")]


def column_named(usual: Iterable[str], columns: Sequence[str]) -> str | None:
    return next((column for name in usual for column in columns if plain(column) == name), None)


def name_log_columns(sample: pa.Table) -> list[str]:
    """For a log without a header. MovieLens's order is the custom: user, item, value, time."""
    others = [f"column{place}" for place in range(3, sample.num_columns + 1)]
    timed = [place for place, column in enumerate(sample.columns[2:]) if _holds_dates(column)]
    if timed or len(others) == 2:
        others[timed[0] if timed else 1] = "time"
    if free := [place for place, name in enumerate(others) if name != "time"]:
        others[free[0]] = "value"
    return ["user", "item", *others][: sample.num_columns]


def name_catalogue_columns(sample: pa.Table) -> list[str]:
    names = ["item", *(f"column{place}" for place in range(2, sample.num_columns + 1))]
    if len(names) > 1 and len(sample.column(1).unique()) > 0.9 * len(sample):
        names[1] = "title"
    return names


def log_keys(sample: pa.Table, table: str) -> list[Key]:
    """The keys of `[interactions]` that say what the columns mean."""
    columns = [field.name for field in sample.schema if not pa.types.is_nested(field.type)]
    user, item, time, value = (
        column_named(NAMES[role], columns) for role in ("user", "item", "time", "value")
    )
    keys: list[Key] = []
    for role, named in (("user", user), ("item", item)):
        taken = {user, item, time, value, *(key.value for key in keys)}
        if not (column := named or next((name for name in columns if name not in taken), None)):
            raise InputError(
                f"{table} has no column for the {role}; its columns are {sample.column_names}. A "
                "log needs a row for each time that a user met an item."
            )
        keys.append(Key(role, column, "" if named else "a guess from the order of the columns"))
    if time and np.isfinite(times.seconds(sample[time].drop_null(), None, table, "")).all():
        keys.append(Key("time", time))
    elif time:
        keys += [
            Key("time", time, f"it holds {_texts(sample[time])[0]!r}, so it needs a format", False),
            Key("time_format", "%d/%m/%Y %H:%M", "or is the month first?", False),
        ]
    if value and _texts(sample[value]):
        return keys + _value_keys(value, sample[value].drop_null())
    return [
        *keys,
        Key("value", "", "a rating, count, flag or event; else every row is a like", False),
    ]


def catalogue_keys(sample: pa.Table, log_item: str) -> list[Key]:
    columns = sample.column_names
    item = column_named([plain(log_item), "id", *NAMES["item"]], columns)
    keys = [Key("item", item or columns[0], "" if item else "a guess: the first column")]
    title = column_named(NAMES["title"], columns)
    return [*keys, Key("title", title)] if title else keys


def attribute_keys(sample: pa.Table, item: str, title: str | None) -> dict[str, list[Key]]:
    """The keys of each attribute that the catalogue seems to offer."""
    found = {}
    for name in sample.column_names:
        texts = [] if name == item else _texts(sample[name])
        if name == title:
            if _share_matching(_YEAR_IN_TITLE, texts) > 0.5:
                year = Key("pattern", _YEAR_IN_TITLE, "the year in the title")
                found["decade"] = [Key("column", name), year, Key("bucket", 10)]
        elif texts and (keys := _attribute(name, texts)) is not None:
            found[re.sub(r"\W+", "_", name.casefold())] = [Key("column", name), *keys]
    return found


def _value_keys(name: str, column: pa.ChunkedArray) -> list[Key]:
    numbers = _numbers(column)
    if np.isnan(numbers).mean() > 0.5:
        kinds = sorted({text.casefold() for text in _texts(column)})
        if len(kinds) > _MOST_KINDS_OF_EVENT:
            return [Key("value", name, "neither numbers nor a few kinds of event", False)]
        weights = {
            kind: next((w for words, w in _EVENT_WEIGHTS.items() if re.search(words, kind)), 1)
            for kind in kinds
        }
        comment = "guessed from the names; every kind in the log needs one"
        return [Key("value", name, "kinds of event"), Key("event_weights", weights, comment)]

    numbers = numbers[np.isfinite(numbers)]
    low, high, distinct = numbers.min(), numbers.max(), set(np.unique(numbers))
    if plain(name) not in _COUNTS and (distinct <= {0, 1} or distinct <= {-1, 1}):
        rare = bool(0 < (share := np.mean(numbers > 0)) < _RARE)
        return [
            Key("value", name, f"a flag, set on {share:.1%} of the first rows"),
            Key("positive_weight", 5, "with other_weight, what was only shown counts too", rare),
            Key("other_weight", 1, "this gives a history to users who never click", rare),
        ]
    if plain(name) in _RATINGS or (plain(name) not in _COUNTS and high <= 10):
        top = next((scale for scale in (5, 10, 100) if scale / 2 < high <= scale), high)
        liked = round(float(min(0.8 * top, high)), 6)
        return [
            Key("value", name, f"ratings from {low:g} to {high:g}"),
            Key("positive_from", int(liked) if liked.is_integer() else liked, "the lowest like"),
        ]
    return [
        Key("value", name, f"counts from {low:g} to {high:g}"),
        Key("value_scale", "log", 'or "linear"'),
    ]


def _attribute(name: str, texts: list[str]) -> list[Key] | None:
    """None for a column that would not group items: ids, prices, prose, or one value for all."""
    missing = sorted({text for text in texts if text.casefold() in _PLACEHOLDERS})
    keys = [Key("missing", missing)] if missing else []
    texts = [text for text in texts if text not in missing]
    if len(set(texts)) < 2:
        return None
    numbers = _numbers(pa.chunked_array([texts]))
    if np.isfinite(numbers).all():
        if "year" in plain(name):
            return [*keys, Key("bucket", 10, "decades")]
        if plain(name).removesuffix("id") not in NAMES["attribute"]:
            return None
    if _share_matching(_WRAPPED_LIST, texts) > 0.9:
        keys.append(Key("pattern", _WRAPPED_LIST, "what the brackets hold"))
        texts = [re.sub(_WRAPPED_LIST, r"\1", text) for text in texts]
    shares = {mark: _share_matching(re.escape(mark), texts) for mark in _LIST_SEPARATORS}
    if mark := next((mark for mark, share in shares.items() if share > _RARE), None):
        keys.append(Key("separator", mark))
        texts = [part.strip() for text in texts for part in text.split(mark)]
    groups = len(set(texts)) <= len(texts) / 2 and np.mean([*map(len, texts)]) <= _LONGEST_VALUE
    return keys if groups or plain(name) in NAMES["attribute"] else None


def _holds_dates(column: pa.ChunkedArray) -> bool:
    return bool((times.seconds(column.drop_null(), None, "", "") > _SECONDS_IN_1980).all())


def _numbers(column: pa.ChunkedArray) -> Array:
    """A doubtful decimal mark changes no guess, and the job will ask about it."""
    in_commas = _share_matching(r"^-?\d+,\d\d?$", _texts(column[:1000])) > 0
    return cells.numbers(column, "," if in_commas else ".", "", "")


def _texts(column: pa.ChunkedArray) -> list[str]:
    """The cells that are not empty, or the elements of arrays. Nothing for other nested types."""
    values = column.combine_chunks()
    values = values.flatten() if hasattr(values.type, "value_field") else values
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        return []
    return [text for text in values.cast(pa.string()).to_pylist() if text]


def _share_matching(pattern: str, texts: Sequence[str]) -> float:
    return sum(bool(re.search(pattern, text)) for text in texts) / max(len(texts), 1)
