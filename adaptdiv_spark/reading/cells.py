"""Ids, numbers and times from a column, whether it is typed or holds text as people write it.

Each function gives NaN for a cell that is null or that it cannot read.
"""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

TRUTHS = {
    **dict.fromkeys(["true", "yes", "t", "y"], 1.0),
    **dict.fromkeys(["false", "no", "f", "n"], 0.0),
}
_LATEST_EPOCH_SECONDS = 1e11  # the year 5138: a larger number counts in a finer unit


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_id(kind: pa.DataType) -> bool:
    return is_text(kind) or pa.types.is_integer(kind) or getattr(kind, "scale", None) == 0


def ids(column: pa.ChunkedArray) -> pa.StringArray:
    """Ids as text. The empty text is null."""
    text = column.cast(pa.string()).combine_chunks()
    empty = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(empty, None, text) if pc.any(empty).as_py() else text


def numbers(column: pa.ChunkedArray, decimal: str | None, what: str, key: str) -> Array:
    """float64. True and yes are 1, false and no are 0.

    `decimal` is the decimal mark; None to refuse `1,234`, and "?" to refuse `1.234` too.
    """
    if not is_text(column.type):
        return _floats(column)
    doubtful = rf"[-+]?[1-9]\d{{0,2}}{'[.,]' if decimal == '?' else ','}\d{{3}}"

    def read(texts: "pd.Series") -> "pd.Series":
        import pandas as pd

        if decimal not in (".", ",") and (unclear := texts[texts.str.fullmatch(doubtful)]).size:
            raise InputError(
                f"{what} holds {unclear.iloc[0]!r}, where the mark may be decimal or may group "
                f'thousands. Set {key}.decimal to "." or ",".'
            )
        plain = texts.str.replace("[\u00a0\u202f]", "", regex=True).str.replace("\u2212", "-")
        for grouping, mark in (",", "."), (".", ","):
            if decimal != grouping:
                grouped = rf"[-+]?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+([{mark}]\d+)?"
                # Unless the config says otherwise, the one point of 1.234 is decimal.
                certain = (decimal == mark) | (plain.str.count("[.,]") > 1)
                plain = plain.mask(
                    plain.str.fullmatch(grouped) & certain, plain.str.replace(grouping, "")
                )
        plain = plain if decimal == "." else plain.str.replace(",", ".")
        return pd.to_numeric(plain, errors="coerce").fillna(texts.str.casefold().map(TRUTHS))

    if decimal in (None, ".") and _casts(column[:100], pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return _floats(column)
    return by_distinct(column, read)


def seconds(column: pa.ChunkedArray, time_format: str | None) -> Array:
    """float64 seconds since 1970 in UTC."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(column.type):
        ticks = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
        return _floats(column.cast(pa.int64())) / ticks
    if not time_format:
        if not is_text(column.type):
            return _epoch_seconds(_floats(column))
        for kind in (pa.int64(), pa.timestamp("us", "UTC"), pa.timestamp("us")):
            if _casts(column[:100], kind):
                with contextlib.suppress(pa.ArrowInvalid):
                    return seconds(column.cast(kind), None)

    def read(texts: "pd.Series") -> "pd.Series":
        import pandas as pd

        def parse(written: "pd.Series") -> "pd.Series":
            instants = pd.to_datetime(
                written, format=time_format or "ISO8601", utc=True, errors="coerce"
            )
            return (instants - pd.Timestamp(0, tz="UTC")).dt.total_seconds()

        if time_format:
            return parse(texts)
        texts = texts.str.removesuffix(" UTC")
        found = pd.Series(_epoch_seconds(pd.to_numeric(texts, errors="coerce").to_numpy(float)))
        # Apart, because pandas gives a time without a zone the offset of the time before it.
        zoned = texts.str.contains(r"[T ].*[Z+-]")
        return found.fillna(parse(texts.where(zoned))).fillna(
            parse(texts.mask(zoned | found.notna()))
        )

    return by_distinct(column.cast(pa.string()), read)


def by_distinct(column: pa.ChunkedArray, read: Callable[["pd.Series"], "pd.Series"]) -> Array:
    """Apply a slow reader to each distinct text once."""
    encoded = column.dictionary_encode().combine_chunks()
    if not len(encoded.dictionary):
        return np.full(len(column), np.nan)
    values = read(encoded.dictionary.to_pandas().str.strip()).to_numpy(float)
    return np.r_[values, np.nan].take(encoded.indices.fill_null(-1).to_numpy())


def _epoch_seconds(ticks: Array) -> Array:
    for _finer_unit in ("ms", "us", "ns"):
        large = np.abs(ticks) > _LATEST_EPOCH_SECONDS
        if large.any():
            ticks = np.where(large, ticks / 1000, ticks)
    return ticks


def _floats(column: pa.ChunkedArray) -> Array:
    return column.cast(pa.float64(), safe=False).to_numpy()


def _casts(sample: pa.ChunkedArray, kind: pa.DataType) -> bool:
    """A cast that fails is slow, as Arrow words an error for every cell, so try a few first."""
    try:
        sample.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True
