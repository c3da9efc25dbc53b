"""Ids and numbers from a column, whether it is typed or holds text as people write it.

Each function gives NaN for a cell that is null or that it cannot read.
"""

import contextlib
import math
import re
import uuid
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError

TRUTHS = {
    **dict.fromkeys(["true", "yes", "t", "y"], 1.0),
    **dict.fromkeys(["false", "no", "f", "n"], 0.0),
}
_UUIDS = (pa.uuid(), pa.binary(16))
_AS_ASCII = str.maketrans("０１２３４５６７８９．，\u2212", "0123456789.,-", "\u00a0\u202f")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_id(kind: pa.DataType) -> bool:
    return is_text(kind) or pa.types.is_integer(kind) or getattr(kind, "scale", None) == 0


def is_number(kind: pa.DataType) -> bool:
    """Flags count, and so does a column of nothing but nulls."""
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return kind in (pa.bool_(), pa.null()) or any(is_kind(kind) for is_kind in kinds)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type of a dictionary-encoded column's values. UUIDs are text."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.string() if kind in _UUIDS else kind


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column in its `plain_type`."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type not in _UUIDS:
        return column
    distinct = column.cast(pa.binary(16)).combine_chunks().dictionary_encode()
    texts = [str(uuid.UUID(bytes=one)) for one in distinct.dictionary.to_pylist()]
    return pa.chunked_array([pa.array(texts, pa.string()).take(distinct.indices)])


def bytes_of(texts: pa.StringArray) -> tuple[Array, Array]:
    """Where each cell starts, (cells + 1,), and the bytes that these places count. No copy."""
    _, offsets, letters = texts.buffers()
    if not len(texts):
        return np.zeros(1, np.int32), np.empty(0, np.uint8)
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    return bounds, np.frombuffer(letters or b"", np.uint8, bounds[-1])


def ids(column: pa.ChunkedArray, missing: Sequence[str] = ()) -> pa.StringArray:
    """Ids as text. The empty text is null, and so are those in `missing`."""
    text = column.cast(pa.string())
    text = text.chunk(0) if text.num_chunks == 1 else text.combine_chunks()
    bounds = bytes_of(text)[0]
    if not missing and not (bounds[1:] == bounds[:-1]).any():
        return text
    return pc.if_else(pc.is_in(text, pa.array(["", *missing])), None, text)


def numbers(column: pa.ChunkedArray, decimal: str | None, what: str, key: str) -> Array:
    """float64. True and yes are 1, false and no are 0.

    `decimal` is the decimal mark; None to refuse `1,234`, and "?" to refuse `1.234` too.
    """
    if not is_text(column.type):
        if not is_number(column.type):
            raise InputError(
                f"{what} holds {column.type}, not numbers. Name another column, or convert it."
            )
        return floats(column)
    kinds = [pa.bool_(), pa.float64()] if decimal in (None, ".") else [pa.bool_()]
    if (typed := cast_to_first(column, kinds)) is not None:
        return floats(typed)

    doubtful = re.compile(rf"[-+]?[1-9]\d{{0,2}}{'[.,]' if decimal == '?' else ','}\d{{3}}")
    groupings = [
        (grouping, mark, re.compile(rf"[-+]?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+([{mark}]\d+)?"))
        for grouping, mark in ((",", "."), (".", ","))
        if decimal != grouping
    ]

    def read(text: str) -> float:
        plain = text.casefold().translate(_AS_ASCII)
        if decimal not in (".", ",") and doubtful.fullmatch(plain):
            raise InputError(
                f"{what} holds {text!r}, where the mark may be decimal or may group "
                f'thousands. Set {key}.decimal to "." or ",".'
            )
        for grouping, mark, grouped in groupings:
            # Unless the config says otherwise, the one point of 1.234 is decimal.
            certain = decimal == mark or plain.count(".") + plain.count(",") > 1
            if certain and grouped.fullmatch(plain):
                plain = plain.replace(grouping, "")
        plain = plain if decimal == "." else plain.replace(",", ".")
        return float(plain) if _NUMBER.fullmatch(plain) else TRUTHS.get(plain, math.nan)

    return by_distinct(column, lambda texts: [read(text) for text in texts])


def by_distinct(column: pa.ChunkedArray, read: Callable[[list[str]], ArrayLike]) -> Array:
    """Apply a slow reader to the distinct texts, trimmed."""
    encoded = column.cast(pa.string()).dictionary_encode().combine_chunks()
    if not len(encoded.dictionary):
        return np.full(len(column), np.nan)
    values = np.asarray(read([text.strip() for text in encoded.dictionary.to_pylist()]), float)
    return np.r_[values, np.nan].take(encoded.indices.fill_null(-1).to_numpy())


def floats(column: pa.ChunkedArray) -> Array:
    return column.cast(pa.float64(), safe=False).to_numpy()


def cast_to_first(texts: pa.ChunkedArray, kinds: Sequence[pa.DataType]) -> pa.ChunkedArray | None:
    """The texts as the first of the types that holds them all."""
    # A cast that fails is slow, as Arrow words an error for every cell, so a few are tried first.
    sample = texts.take(np.arange(0, len(texts), len(texts) // 32 + 1))
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            sample.cast(kind)
            return texts.cast(kind)
    return None


def folded(name: str) -> str:
    return name.strip().casefold()


def words_of(name: str) -> list[str]:
    """In lower case, whether the name is written `rowNumber`, `row_number` or `Row number`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def find_column(name: str, present: Sequence[str], table: str, key: str, advice: str = "") -> str:
    """The table's own spelling of the column that `key` names."""
    matches = [column for column in present if column == name]
    matches = matches or [column for column in present if folded(column) == folded(name)]
    if len(matches) > 1:
        raise InputError(f"{table} has {len(matches)} columns named {name!r}. Rename one.")
    if not matches:
        raise InputError(
            f"{table} has no column {name!r}. Its columns are "
            f"{', '.join(repr(column[:40]) for column in present[:30])}. Set {key} to one of "
            f"them.{advice}"
        )
    return matches[0]
