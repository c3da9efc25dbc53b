"""Guesses what a log's columns mean, from their names and a sample of their cells.

Only `init` guesses, and it writes each guess down for a person to read. A job never does. Where
names and values do not settle a column, it asks for a flag.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.commands.init import names
from adaptdiv_spark.commands.init.keys import Key
from adaptdiv_spark.commands.init.sampling import Sample
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, times
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.tally import PLACEHOLDERS

_NULLS = {"null", "NULL", "\\N"}
_MOST_KINDS_OF_EVENT = 30
_RARE = 0.1
_SECONDS_IN_1980 = 315_532_800
_DATE = re.compile(r"\d{1,4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{1,4}([ T].*)?")
_TIME_FORMATS = [
    *("%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S"),
    *(
        day + clock
        for day in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y")
        for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    ),
]


def log_roles(sample: Sample, flags: Mapping[str, str]) -> dict[str, str]:
    """The column of each role that the log has. A flag that is empty says that it has none."""
    rows = sample.rows
    roles = {role: _flagged(sample, role, name) for role, name in flags.items() if name}
    if len(set(roles.values())) < len(roles):
        raise InputError("Two flags name the same column. Give each its own.")
    if not flags and Key("separator", "::") in sample.form and 2 < rows.num_columns < 5:
        in_order = dict(zip(("user", "item", "value", "time"), rows.column_names, strict=False))
        if np.isfinite(numbers_of(rows["column3"])).all():  # the layout of MovieLens
            return in_order

    def free() -> list[str]:
        plain = (field.name for field in rows.schema if not pa.types.is_nested(field.type))
        return [name for name in plain if name not in roles.values() and texts_of(rows[name])]

    for role, usual in (("user", names.USERS), ("item", names.ITEMS)):
        if role not in roles:
            roles[role] = _id_column(sample, role, usual, free())
    for role, choose in (("time", _time_column), ("value", _value_column)):
        if role not in flags and (column := choose(sample, free())):
            roles[role] = column
    return roles


def log_keys(rows: pa.Table, roles: Mapping[str, str]) -> list[Key]:
    """The keys of `[interactions]` that say what the columns mean."""
    keys = [Key("user", roles["user"]), Key("item", roles["item"])]
    if time := roles.get("time"):
        keys += _time_keys(time, _filled(rows[time]))
    if value := roles.get("value"):
        return keys + _value_keys(value, _filled(rows[value]))
    return [
        *keys,
        Key("value", "", "a rating, count, flag or event; else every row is a like", False),
    ]


def missing_keys(rows: pa.Table, roles: Mapping[str, str]) -> list[Key]:
    """The placeholders among the ids, times and numbers, unless one is also a flag or an event."""
    written = {name: set(texts_of(rows[name].unique())) for name in roles.values()}
    found = {
        text
        for field in rows.schema
        if cells.is_text(field.type)
        for text in _NULLS.intersection(rows[field.name].unique().to_pylist())
    }
    found |= set().union(*written.values()).intersection(PLACEHOLDERS)
    if value := roles.get("value"):
        found -= written[value] & {"-1", "-1.0"}
    return [Key("missing", sorted(found), "stands for an empty field")] if found else []


def texts_of(column: pa.ChunkedArray | pa.Array) -> list[str]:
    """The cells that are not empty, or the elements of arrays. Nothing for other nested types."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    while hasattr(values.type, "value_field"):
        values = values.flatten()
    try:
        return [text for text in values.cast(pa.string()).to_pylist() if text]
    except pa.ArrowException:
        return []


def numbers_of(column: pa.ChunkedArray) -> Array:
    """A doubtful decimal mark changes no guess, and the job will ask about it."""
    if not (cells.is_text(column.type) or cells.is_number(column.type)):
        return np.full(len(column), np.nan)
    in_commas = share_matching(r"^-?\d+,\d\d?$", texts_of(column[:1000])) > 0
    return cells.numbers(column, "," if in_commas else ".", "", "")


def share_matching(pattern: str, texts: Sequence[str]) -> float:
    return sum(bool(re.search(pattern, text)) for text in texts) / max(len(texts), 1)


def holds_dates(column: pa.ChunkedArray) -> bool:
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    return share_matching(f"^{_DATE.pattern}$", texts_of(column[:1000])) > 0.5


def _flagged(sample: Sample, role: str, name: str) -> str:
    columns = sample.rows.column_names
    for same in (str, folded, names.plain):
        if len(found := [column for column in columns if same(column) == same(name)]) == 1:
            return found[0]
    if name.isdecimal() and 0 < int(name) <= len(columns):
        return columns[int(name) - 1]
    raise InputError(
        f"{sample.path} has no column {name!r}, which --{role} names. {_shown(sample)}"
    )


def _id_column(sample: Sample, role: str, usual: Sequence[str], free: list[str]) -> str:
    rows = sample.rows
    found = names.named(usual, [name for name in free if not holds_dates(rows[name])])
    # `item_id` goes before `item`, and both before `sku`, unless they only number the rows.
    stems = {names.plain(name) for name in found}
    found = [name for name in found if f"{names.plain(name)}id" not in stems]
    own = [name for name in found if names.is_named(f"{role}(id)?", name)]
    if own and pc.count_distinct(rows[own[0]]).as_py() < len(rows):
        found = own
    if len(found) == 1:
        return found[0]
    doubt = f"Any of {found} could be the {role}" if found else f"It shows no column for the {role}"
    raise InputError(
        f"{sample.path}: {doubt}. A log has a row for each time that a user met an item. Name the "
        f"column with --{role}. {_shown(sample)}"
    )


def _shown(sample: Sample) -> str:
    if sample.has_header:
        return f"Its columns are {sample.rows.column_names}."
    first = [str(column[0].as_py())[:40] for column in sample.rows.columns[:12]]
    return f"It has no header, so count columns from 1, as in --user 1 --item 2. It starts {first}."


def _time_column(sample: Sample, free: list[str]) -> str | None:
    """A usual name with cells that can order rows; else the only column of dates."""
    rows = sample.rows
    dated = [name for name in free if holds_dates(rows[name])]
    numeric = [name for name in free if np.isfinite(numbers_of(_filled(rows[name]))).all()]
    epochs = [name for name in numeric if numbers_of(_filled(rows[name])).min() > _SECONDS_IN_1980]
    if not sample.has_header:
        return (dated + epochs)[0] if len(dated + epochs) == 1 else None
    usual = names.named(names.TIMES, dated + epochs) or names.named(names.TIMES[:2], numeric)
    days = [name for name in numeric if numbers_of(_filled(rows[name])).min() > 1e7]
    usual = usual or names.named(names.TIMES, days)
    if usual:
        return max(usual, key=lambda name: pc.count_distinct(rows[name]).as_py())
    others = [name for name in dated if not re.search("time|date|dob|birth", names.plain(name))]
    return others[0] if len(others) == 1 else None


def _time_keys(name: str, column: pa.ChunkedArray) -> list[Key]:
    def fits(pattern: str | None, some: pa.ChunkedArray) -> bool:
        return bool(np.isfinite(times.seconds(some, pattern, name, "interactions")).mean() > 0.99)

    if not len(column) or fits(None, column):
        return [Key("time", name)]
    example = texts_of(column[:1])[0]
    fitting = [one for one in _TIME_FORMATS if fits(one, column[:20]) and fits(one, column)]
    if example.isdecimal():  # a pattern also takes numbers that lack their leading zeros
        fitting = [one for one in fitting if len(one) + 2 == len(example)]
    if len(fitting) == 1:
        return [Key("time", name), Key("time_format", fitting[0], f"as in {example!r}")]
    return [
        Key("time", name, f"it holds {example!r}, so it needs a format", False),
        Key("time_format", (fitting or ["%d/%m/%Y %H:%M"])[0], "or is the month first?", False),
    ]


def _value_column(sample: Sample, free: list[str]) -> str | None:
    """Asks where a column that is passed over may say that rows are no likes."""
    rows = sample.rows
    kinds = {name: {folded(text) for text in texts_of(rows[name].unique())} for name in free}
    numbers = {name: numbers_of(_filled(rows[name])) for name in free}
    numeric = [
        name for name in free if len(numbers[name]) and np.isfinite(numbers[name]).mean() > 0.5
    ]
    events = [
        name
        for name in free
        if name not in numeric
        and 1 < len(kinds[name]) <= _MOST_KINDS_OF_EVENT
        and np.mean([names.weight_of_event(kind) != 0 for kind in kinds[name]])
        > (0 if names.named(names.VALUES, [name]) else 0.5)
    ]
    votes = [name for name in numeric if set(numbers[name].tolist()) == {-1, 1}]
    against = [
        name
        for name in numeric
        if names.is_named(names.NEGATIVE_FLAGS, name) and numbers[name].any()
    ]
    # A column with many empty cells would lose their rows, so a full one goes first.
    full = [name for name in free if rows[name].null_count <= _RARE * len(rows)]
    for among in (full, free):
        numbered = [name for name in among if name in numeric]
        found = (
            names.named(names.VALUES[:2], numbered)
            or [name for name in among if name in events + votes]
            or names.named(
                names.VALUES[2:], [name for name in numbered if names.plain(name) != "type"]
            )
        )
        if found:
            break
    against += [
        name
        for name in {*events, *names.named([names.EVENTS], free)}.difference(found[:1])
        if min(map(names.weight_of_event, kinds[name])) < 0
    ]
    unknown = [
        name
        for name in free
        if (name in numeric and 1 < len(kinds[name]) <= 21 and len(free) == 1)
        or (names.plain(name) != "type" and names.named(names.VALUES[:3], [name]))
        and len(kinds[name]) > 1
    ]
    if len(choices := found[:1] + against) == 1:
        return choices[0]
    if not sample.has_header and not choices and len(free) == len(numeric) == 1:
        return free[0]
    if choices or unknown:
        raise InputError(
            f"{sample.path}: it is not plain which rows are likes; see {choices or unknown}. Name "
            'the column that says so with --value, or pass --value "" if every row is a like.'
        )
    return None


def _value_keys(name: str, column: pa.ChunkedArray) -> list[Key]:
    if not len(column):
        return [Key("value", name, "empty in the first rows")]
    numbers, kinds = numbers_of(column), sorted({folded(t) for t in texts_of(column.unique())})
    finite = numbers[np.isfinite(numbers)]
    distinct = set(np.unique(finite).tolist())
    is_flag = distinct <= {0, 1} or distinct <= {-1, 1}
    if 2 * len(finite) < len(numbers) or (names.is_named(names.EVENTS, name) and not is_flag):
        if len(kinds) > _MOST_KINDS_OF_EVENT:
            raise InputError(
                f"The column {name!r} holds neither numbers nor a few kinds of event. Name another "
                'with --value, or pass --value "" if every row is a like.'
            )
        weights = {kind: names.weight_of_event(kind) for kind in kinds}
        comment = "guessed from the names: above 0 is a like, and below 0 bars the item"
        return [Key("value", name, "kinds of event"), Key("event_weights", weights, comment)]
    if names.is_named(names.NEGATIVE_FLAGS, name):
        marked = numbers_of(pa.chunked_array([kinds])) > 0
        weights = {kind: -1 if is_set else 1 for kind, is_set in zip(kinds, marked, strict=True)}
        return [Key("value", name), Key("event_weights", weights, "below 0 bars the item")]

    low, high, counts = finite.min(), finite.max(), names.is_named(names.COUNTS, name)
    if is_flag and not counts:
        rare = bool(0 < (share := np.mean(finite > 0)) < _RARE and low == 0)
        dislike = '. -1 is a dislike; for impressions, set candidates.exclude = "positive"'
        return [
            Key(
                "value",
                name,
                f"a flag, set on {share:.1%} of the first rows{dislike * bool(low < 0)}",
            ),
            Key("positive_weight", 5, "with other_weight, what was only shown counts too", rare),
            Key("other_weight", 1, "this gives a history to users who never click", rare),
        ]
    if names.is_named(names.RATINGS, name) or (not counts and high <= 10):
        top = next((scale for scale in (5, 10, 100) if scale / 2 < high <= scale), high)
        liked = round(float(min(0.8 * top, high)), 6)
        return [
            Key("value", name, f"ratings from {low:g} to {high:g}"),
            Key("positive_from", int(liked) if liked.is_integer() else liked, "the lowest like"),
        ]
    returns = "; below 0 is a return" if low < 0 else ""
    return [
        Key("value", name, f"counts from {low:g} to {high:g}{returns}"),
        Key("value_scale", "log", 'or "linear"'),
    ]


def _filled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without empty cells and words for them."""
    if cells.is_text(column.type):
        words = pa.array([word for word in PLACEHOLDERS if not word.startswith("-1")], column.type)
        column = column.filter(pc.invert(pc.is_in(column, words)))
    return column.drop_null()
