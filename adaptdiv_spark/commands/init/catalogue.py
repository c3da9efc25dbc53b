"""Guesses a catalogue's item, product and title columns, and the attributes that it offers."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.commands.init.log import (
    ITEMS,
    TITLES,
    Key,
    Sample,
    holds_dates,
    is_constant_for,
    is_named,
    named,
    numbers_of,
    plain,
    texts_of,
)
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.items.columns import (
    AttributeSource,
    holds_vectors,
    list_keys,
    share_matching,
    values_of_column,
)

_ATTRIBUTES = (
    r"genres?|category|categories|brand|authors?|artist|tags?|keywords|topic|directors?|publisher"
    r"|country|language|colou?r"
)
_DESCRIPTIONS = r"(product|item|short|long)?description|plot|overview|summary|abstract|synopsis"
_CODES = rf".*({_ATTRIBUTES}|type|group|class|section|department|aisle)(id|code|no)?"
_STATES = r".*(availab|status|stock|visib|published|active).*"
_PRODUCTS = (
    r"(parent|master|base|itemgroup|product|style)(product|item)?(sku|id|asin|code|no|number)"
    r"|parent|handle"
)
_SIZE = r"(?i)^([-_ /.][a-z]+)?[-_ /.](x{0,3}[sl]|m|\dxl)([-_ /.]|$)"
"""What follows a product's id in that of a size: `-XL` or `-red-XL`."""
_AMOUNT = r"^([^\w\s]|[A-Z]{3} )? ?\d[\d.,]* ?([^\w\s]|[A-Z]{3}|k?g|[cm]?m|m?l|lbs?|oz|min)?$"
_PLACEHOLDERS = {"(no genres listed)", "n/a", "na", "null", "none", "unknown", "-", "\\n"}
_YEAR_IN_TITLE = r"\((\d{4})\)\s*$"
_NAME_IN_OBJECT = r"""["']name["']: *["']([^"']*)"""
_ADDRESS_OR_HTML = r"(?i)</\w+>|://|^www\.|\.(jpe?g|png|gif|webp|svg|html?|pdf)\b"
_RARE = 0.1
_LONGEST_VALUE = 40
_FEWEST_FLAGS = 3
_MOST_VARIANTS = 50


def catalogue_roles(sample: Sample, log_item: str, logged: Collection[str]) -> dict[str, str]:
    """The item is the column with a usual name, unless only another has the log's ids."""
    rows = sample.rows
    columns = [field.name for field in rows.schema if not pa.types.is_nested(field.type)]
    usual = [re.escape(plain(log_item)), ITEMS[0], "id", *ITEMS[1:]]
    met = {name: len(set(texts_of(rows[name])).intersection(logged)) for name in columns}
    best = [name for name in columns if met[name] > 0.9 * max(met.values())]
    if sample.has_header:
        found = named(usual, [name for name in columns if met[name]])
        found = found or (best if len(best) == 1 else named(usual, columns))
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
    short = [name for name in others if share_matching(r"(?s).{80}", texts_of(rows[name])) < _RARE]
    titles = named(TITLES, others) or named([_DESCRIPTIONS], short)
    if not sample.has_header and others and len(rows[others[0]].unique()) > 0.9 * len(rows):
        titles = others
    return {"item": item} | ({"title": titles[0]} if titles else {})


def item_columns(rows: pa.Table, roles: Mapping[str, str]) -> pa.Table:
    """A log as a catalogue: a row for each item, with the columns that are constant for it."""
    user, item = roles["user"], roles["item"]
    rows = rows.filter(rows[item].is_valid())
    met = _first_rows(rows, [user, item])  # one buyer's repeats would vouch for their own columns
    own = [name for name in rows.column_names if name not in roles.values()]
    own = [name for name in own if is_constant_for(met[item], met[name])]
    return _first_rows(rows, [item]).select([item, *own])


def products_of(rows: pa.Table, item: str, title: str | None) -> tuple[str, pa.Array] | None:
    """Where rows are sizes or colours: their product's column or SQL, and its cells."""
    ids = rows[item].cast(pa.string()).fill_null("").to_pylist()
    known = set(ids)
    for name in sorted(rows.column_names, key=lambda name: not is_named(_PRODUCTS, name)):
        if name in (item, title) or pa.types.is_nested(rows[name].type):
            continue
        products = rows[name].cast(pa.string()).fill_null("").to_pylist()
        given = [(id_, product) for id_, product in zip(ids, products, strict=True) if product]
        # A price or a link is constant for a product too, but lists are to hold an id.
        are_ids = share_matching(r"^[\w-]+$", [own for _, own in given]) > 0.9
        if not (are_ids and _are_variants(given)):
            continue
        stems = [id_[len(own) :] for id_, own in given if id_.startswith(own)]
        if (
            is_named(_PRODUCTS, name)
            or share_matching(_SIZE, stems) * len(stems) > len(given) / 2
            or (title and is_constant_for(rows[name], rows[title]))
        ):
            return name, pa.array([own or id_ for id_, own in zip(ids, products, strict=True)])
    for mark in "-_":  # ids such as `P07-XL`: a size follows the stem, or the stem has a row
        stems = [id_.split(mark)[0] for id_ in ids]
        cut = [(stem, id_[len(stem) :]) for id_, stem in zip(ids, stems, strict=True)]
        tied = [stem in known or bool(re.search(_SIZE, end)) for stem, end in cut if end]
        if np.mean(tied or 0) > 0.7 and _are_variants(list(zip(ids, stems, strict=True))):
            return f"split_part(`{item}`, '{mark}', 1)", pa.array(stems)
    return None


def _are_variants(pairs: list[tuple[str, str]]) -> bool:
    """Of (item, product) pairs: several products, each with a few items."""
    items, products = (len({pair[side] for pair in pairs}) for side in (0, 1))
    return products > 1 and 1.1 * products < items <= _MOST_VARIANTS * products


def _first_rows(rows: pa.Table, keys: list[str]) -> pa.Table:
    return rows.take(rows.select(keys).to_pandas().drop_duplicates().index.to_numpy())


def attribute_keys(
    rows: pa.Table, item: str, title: str | None, products: pa.Array | None = None
) -> dict[str, list[Key]]:
    """The keys of each attribute that the catalogue seems to offer. Some are only suggested.

    An attribute is shared between products, and constant for each: a size is not.
    """
    found, others = {}, [name for name in rows.column_names if name not in (item, title)]
    if products is not None:
        others = [name for name in others if is_constant_for(products, rows[name], in_doubt=True)]
        rows = rows.take(pc.index_in(products.unique(), products))
    if title and share_matching(_YEAR_IN_TITLE, texts_of(rows[title])) > 0.5:
        year = Key("pattern", _YEAR_IN_TITLE, "the year in the title")
        found["decade"] = [Key("column", title), year, Key("bucket", 10)]
    for name in others:
        if (keys := _attribute(name, rows[name])) is not None:
            found[_key_for(name, found)] = [Key("column", name), *keys]
    if not found:
        for name in named([_DESCRIPTIONS], [*others, title or ""])[:1]:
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
    if is_named(_STATES, name):  # to vary on these would bring in what cannot be bought
        return None
    if holds_vectors(column):
        same_length = len(set(map(len, column.drop_null()[:100]))) == 1
        return [Key("kind", "vector")] if same_length else None
    texts = texts_of(column)
    missing = sorted({text for text in texts if text.casefold() in _PLACEHOLDERS})
    keys = [Key("missing", missing)] if missing else []
    texts = [text for text in texts if text not in missing]
    if len(set(texts)) < 2 or holds_dates(column) or share_matching(_ADDRESS_OR_HTML, texts) > 0.5:
        return None
    numeric = np.isfinite(numbers_of(pa.chunked_array([texts]))).all()
    if numeric or share_matching(_AMOUNT, texts) > 0.9:
        if "year" in plain(name):
            return [*keys, Key("bucket", 10, "decades")]
        if not is_named(_CODES, name):  # only its name tells a code from an amount
            return None
    if share_matching(_NAME_IN_OBJECT, texts) > 0.5:
        every = _query("names", f"from_json(`{name}`, 'array<struct<name: string>>').name")
        how = f'the first name. For all, use column = "names" instead, and {every}'
        keys.append(Key("pattern", _NAME_IN_OBJECT, how))
        texts = [found[1] for text in texts if (found := re.search(_NAME_IN_OBJECT, text))]
    elif share_matching(r"^\[?\{|\], *\[", texts) > _RARE:
        return None
    elif not pa.types.is_nested(column.type):
        splitting = {"separator": " "} if name.endswith(":token_seq") else list_keys(texts[:1000])
        keys += [Key(*key) for key in splitting.items()]
        source = AttributeSource.model_validate({"column": name, **splitting})
        _, values = values_of_column(pa.chunked_array([texts]), source, None, name, "items")
        texts = values.to_pylist()
    distinct = len(set(texts))
    if is_named(_CODES, name):
        return keys if 1 < distinct < len(texts) else None
    short = np.mean([*map(len, texts)] or 0) <= _LONGEST_VALUE
    return keys if short and 1 < distinct <= len(texts) / 2 else None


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
