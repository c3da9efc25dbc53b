"""Instants from a column of timestamps, dates, epoch numbers or text."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells

DAY = 86_400.0
EPOCH = "%s"
"""The `time_format` of numbers that count from 1970, even if their digits read as dates."""

_LATEST_EPOCH_SECONDS = 1e11  # the year 5138: a larger number counts in a finer unit
_YEAR_1, _YEAR_10000 = -62_135_596_800, 253_402_300_800
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_PLAIN_TYPES = (
    pa.int64(),
    pa.float64(),
    *(pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in ("UTC", None)),
)

_YEAR, _MONTH, _DAY = r"(19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_HOUR, _SIXTY = r"([01]\d|2[0-3])", r"[0-5]\d"
_DATE_IN_DIGITS = re.compile(
    rf"{_YEAR}{_MONTH}{_DAY}({_HOUR}({_SIXTY}({_SIXTY}(\d\d\d)?)?)?)?"
    rf"|({_DAY}{_MONTH}|{_MONTH}{_DAY}){_YEAR}({_HOUR}{_SIXTY}({_SIXTY})?)?"
    rf"|\d\d{_MONTH}{_DAY}{_HOUR}{_SIXTY}{_SIXTY}"
)
_DIGITS_OF_DATES = (7, 8, 10, 11, 12, 14, 17)
_SAMPLE = 16


def seconds(
    column: pa.ChunkedArray, time_format: str | None, what: str, key: str, zone: str = "UTC"
) -> Array:
    """float64 seconds since 1970 in UTC. Dates and times that name no zone are in `zone`.

    NaN for a cell that is null or unreadable, outside the years 1 to 9999, or a number whose
    digits read as a date.
    """
    instants = _seconds(column, time_format, what, key, zone)
    if len(instants) and not _YEAR_1 <= instants.min() <= instants.max() < _YEAR_10000:
        return np.where((instants >= _YEAR_1) & (instants < _YEAR_10000), instants, np.nan)
    return instants


def resolution(instants: Array, zone: str = "UTC") -> float:
    """The seconds that each time stands for: a day if these are dates alone, and else 0.

    The values tell, not the type, since exports often write a date as its midnight.
    """
    on_the_clock = instants + _offsets(instants, zone)
    midnights = np.count_nonzero(on_the_clock % DAY == 0)
    return DAY if 2 * midnights > np.count_nonzero(~np.isnan(instants)) else 0.0


def last_instants(instants: Array, zone: str = "UTC") -> Array:
    """The latest that each row can have happened: for a date alone, the end of that day."""
    if not resolution(instants, zone):
        return instants
    clock = instants + _offsets(instants, zone)
    return np.where(clock % DAY == 0, _from_clock(clock + DAY, zone) - 0.001, instants)


def on_the_clock(instants: Array, zone: str) -> pa.TimestampArray:
    """What the zone's clocks show at these instants, as timestamps without a zone."""
    return _timestamps(instants + _offsets(instants, zone), None)


def with_zone(rows: pa.Table, zone: str) -> pa.Table:
    """The table with every timestamp as an instant in microseconds, which is what SQL takes."""
    for place, field in enumerate(rows.schema):
        if pa.types.is_timestamp(field.type):
            instants = _timestamps(seconds(rows[place], None, "", "", zone), "UTC")
            rows = rows.set_column(place, field.name, instants)
    return rows


def _timestamps(instants: Array, zone: str | None) -> pa.TimestampArray:
    ticks = np.round(np.nan_to_num(instants) * 1e6).astype(np.int64)
    return pa.array(ticks, pa.timestamp("us", zone), mask=np.isnan(instants))


def _offsets(instants: Array, zone: str) -> Array:
    """The seconds by which the zone's clocks are ahead of UTC at each instant."""
    if zone == "UTC":
        return np.zeros(len(instants))
    whole = np.nan_to_num(instants).clip(_YEAR_1, _YEAR_10000).astype(np.int64)
    local = pc.local_timestamp(pa.array(whole, pa.timestamp("s", zone)))
    return local.cast(pa.int64()).to_numpy() - whole


def _from_clock(readings: Array, zone: str) -> Array:
    """The instants at which the zone's clocks show these times.

    An hour that clocks repeat is taken the first time, and one that they skip is moved on.
    """
    if zone == "UTC":
        return readings
    before, after = (_offsets(readings + shift, zone) for shift in (-DAY, DAY))
    has_changed = _offsets(readings - before, zone) != before
    exists = _offsets(readings - after, zone) == after
    return readings - np.where(has_changed & exists, after, before)


def _seconds(
    column: pa.ChunkedArray, time_format: str | None, what: str, key: str, zone: str
) -> Array:
    kind = column.type
    if pa.types.is_date(kind):
        return _seconds(column.cast(pa.timestamp("ms")), None, what, key, zone)
    if pa.types.is_timestamp(kind):
        ticks = cells.floats(column.cast(pa.int64())) / _TICKS_A_SECOND[kind.unit]
        return ticks if kind.tz else _from_clock(ticks, zone)
    if kind == pa.bool_() or not (cells.is_text(kind) or cells.is_number(kind)):
        raise InputError(
            f"{what} holds {kind}, which does not say on which day a row is. Set {key}.time to a "
            "column of timestamps, dates or epoch numbers, or leave it out."
        )
    if time_format and time_format != EPOCH:
        own = "UTC" if "%z" in time_format.lower() else zone
        return cells.by_distinct(column, lambda texts: _by_pattern(texts, time_format, own))
    if not cells.is_text(kind):
        return _from_numbers(cells.floats(column), time_format)
    if (typed := cells.cast_to_first(column, _PLAIN_TYPES)) is not None:
        return _seconds(typed, time_format, what, key, zone)
    numbers = cells.by_distinct(column, lambda texts: [_number(text) for text in texts])
    written = cells.by_distinct(column, lambda texts: _by_iso_8601(texts, zone))
    return np.where(np.isnan(numbers), written, _from_numbers(numbers, time_format))


def _from_numbers(ticks: Array, time_format: str | None) -> Array:
    """Epoch seconds, milliseconds, microseconds or nanoseconds, told apart by their size."""
    low, high = np.fmin.reduce(ticks, initial=np.inf), np.fmax.reduce(ticks, initial=-np.inf)
    for digits in () if time_format else _DIGITS_OF_DATES:
        first, last = 10.0 ** (digits - 1), 10.0**digits
        if low < last and high >= first:
            inside = (
                slice(None) if first <= low <= high < last else (ticks >= first) & (ticks < last)
            )
            if _read_as_dates(ticks[inside], digits):
                ticks = np.where((ticks >= first) & (ticks < last), np.nan, ticks)
    if max(-low, high) > _LATEST_EPOCH_SECONDS:
        for _finer_unit in ("ms", "us", "ns"):
            ticks = np.where(np.abs(ticks) > _LATEST_EPOCH_SECONDS, ticks / 1000, ticks)
    return ticks


def _read_as_dates(numbers: Array, digits: int) -> bool:
    """Whether most of a sample does. A day or month that comes first may have lost its zero."""
    sample = numbers[:: len(numbers) // _SAMPLE + 1]
    width = digits + (digits in (7, 11))
    texts = [f"{number:0{width}.0f}" for number in sample[~np.isnan(sample)].tolist()]
    return 2 * sum(bool(_DATE_IN_DIGITS.fullmatch(text)) for text in texts) > len(texts)


def _number(text: str) -> float:
    return float(text) if re.fullmatch(r"[-+]?\d+\.?\d*([eE][-+]?\d+)?", text) else np.nan


def _by_iso_8601(texts: list[str], zone: str) -> Array:
    plain = np.array([text.removesuffix(" UTC") for text in texts], object)
    dated = np.array([bool(re.match(r"\d{4}([-/.]\d\d?[-/.]|-\d\d$|\d{4}T)", t)) for t in plain])
    zoned = np.array([bool(re.search(r"[T ].*[Z+-]", text)) for text in plain])
    in_utc = plain != np.array(texts, object)
    instants = np.full(len(texts), np.nan)
    # Apart, because pandas gives a time without a zone the offset of the time before it.
    for kind, own in ((zoned, "UTC"), (in_utc & ~zoned, "UTC"), (~in_utc & ~zoned, zone)):
        if (group := dated & kind).any():
            instants[group] = _by_pattern(plain[group].tolist(), "ISO8601", own)
    return instants


def _by_pattern(texts: list[str], pattern: str, zone: str) -> Array:
    import pandas as pd

    # pandas reads these two words as the present, whatever the pattern.
    written = [None if text in ("now", "today") else text for text in texts]
    try:
        instants = pd.to_datetime(written, format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise InputError(f"The time_format {pattern!r} is no strptime pattern: {error}") from None
    readings = (instants - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy(float)
    return _from_clock(readings, zone)
