"""Turns the cells of an attribute's column into its values."""

import math
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.attributes import AttributeSource
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading import cells


def spelling(value: str) -> str:
    """Values that differ only in case, outer spaces or Unicode composition are one value."""
    return unicodedata.normalize("NFC", value).strip().casefold()


def values_of_column(
    column: pa.ChunkedArray, source: AttributeSource, decimal: str | None, what: str, key: str
) -> tuple[Array, pa.StringArray]:
    """Every value that the column holds, and the row that each comes from."""
    texts, rows = column.combine_chunks(), np.arange(len(column))
    if hasattr(texts.type, "value_field"):
        texts, rows = _flatten(texts, rows)
    if pa.types.is_nested(texts.type):
        raise InputError(f"{what} holds {texts.type}. Make it text or an array with {key}.query.")
    if pa.types.is_floating(texts.type):
        texts = pc.if_else(pc.is_nan(texts), None, texts)
    texts = texts.cast(pa.string())
    placeholders = {"", *map(spelling, source.missing)}
    pattern = source.pattern and re.compile(source.pattern)

    def split(text: str) -> list[str]:
        if spelling(text) in placeholders:
            return []
        if pattern:
            match = pattern.search(text)
            text = (match[min(pattern.groups, 1)] or "") if match else ""
        parts = map(spelling, text.split(source.separator) if source.separator else [text])
        return [part for part in parts if part not in placeholders]

    distinct = texts.dictionary_encode()
    lists = pa.array(map(split, distinct.dictionary.to_pylist()), pa.list_(pa.string()))
    values, rows = _flatten(lists.take(distinct.indices), rows)
    return rows, _buckets(values, source.bucket, decimal, what, key) if source.bucket else values


def _flatten(lists: pa.Array, rows: Array) -> tuple[pa.Array, Array]:
    return lists.flatten(), rows[pc.list_parent_indices(lists).to_numpy()]


def _buckets(
    values: pa.StringArray, width: float, decimal: str | None, what: str, key: str
) -> pa.StringArray:
    numbers = cells.numbers(pa.chunked_array([values]), decimal, what, key)
    if not np.isfinite(numbers).all():
        raise InputError(
            f"{what} holds {values[np.isfinite(numbers).argmin()].as_py()!r}, which is no number "
            "to bucket. Extract the number with the attribute's pattern, or list this as missing."
        )
    distinct, places = np.unique(numbers, return_inverse=True)
    # Rounding first keeps 0.3 in the bucket of 0.3, although 0.3 / 0.1 is just below 3.
    floors = [f"{math.floor(round(number / width, 9)) * width:.12g}" for number in distinct]
    return pa.array(floors, pa.string()).take(places)
