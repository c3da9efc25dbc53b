"""Guesses a catalogue's item column, and the attributes that it offers."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from adaptdiv_spark.commands.init import names
from adaptdiv_spark.commands.init.guessing import holds_dates, numbers_of, share_matching, texts_of
from adaptdiv_spark.commands.init.keys import Key
from adaptdiv_spark.commands.init.sampling import Sample
from adaptdiv_spark.errors import InputError

_PLACEHOLDERS = {"(no genres listed)", "n/a", "na", "null", "none", "unknown", "-", "\\n"}
_LIST_SEPARATORS = ("|", ";", ",")
_YEAR_IN_TITLE = r"\((\d{4})\)\s*$"
_WRAPPED_LIST = r"^(?:WrappedArray\(|\[)(.*)[\])]$"
_NAME_IN_OBJECT = r"""["']name["']: *["']([^"']*)"""
_ADDRESS = r"(?i)://|^www\.|\.(jpe?g|png|gif|webp|svg|html?|pdf)\b"
_RARE = 0.1
_LONGEST_VALUE = 40
_FEWEST_FLAGS = 3


def catalogue_roles(sample: Sample, log_item: str, logged: Collection[str]) -> dict[str, str]:
    """The item is the column with a usual name, unless only another has the log's ids."""
    rows = sample.rows
    columns = [field.name for field in rows.schema if not pa.types.is_nested(field.type)]
    usual = [re.escape(names.plain(log_item)), names.ITEMS[0], "id", *names.ITEMS[1:]]
    met = {name: len(set(texts_of(rows[name])).intersection(logged)) for name in columns}
    best = [name for name in columns if met[name] > 0.9 * max(met.values())]
    if sample.has_header:
        found = names.named(usual, [name for name in columns if met[name]])
        found = found or (best if len(best) == 1 else names.named(usual, columns))
    else:
        found = best[:1]
    if not found:
        raise InputError(
            f"No column of {sample.path} has the ids of the log's {log_item!r}, such as "
            f"{sorted(logged)[:3]}. Its columns are {rows.column_names}. Check --item, or give the "
            "two columns one name."
        )
    item = max(found, key=met.__getitem__)
    others = [name for name in columns if name != item]
    titles = names.named(names.TITLES, others)
    if not sample.has_header and others and len(rows[others[0]].unique()) > 0.9 * len(rows):
        titles = others
    return {"item": item} | ({"title": titles[0]} if titles else {})


def attribute_keys(rows: pa.Table, item: str, title: str | None) -> dict[str, list[Key]]:
    """The keys of each attribute that the catalogue seems to offer. Some are only suggested."""
    found, others = {}, [name for name in rows.column_names if name not in (item, title)]
    if title and share_matching(_YEAR_IN_TITLE, texts_of(rows[title])) > 0.5:
        year = Key("pattern", _YEAR_IN_TITLE, "the year in the title")
        found["decade"] = [Key("column", title), year, Key("bucket", 10)]
    for name in others:
        if (keys := _attribute(name, rows[name])) is not None:
            found[_key_for(name, found)] = [Key("column", name), *keys]
    if not found:
        for name in names.named([names.DESCRIPTIONS], others)[:1]:
            if pa.types.is_string(rows[name].type) and len(set(texts_of(rows[name]))) > 1:
                found[_key_for(name, found)] = [Key("column", name), Key("kind", "text")]

    for name in others:
        if "name" in _fields_of(rows[name].type):
            found[_key_for(name, found)] = _by_query("names", f"`{name}`.name")
    flags = [name for name in others if set(texts_of(rows[name])) == {"0", "1"}]
    if len(flags) >= _FEWEST_FLAGS:
        held = ", ".join(f"IF(`{name}` = 1, '{name}', NULL)" for name in flags)
        found[_key_for("flags", found)] = _by_query("flags", f"array({held})")
    return found


def _attribute(name: str, column: pa.ChunkedArray) -> list[Key] | None:
    """None for a column that would not group items: ids, prices, dates, addresses or prose."""
    if pa.types.is_floating(getattr(column.type, "value_type", pa.null())):
        return (
            [Key("kind", "vector")] if len(set(map(len, column.drop_null()[:100]))) == 1 else None
        )
    texts = texts_of(column)
    missing = sorted({text for text in texts if text.casefold() in _PLACEHOLDERS})
    keys = [Key("missing", missing)] if missing else []
    texts = [text for text in texts if text not in missing]
    if len(set(texts)) < 2 or holds_dates(column) or share_matching(_ADDRESS, texts) > 0.5:
        return None
    if np.isfinite(numbers_of(pa.chunked_array([texts]))).all():
        if "year" in names.plain(name):
            return [*keys, Key("bucket", 10, "decades")]
        if not names.is_named(f"({names.ATTRIBUTES})(id)?", name):
            return None
    if share_matching(_NAME_IN_OBJECT, texts) > 0.5:
        every = _query("names", f"from_json(`{name}`, 'array<struct<name: string>>').name")
        how = f'the first name. For all, use column = "names" instead, and {every}'
        keys.append(Key("pattern", _NAME_IN_OBJECT, how))
        texts = [found[1] for text in texts if (found := re.search(_NAME_IN_OBJECT, text))]
    elif share_matching(r"^\[?\{|\], *\[", texts) > _RARE:
        return None
    elif not pa.types.is_nested(column.type):
        splitting, texts = _splitting(name, texts)
        keys += splitting
    groups = len(set(texts)) <= len(texts) / 2 and np.mean([*map(len, texts)]) <= _LONGEST_VALUE
    return keys if groups or names.is_named(names.ATTRIBUTES, name) else None


def _splitting(name: str, texts: list[str]) -> tuple[list[Key], list[str]]:
    """The keys that cut each text into its values, and those values."""
    keys, marks = [], (" ",) if name.endswith(":token_seq") else _LIST_SEPARATORS
    if share_matching(_WRAPPED_LIST, texts) > 0.9:
        pattern = _WRAPPED_LIST
        for quote in "'\"":
            if share_matching(rf"^\[+{quote}", texts) > 0.5:
                pattern = rf"^\[+{quote}(.*){quote}\]+$"
                marks = (f"{quote}, {quote}", f"{quote},{quote}", f"{quote} {quote}")
        keys.append(Key("pattern", pattern, "what the brackets hold"))
        texts = [found[1] for text in texts if (found := re.search(pattern, text))]
    for mark in marks:
        if share_matching(re.escape(mark), texts) > (0 if keys else _RARE):
            parts = [part.strip() for text in texts for part in text.split(mark)]
            return [*keys, Key("separator", mark)], parts
    return keys, texts


def _by_query(column: str, expression: str) -> list[Key]:
    return [Key("column", column, f"first {_query(column, expression)}", False)]


def _query(column: str, expression: str) -> str:
    return f'add to [items]: query = "SELECT *, {expression} AS {column} FROM source"'


def _fields_of(kind: pa.DataType) -> list[str]:
    kind = getattr(kind, "value_type", kind)
    return kind.names if pa.types.is_struct(kind) else []


def _key_for(column: str, taken: Collection[str]) -> str:
    key = re.sub(r"\W+", "_", column.casefold().removesuffix(":token_seq").removesuffix(":token"))
    return f"{key}_{len(taken)}" if key in taken else key
