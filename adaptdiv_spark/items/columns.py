"""An attribute's keys in the config, and how its column is read.

Each reader gives the rows that have something, and what they have: values, numbers, vectors or
texts. `what` names the column in messages, and `key` is its table's key in the config.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator, model_validator
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.tables import ItemTable, Table
from adaptdiv_spark.items import kinds
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.grouping import numbers_of

if TYPE_CHECKING:
    from adaptdiv_spark.dataset.job import Job
    from adaptdiv_spark.io.opening import OpenTable

MAX_VALUES = 2_000_000
_ASCII_SPACES = "".join(filter(str.isspace, map(chr, range(128))))
_LOOKS_LIKE_NUMBER = r"^[-+]?[\d.,]*\d(e[-+]?\d+)?$"
_LOOKS_LIKE_VECTOR = r"^\s*\[\s*(-?\d+,\s*)*([-+]?\d*\.\d|-[2-9]|-1\d)[-+\d\s.,eE]*\]\s*$"
_CELLS_LOOKED_AT = 1_000
_LONGEST_TEXT = 5_000
_BRACKETS = r"^(?:WrappedArray\(|\[)(.*)[\])]$"
_WEIGHT = r"[|:=]\s*\d[\d.]*%?"
_UNUSED_KEYS = {
    "number": ("features",),
    "vector": ("features", "bucket", "pattern", "remove"),
    "text": ("features", "bucket", "separator"),
}


class FeatureTable(Table):
    """What is known of an attribute's values: one row for a value and a feature."""

    value: str = "value"
    """The column that holds the attribute's value."""
    feature: str = "feature"
    """The column that holds one feature of it."""


class AttributeSource(Section):
    """One attribute on which lists should vary."""

    column: str | None = None
    """The column of the catalogue, or of `table`."""
    table: ItemTable | None = None
    """A table of its own, with any number of rows an item."""
    kind: Literal["values", "number", "vector", "text"] | None = None
    """What the column holds. By default an embedding is a vector, numbers with fractions and no
    `bucket` are a number, and all else is values."""
    embedding: bool = False
    """Use Item2Vec in place of a column: its vectors for similarity, its clusters as values."""
    remove: str | None = None
    """A regular expression. All that it matches is removed from the text first."""
    pattern: str | None = None
    """A regular expression. Its first group, or its whole match, replaces the text."""
    separator: str | None = Field(None, min_length=1)
    """Splits the text into several values. An array column needs none."""
    missing: list[str] = []
    """Placeholders that are no value."""
    bucket: float | None = Field(None, gt=0)
    """Rounds numbers down to a multiple of this: 10 turns years into decades."""
    clusters: Annotated[int, Field(ge=2, le=1000)] | Literal["elbow"] | None = None
    """Replaces values by this many K-means clusters of them, or as many as the elbow shows. A
    vector, text or embedding has 20 clusters as its values by default, and a number 10 ranges."""
    features: FeatureTable | None = None
    """Describes values for clustering. By default their items' other attributes do."""
    importance: float = Field(1, ge=0)
    """Its weight in re-ranking, relative to the other attributes."""

    @field_validator("pattern", "remove")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            return pattern and re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.embedding == bool(self.column):
            raise ValueError("set either column or embedding = true")
        if self.features and not self.clusters:
            raise ValueError("features describe values for clustering; set clusters too")
        if self.embedding and self.kind:
            raise ValueError("kind says what a column holds; remove it, or embedding")
        for key in _UNUSED_KEYS.get(self.kind or "", ()):
            if getattr(self, key):
                raise ValueError(f'{key} does not apply to kind = "{self.kind}"; remove one')
        if self.kind == "number" and self.clusters and self.bucket:
            raise ValueError("a number's ranges come from either bucket or clusters; remove one")
        return self


class Pairs(NamedTuple):
    """Items and their values, or values and their features: one entry a pair."""

    owners: pa.StringArray
    values: pa.StringArray
    vectors: Array | None = None
    """(pairs, dimensions), of a number, vector or text."""

    def matrix(self, owners: pa.StringArray) -> tuple[sparse.csr_matrix, pa.StringArray]:
        """A 0/1 matrix with a row for each of `owners`, and its columns' values in text order."""
        rows = numbers_of(self.owners, owners)
        values = self.values.filter(rows >= 0)
        distinct = values.unique().sort()
        entries = (
            np.ones(len(values), np.float32),
            (rows[rows >= 0], numbers_of(values, distinct)),
        )
        return sparse.csr_matrix(entries, (len(owners), len(distinct))).sign(), distinct


def read_attribute(
    job: "Job",
    name: str,
    table: "OpenTable",
    rows: pa.Table,
    column: str,
    ids: pa.StringArray,
    titles: pa.StringArray | None,
) -> Pairs:
    """`ids` and `titles` are those of the rows."""
    source, seed = job.config.attributes[name], job.config.seed
    written, what = rows[column], f"{table.name}, column {column!r},"
    kind = kind_of_column(written, source, table.decimal, what, table.key)
    if kind == "values":
        if cells.is_text(written.type) and (forgotten := _forgotten_keys(written, source)):
            source = source.model_copy(update=forgotten)
            job.notes.append(f"{what} holds lists, so it was read with {forgotten}.")
        places, found = values_of_column(written, source, table.decimal, what, table.key)
    elif kind == "number":
        places, found = numbers_of_column(written, source, table.decimal, what, table.key)
    elif kind == "vector":
        places, found = vectors_of_column(written, source, ids, what, table.key)
    else:
        places, found = texts_of_column(written, source, what, table.key)

    def titles_of(some: Array) -> list[str]:
        own = ids.take(places[some])
        return (own if titles is None else pc.coalesce(titles.take(places[some]), own)).to_pylist()

    owners = ids.take(places)
    if kind == "values" or not len(owners):
        pairs = Pairs(owners, found if len(owners) else owners)
    elif kind == "number":
        pairs = _pairs(owners, kinds.of_numbers(found, source.clusters))
        if source.bucket:
            pairs = pairs._replace(values=buckets_of(found, source.bucket))
    elif kind == "vector":
        keys = hash_ids(owners)
        pairs = _pairs(owners, kinds.of_vectors(found, keys, titles_of, source.clusters, seed))
    else:
        pairs = _pairs(owners, kinds.of_texts(found, hash_ids(owners), source.clusters, seed))
    if not 0 < (count := pc.count_distinct(pairs.values).as_py()) <= MAX_VALUES:
        raise InputError(
            f"{what} gives attributes.{name} {count:,} values; it must have 1 to "
            f"{MAX_VALUES:,}. Check its kind, pattern, separator and missing, or bucket it."
        )
    return pairs


def _pairs(owners: pa.StringArray, described: kinds.Described) -> Pairs:
    kept = described.labels >= 0
    values = pa.array(described.names, pa.string()).take(described.labels[kept])
    return Pairs(owners.filter(kept), values, described.vectors[kept])


def spelling(value: str) -> str:
    """Values that differ only in case, outer spaces or Unicode composition are one value."""
    return unicodedata.normalize("NFC", value).strip().casefold()


def kind_of_column(
    column: pa.ChunkedArray, source: AttributeSource, decimal: str | None, what: str, key: str
) -> str:
    """`source.kind`, or else the kind that the cells show."""
    if source.kind or source.bucket or source.features:
        return source.kind or "values"
    if _is_array(column.type):
        return "vector" if holds_vectors(column) else "values"
    some = column.drop_null()[:_CELLS_LOOKED_AT]
    if cells.is_text(column.type) and not source.pattern and _mostly(some, _LOOKS_LIKE_VECTOR):
        return "vector"
    if source.separator or not _mostly(_values(some, source, what, key)[1], _LOOKS_LIKE_NUMBER):
        return "values"
    numbers = _numbers(column, _values(column, source, what, key)[1], decimal, what, key)
    numbers = numbers[np.isfinite(numbers)]
    return "number" if (numbers % 1).any() else "values"


def holds_vectors(column: pa.ChunkedArray) -> bool:
    """Arrays of floats do, and so do equally long arrays of integers that cannot be codes."""
    element = getattr(column.type, "value_type", pa.null())
    if not (_is_array(column.type) and pa.types.is_integer(element)):
        return pa.types.is_floating(element)
    rows = [row for row in column.drop_null()[:100].to_pylist() if row and None not in row]
    if len({len(row) for row in rows}) != 1:
        return False
    # Codes are not negative, and a list of them repeats nothing but its padding of 0 or -1.
    numbers = np.sort(rows, axis=1)
    repeats = ((numbers[:, 1:] == numbers[:, :-1]) & (numbers[:, 1:] > 0)).any(axis=1)
    return bool(numbers.min() < -1 or repeats.mean() > 0.5)


def list_keys(texts: Sequence[str]) -> dict[str, str]:
    """The `remove`, `pattern` and `separator` that cut these cells into values, if they are lists.

    Knows `a|b`, `a, b`, `['a', 'b']`, and values with weights, as in `a|90;b|10`.
    """
    if share_matching(_BRACKETS, texts) > 0.9:
        if share_matching(r"^\[+['\"]", texts) > 0.5:  # a comma inside quotes separates nothing
            quote = "'" if share_matching(r"^\[+'", texts) > 0.25 else '"'
            marks = (quote + gap + quote for gap in (", ", ",", " "))
            mark = max(marks, key=lambda one: sum(one in text for text in texts))
            return {"pattern": r"^\[+['\"](.*)['\"]\]+$", "separator": mark}
        return {"pattern": _BRACKETS, "separator": ","}
    split = {mark: [[one.strip() for one in text.split(mark)] for text in texts] for mark in "|;,"}
    lengths = {mark: np.array([*map(len, parts)] or [0]) for mark, parts in split.items()}
    for mark, parts in split.items():
        every = [part for own in parts for part in own]
        if lengths[mark].max() > 1 and share_matching(rf"^[^|;]*\D{_WEIGHT}$", every) > 0.9:
            return {"remove": rf"{_WEIGHT}(?=\s*([{mark}]|$))", "separator": mark}
    for mark, parts in split.items():
        if np.mean(lengths[mark] > 1) > 0.1 and (mark != "," or _is_list(parts)):
            return {"separator": mark}
    return {}


def _is_list(parts: list[list[str]]) -> bool:
    """A list's values move from place to place, or stand alone. Those of `Doe, Jane` do neither."""
    places = Counter((part, place) for own in parts for place, part in enumerate(own))
    usual = {part: count for (part, _), count in reversed(places.most_common())}
    alone = {own[0] for own in parts if len(own) == 1}
    listed = [part in alone for own in parts if len(own) > 1 for part in own]
    return sum(usual.values()) < 0.9 * places.total() or sum(listed) > 0.25 * len(listed)


def _forgotten_keys(column: pa.ChunkedArray, source: AttributeSource) -> dict[str, str]:
    """Those of lists in brackets, or of lists that would leave most items like no other."""
    if source.separator or source.pattern or source.remove:
        return {}
    texts = _without(column[:_CELLS_LOOKED_AT].cast(pa.string()), source.missing).drop_null()
    keys = list_keys(texts.to_pylist())
    if not keys or "pattern" in keys:
        return keys
    counts = column.drop_null().value_counts().field("counts").to_numpy()
    return keys if 2 * np.sum(counts == 1) > counts.sum() else {}


def share_matching(pattern: str, texts: Sequence[str]) -> float:
    return sum(bool(re.search(pattern, text)) for text in texts) / max(len(texts), 1)


def values_of_column(
    column: pa.ChunkedArray, source: AttributeSource, decimal: str | None, what: str, key: str
) -> tuple[Array, pa.StringArray]:
    """A row is named once for each of its values."""
    if not source.bucket:
        return _values(column, source, what, key)
    rows, numbers = numbers_of_column(column, source, decimal, what, key)
    return rows, buckets_of(numbers, source.bucket)


def numbers_of_column(
    column: pa.ChunkedArray, source: AttributeSource, decimal: str | None, what: str, key: str
) -> tuple[Array, Array]:
    """Finite float64."""
    rows, values = _values(column, source, what, key)
    numbers = _numbers(column, values, decimal, what, key)
    if not np.isfinite(numbers).all():
        raise InputError(
            f"{what} holds {values[np.isfinite(numbers).argmin()].as_py()[:40]!r}, which is no "
            f"number{' to bucket' if source.bucket else ''}. Extract the number with the "
            "attribute's pattern, or list this as missing."
            + ("" if source.kind or source.bucket else ' For codes, set kind = "values".')
        )
    return rows, numbers


def buckets_of(numbers: Array, width: float) -> pa.StringArray:
    """Each number rounded down to a multiple of the width, as text."""
    # Rounding first keeps 0.3 in the bucket of 0.3, although 0.3 / 0.1 is just below 3.
    steps, places = np.unique(np.floor(np.round(numbers / width, 9)) + 0.0, return_inverse=True)
    return pa.array([f"{step * width:.12g}" for step in steps], pa.string()).take(places)


def vectors_of_column(
    column: pa.ChunkedArray, source: AttributeSource, ids: pa.StringArray, what: str, key: str
) -> tuple[Array, Array]:
    """(rows, dimensions), all finite, from arrays or from text such as `[0.1, -0.2]`.

    A vector that is empty, all 0 or all NaN is none. `ids` name the rows in messages.
    """
    lists = column
    if cells.is_text(column.type):
        texts = _without(column.cast(pa.large_string()), source.missing)
        texts = pc.utf8_trim(texts, "[](){}" + _ASCII_SPACES)
        texts = pc.replace_substring(texts, source.separator or ",", " ")
        lists = pc.ascii_split_whitespace(pc.if_else(pc.equal(texts, ""), None, texts))
    if not _is_array(lists.type):
        raise InputError(f"{what} holds {column.type}. Make it an array with {key}.query.")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    rows = np.flatnonzero(lengths)
    width = lengths[rows[0]] if len(rows) else 1
    if len(odd := rows[lengths[rows] != width]):
        raise InputError(
            f"{what} has {width} numbers for the item {ids[rows[0]].as_py()!r} but "
            f"{lengths[odd[0]]} for {ids[odd[0]].as_py()!r}. Vectors must be equally long; for "
            'lists of codes, set kind = "values".'
        )
    try:
        numbers = pc.list_flatten(lists).cast(pa.float32(), safe=False)
    except pa.ArrowException as error:
        raise InputError(
            f"{what} holds a vector that is not all numbers ({error}). Check the attribute's "
            "separator, or list the cell as missing."
        ) from None
    vectors = numbers.to_numpy().reshape(len(rows), width)
    highest, lowest = np.fmax.reduce(vectors, axis=1), vectors.min(axis=1)
    if len(odd := rows[~(np.isfinite(highest) & np.isfinite(lowest)) & ~np.isnan(highest)]):
        raise InputError(
            f"{what} has a null, NaN or infinite number in the vector of the item "
            f"{ids[odd[0]].as_py()!r}. Mend it, or leave the whole cell empty."
        )
    present = (highest > 0) | (lowest < 0)
    return (rows, vectors) if present.all() else (rows[present], vectors[present])


def texts_of_column(
    column: pa.ChunkedArray, source: AttributeSource, what: str, key: str
) -> tuple[Array, pa.StringArray]:
    """The beginning of each text. The parts of an array are joined."""
    if _is_array(column.type) and cells.is_text(column.type.value_type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    if not cells.is_text(column.type) and not pa.types.is_dictionary(column.type):
        raise InputError(f"{what} holds {column.type}. Make it text with {key}.query.")
    texts = _extracted(column.cast(pa.large_string()).combine_chunks(), source)
    texts = pc.utf8_slice_codeunits(_without(texts, source.missing), 0, _LONGEST_TEXT)
    return np.flatnonzero(texts.is_valid()), texts.drop_null()


def _values(
    column: pa.ChunkedArray, source: AttributeSource, what: str, key: str
) -> tuple[Array, pa.StringArray]:
    texts, rows = column.combine_chunks(), np.arange(len(column))
    while _is_array(texts.type):
        texts, rows = _flatten(texts, rows)
    if pa.types.is_nested(texts.type):
        raise InputError(f"{what} holds {texts.type}. Make it text or an array with {key}.query.")
    if pa.types.is_floating(texts.type):
        texts = pc.if_else(pc.is_nan(texts), None, texts)
    texts = _extracted(texts.cast(pa.string()), source)
    if source.separator:
        if any(source.separator in placeholder for placeholder in source.missing):
            texts = _without(texts, source.missing)
        texts, rows = _flatten(pc.split_pattern(texts, source.separator), rows)
    distinct = texts.dictionary_encode()
    values = _without(_spellings(distinct.dictionary), source.missing).take(distinct.indices)
    return rows[values.is_valid().to_numpy(zero_copy_only=False)], values.drop_null()


def _numbers(
    column: pa.ChunkedArray, values: pa.StringArray, decimal: str | None, what: str, key: str
) -> Array:
    written = cells.is_text(getattr(column.type, "value_type", column.type))
    return cells.numbers(pa.chunked_array([values]), decimal if written else ".", what, key)


def _extracted(texts: pa.Array, source: AttributeSource) -> pa.Array:
    if remove := source.remove:
        texts = _by_distinct(lambda text: re.sub(remove, "", text), texts)
    if not source.pattern:
        return texts
    pattern = re.compile(source.pattern)
    group = min(pattern.groups, 1)
    return _by_distinct(
        lambda text: match[group] if (match := pattern.search(text)) else None,
        _without(texts, source.missing),
    )


def _spellings(texts: pa.Array) -> pa.Array:
    """`spelling` of each text. Arrow does those that are all ASCII."""
    others = pc.invert(pc.string_is_ascii(texts)).fill_null(False)
    plain = pc.ascii_lower(pc.ascii_trim(texts, _ASCII_SPACES))
    return pc.replace_with_mask(plain, others, _by_distinct(spelling, texts.filter(others)))


def _without(texts: pa.Array | pa.ChunkedArray, missing: list[str]) -> pa.Array:
    """Blank cells and placeholders become null."""
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    spelt = _spellings(texts) if missing else pc.utf8_trim_whitespace(texts)
    placeholders = pa.array(["", *map(spelling, missing)], texts.type)
    return pc.if_else(pc.is_in(spelt, placeholders), None, texts)


def _by_distinct(change: Callable[[str], str | None], texts: pa.Array) -> pa.Array:
    distinct = texts.dictionary_encode()
    return pa.array(map(change, distinct.dictionary.to_pylist()), texts.type).take(distinct.indices)


def _mostly(texts: pa.Array, pattern: str) -> bool:
    texts = _without(texts.cast(pa.string()), []).drop_null()
    return 2 * pc.match_substring_regex(texts, pattern).true_count > len(texts)


def _is_array(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def _flatten(lists: pa.Array, rows: Array) -> tuple[pa.Array, Array]:
    return lists.flatten(), np.repeat(rows, pc.list_value_length(lists).fill_null(0))
