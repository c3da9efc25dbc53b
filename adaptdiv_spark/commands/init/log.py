"""Guesses what a log's columns mean, from a sample of their cells and from their names.

Only `init` guesses, and it writes each guess down for a person to read. A job never does. Where
cells and names do not settle a column, it asks for a flag.
"""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, times
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.tally import PLACEHOLDERS
from adaptdiv_spark.items.columns import share_matching

# Usual names of columns and events, as `plain` spells them. In a tuple the likeliest comes first.
_PEOPLE = (
    "user|customer|cust|visitor|client|member|reader|listener|account|reviewer|shopper|buyer"
    "|player|subscriber|viewer"
)
_THINGS = (
    "item|offer|movie|film|product|prod|book|article|track|song|video|sku|stock|game|recipe|anime"
    "|news|course|business|venue|listing|episode"
)
_ID = "(id|ids|no|nr|num|number|key|code|uuid|guid|hash|idx)"

USERS = (
    rf"({_PEOPLE}){_ID}?|uid",
    rf"({_PEOPLE})name",
    rf".*({_PEOPLE})(pseudo)?{_ID}",
    rf"(session|device|cookie|anonymous|profile){_ID}?",
)
ITEMS = (
    rf"(?!stock$)({_THINGS}){_ID}?|content{_ID}|iid|asin|isbn(1[03])?|ean|upc|gtin",
    rf"({_THINGS})(name|title)",
    rf"(?!order|line|cart|basket).*(({_THINGS}){_ID}|asin)",
    rf"(artist|album|post|ad|app|content){_ID}?|artistname",
)
TITLES = ("title", "name", rf"({_THINGS})(title|name)")
TIMES = r"timestamp|time|utcdate|datetime|event(time|timestamp|date)|createdat|ts|date|day"
OTHER_TIMES = (
    r".*(birth|dob|signup|regist|join|releas|publish|ship|deliver|expir|update|load|ingest).*"
)
RATINGS = r"(user|review|book|star|my)?(rating|stars?|score)(value)?|overall|rate|grade"
FLAGS = (
    r"(was|is|has)?(click|clicked|like|liked|purchased|bought|recommended|converted|thumbs?|vote)"
    r"|feedback|label|thumbsup|votedup"
)
NEGATIVE_FLAGS = (
    r"(was|is|has)?(dislike|return|refund|cancell?|skipp?|dismiss|hidden|thumbsdown|notinterest)"
    r"(e?d|ation)?"
)
EVENTS = r"(event|action|interaction|behaviou?r|activity)(type|name|kind)?|type"
COUNTS = r"(play|view|click|listen|purchase|order)?count|plays|views|clicks|quantity|qty|weight"
VALUES = (RATINGS, FLAGS, EVENTS, COUNTS, "(event)?value")

_GOOD = {
    5: "purchase|buy|bought|order|transaction|checkout",
    3: "cart|basket|bag|wish(list)?|fav|favou?rite|like|love|save|share|bookmark|follow|subscribe"
    "|thumbs?up|upvote",
    1: "view|click|play|watch|listen|read|open|visit|pv|tap|stream|download",
}
_ANY_GOOD = "|".join(_GOOD.values())
_FILLER = "add|added|to|item|product|page|detail|details|video|song|track|complete|completed|placed"
_BAD = re.compile(
    rf"^(un|dis|not?)({_ANY_GOOD}|interest)|dislike|notinterest|thumbs?down|downvote|remove|delete"
    r"|skip|hid(e|den)|return(?!ing)|refund|cancel|dismiss|block|reject|hate"
)

_NULLS = {"null", "NULL", "\\N"}
_MOST_KINDS_OF_EVENT = 30
_RARE = 0.1
_DAY, _YEAR, _SECONDS_IN_1990 = 86_400, 31_557_600, 631_152_000
_DATE = r"^(\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]|[A-Za-z]{3,9} \d\d?, )\d{1,4}([ T].*)?$"
_DAY_FORMATS = [
    *(
        order.replace(" ", mark)
        for order in ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
        for mark in "/.-"
    ),
    *("%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
]
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DIGIT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


class Key(NamedTuple):
    """One line of a config."""

    name: str
    value: Any
    comment: str = ""
    active: bool = True
    """A key that is only suggested is written as a comment."""


class Sample(NamedTuple):
    path: str
    form: list[Key]
    rows: pa.Table
    """Without a header, its columns are `column1`, `column2` and so on."""
    has_header: bool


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
        flat = (field.name for field in rows.schema if not pa.types.is_nested(field.type))
        return [name for name in flat if name not in roles.values() and texts_of(rows[name])]

    for role, usual in (("user", USERS), ("item", ITEMS)):
        if role not in roles:
            roles[role] = _id_column(sample, role, usual, free())
    if "time" not in flags and (column := _time_column(sample, roles, free())):
        roles["time"] = column
    if "value" not in flags and (column := _value_column(sample, free())):
        roles["value"] = column
    return roles


def log_keys(
    rows: pa.Table, roles: Mapping[str, str], time_format: str | None, weights: str | None
) -> list[Key]:
    """The keys of `[interactions]` that say what the columns mean. The last two are flags."""
    keys = [*missing_keys(rows, roles), Key("user", roles["user"]), Key("item", roles["item"])]
    if name := roles.get("time"):
        keys.append(Key("time", name))
        if time_format := time_format or _time_format(name, _filled(rows[name])):
            keys.append(Key("time_format", time_format, f"as in {texts_of(rows[name])[0]!r}"))
    if name := roles.get("value"):
        return keys + _value_keys(name, _filled(rows[name]), weights)
    hint = "a rating, count, flag or event; else every row is a like"
    return [*keys, Key("value", "", hint, False)]


def share_of_repeats(rows: pa.Table, keys: Mapping[str, Any]) -> float:
    """The share of purchases whose buyer bought the item on an earlier day too."""
    if "time" not in keys:
        return 0
    bought = np.ones(len(rows), bool)
    if weights := keys.get("event_weights"):
        kinds = rows[keys["value"]].cast(pa.string()).fill_null("").to_pylist()
        bought = np.array([weights.get(folded(kind)) for kind in kinds]) == max(
            *weights.values(), 5
        )
    elif name := keys.get("value"):
        counts_purchases = "value_scale" in keys or is_named(".*(purchase|bought).*", name)
        bought = (numbers_of(rows[name]) > 0) & counts_purchases
    days = _seconds(rows[keys["time"]], keys.get("time_format")) // _DAY
    purchases = pa.table([rows[keys["user"]], rows[keys["item"]], days], ["user", "item", "day"])
    purchases = purchases.filter(bought).drop_null()
    pairs, dated = (
        len(purchases.group_by(purchases.column_names[:n]).aggregate([])) for n in (2, 3)
    )
    return 1 - pairs / dated if dated else 0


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


def holds_dates(column: pa.ChunkedArray) -> bool:
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    return share_matching(_DATE, texts_of(column[:1000])) > 0.5


def is_constant_for(
    groups: pa.ChunkedArray, column: pa.ChunkedArray, in_doubt: bool = False
) -> bool:
    """Whether a row's group tells its cell, with a tenth of the errors of guessing the commonest.

    So a country that most rows share is not constant for an item, and a title with a few slips is.
    `in_doubt` is the answer where the groups of several rows show no two different cells.
    """
    if pa.types.is_nested(column.type):
        column = pa.array(map(str, column.to_pylist()), mask=column.is_null().to_numpy())
    pairs = pa.table([groups, column], ["group", "cell"]).drop_null()
    counts = pairs.group_by(["group", "cell"]).aggregate([([], "count_all")]).to_pandas()
    counts = counts[counts.groupby("group")["count_all"].transform("sum") > 1]
    if counts["cell"].nunique() < 2:
        return in_doubt
    rows = counts["count_all"].sum()
    errors = rows - counts.groupby("group")["count_all"].max().sum()
    return bool(errors < _RARE * (rows - counts.groupby("cell")["count_all"].sum().max()))


def plain(name: str) -> str:
    """Without case, punctuation, or the type that a header such as `rating:float` adds."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)(_seq)?$", "", name.casefold()))


def is_named(pattern: str, column: str) -> bool:
    return bool(re.fullmatch(pattern, plain(column)))


def named(patterns: Sequence[str], columns: Sequence[str]) -> list[str]:
    """The columns that fit the first pattern that any fits."""
    fitting = ([column for column in columns if is_named(one, column)] for one in patterns)
    return next(filter(None, fitting), [])


def weight_of_event(kind: str) -> int:
    """Above 0 only if every word of it is plainly positive."""
    word = plain(kind)
    if _BAD.search(word):
        return 0 if re.match("un(hid|block|skip)", word) else -1
    if not re.fullmatch(rf"(({_ANY_GOOD})(e?[ds]|ing)?|{_FILLER})+", word):
        return 0
    # To view a basket is only a view.
    return min((weight for weight, good in _GOOD.items() if re.search(good, word)), default=0)


def _flagged(sample: Sample, role: str, name: str) -> str:
    columns = sample.rows.column_names
    for same in (str, folded, plain):
        if len(found := [column for column in columns if same(column) == same(name)]) == 1:
            return found[0]
    if name.isdecimal() and 0 < int(name) <= len(columns):
        return columns[int(name) - 1]
    raise InputError(f"{sample.path} has no column {name!r} for --{role}. {_shown(sample)}")


def _id_column(sample: Sample, role: str, usual: Sequence[str], free: list[str]) -> str:
    rows = sample.rows
    found = named(usual, [name for name in free if not holds_dates(rows[name])])
    # `item_id` goes before `item`, and both before `sku`, unless they only number the rows.
    stems = {plain(name) for name in found}
    found = [name for name in found if f"{plain(name)}id" not in stems]
    own = [name for name in found if is_named(f"{role}(id)?", name)]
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


def _time_column(sample: Sample, roles: Mapping[str, str], free: list[str]) -> str | None:
    """The finest column of times, whatever it is called, unless it is a user's or an item's own."""
    rows, instants = sample.rows, {}
    for name in free:
        if is_named(OTHER_TIMES, name) or cells.words_of(name)[-1:] == ["id"]:
            continue
        column = _filled(rows[name])
        if readings := _readings(column):
            seconds = next(iter(readings.values()))
            recent = (seconds > _SECONDS_IN_1990) & (seconds < time.time() + _YEAR)
            if (holds_dates(column) or recent.mean() > 0.9) and 2 * len(column) > len(rows):
                instants[name] = seconds
    if not instants:  # numbers that are no dates can still order rows
        numeric = [name for name in free if np.isfinite(numbers_of(_filled(rows[name]))).all()]
        return next(iter(named([TIMES], numeric)), None)
    ids = [rows[roles["user"]], rows[roles["item"]]]
    found = [name for name in instants if not any(is_constant_for(id_, rows[name]) for id_ in ids)]
    found = found or named([".*(time|date|stamp).*|ts"], list(instants))
    # Columns that tell of one moment, such as a timestamp and its date, lie within a day.
    middles = {name: np.nanmedian(instants[name]) for name in found}
    usual = [middles[name] for name in named([TIMES], found) or found]
    if not usual or np.ptp(usual) > _DAY:
        raise InputError(
            f"{sample.path}: it is not plain which of {list(instants)} says when a user met an "
            'item. Name the column with --time, or pass --time "" if none does.'
        )
    same = [name for name in found if abs(middles[name] - usual[0]) <= _DAY]
    return max(same, key=lambda name: len(np.unique(instants[name])))


def _time_format(name: str, column: pa.ChunkedArray) -> str | None:
    """Where days could be months or years, the wrong readings scatter the rows far more widely."""
    readings = _readings(column)
    if not len(column) or None in readings:
        return None
    spans = {one: np.nanmax(seconds) - np.nanmin(seconds) for one, seconds in readings.items()}
    best, *others = sorted(spans, key=spans.__getitem__) or [None]
    if best and all(spans[other] > 5 * spans[best] > 10 * _DAY for other in others):
        return best
    fitting = f"It fits {list(spans)}" if spans else "Its form is unknown"
    raise InputError(
        f"The column {name!r} holds times such as {texts_of(column[:1])[0]!r}. {fitting}. Give its "
        'strptime pattern with --time-format, or pass --time "" to do without times.'
    )


def _readings(column: pa.ChunkedArray) -> dict[str | None, Array]:
    """The column's seconds by each format that fits nearly all its cells. None is no format."""

    def fits(time_format: str | None, rows: int) -> bool:
        return bool(np.isfinite(_seconds(column[:rows], time_format)).mean() > 0.9)

    numeric = column.type != pa.bool_() and np.isfinite(numbers_of(column[:20])).any()
    if not (len(column) and (numeric or holds_dates(column))):
        return {}
    if fits(None, 1000):
        return {None: _seconds(column, None)}
    example = texts_of(column[:1])[0]
    formats = [day + clock for day in _DAY_FORMATS for clock in _CLOCK_FORMATS]
    if example.isdecimal():
        formats = [_DIGIT_FORMATS[len(example)]] if len(example) in _DIGIT_FORMATS else []
    readings = {one: _seconds(column, one) for one in formats if fits(one, 20)}
    read = {one: np.isfinite(seconds).sum() for one, seconds in readings.items()}
    return {one: readings[one] for one in readings if read[one] == max(read.values())}


def _seconds(column: pa.ChunkedArray, time_format: str | None) -> Array:
    return times.seconds(column, time_format, "The time", "interactions")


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
        and np.mean([weight_of_event(kind) != 0 for kind in kinds[name]])
        > (0 if named(VALUES, [name]) else 0.5)
    ]
    votes = [name for name in numeric if set(numbers[name].tolist()) == {-1, 1}]
    against = [name for name in numeric if is_named(NEGATIVE_FLAGS, name) and numbers[name].any()]
    # A column with many empty cells would lose their rows, so a full one goes first.
    full = [name for name in free if rows[name].null_count <= _RARE * len(rows)]
    for among in (full, free):
        numbered = [name for name in among if name in numeric]
        found = (
            named(VALUES[:2], numbered)
            or [name for name in among if name in events + votes]
            or named(VALUES[2:], [name for name in numbered if plain(name) != "type"])
        )
        if found:
            break
    against += [
        name
        for name in {*events, *named([EVENTS], free)}.difference(found[:1])
        if min(map(weight_of_event, kinds[name])) < 0
    ]
    unknown = [
        name
        for name in free
        if (name in numeric and 1 < len(kinds[name]) <= 21 and len(free) == 1)
        or (plain(name) != "type" and named(VALUES[:3], [name]))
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


def _value_keys(name: str, column: pa.ChunkedArray, flag: str | None) -> list[Key]:
    if not len(column):
        return [Key("value", name, "empty in the first rows")]
    numbers, kinds = numbers_of(column), sorted({folded(t) for t in texts_of(column.unique())})
    finite = numbers[np.isfinite(numbers)]
    distinct = set(np.unique(finite).tolist())
    is_flag = distinct <= {0, 1} or distinct <= {-1, 1}
    if flag or 2 * len(finite) < len(numbers) or (is_named(EVENTS, name) and not is_flag):
        if len(kinds) > _MOST_KINDS_OF_EVENT:
            raise InputError(
                f"The column {name!r} holds neither numbers nor a few kinds of event. Name another "
                'with --value, or pass --value "" if every row is a like.'
            )
        weights = {kind: weight_of_event(kind) for kind in kinds} | _given_weights(flag)
        if max(weights.values()) <= 0:
            example = ",".join(f"{kind}=1" for kind in kinds)
            raise InputError(
                f"The column {name!r} holds the events {kinds}. What do they mean? Give each a "
                f"weight, as in --weights {example!r}: above 0 is a like, such as 1 for a view and "
                "5 for a purchase, 0 says nothing, and below 0 bars the item."
            )
        comment = (
            "guessed from the names: " * (not flag) + "above 0 is a like, below 0 undoes or bars"
        )
        return [Key("value", name, "kinds of event"), Key("event_weights", weights, comment)]
    if is_named(NEGATIVE_FLAGS, name):
        marked = numbers_of(pa.chunked_array([kinds])) > 0
        weights = {kind: -1 if is_set else 1 for kind, is_set in zip(kinds, marked, strict=True)}
        return [Key("value", name), Key("event_weights", weights, "below 0 bars the item")]

    low, high, counts = finite.min(), finite.max(), is_named(COUNTS, name)
    if is_flag and not counts:
        rare = bool(0 < (share := np.mean(finite > 0)) < _RARE and low == 0)
        dislike = '. -1 is a dislike; for impressions, set candidates.exclude = "positive"'
        comment = f"a flag, set on {share:.1%} of the first rows{dislike * bool(low < 0)}"
        return [
            Key("value", name, comment),
            Key("positive_weight", 5, "with other_weight, what was only shown counts too", rare),
            Key("other_weight", 1, "this gives a history to users who never click", rare),
        ]
    if is_named(RATINGS, name) or (not counts and high <= 10):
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


def _given_weights(flag: str | None) -> dict[str, float]:
    pairs = (pair.rpartition("=") for pair in flag.split(",")) if flag else ()
    try:
        return {folded(kind): float(weight) for kind, _, weight in pairs}
    except ValueError:
        raise InputError(f"--weights is {flag!r}. Write it as in view=1,purchase=5.") from None


def _filled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without empty cells and words for them."""
    if cells.is_text(column.type):
        words = pa.array([word for word in PLACEHOLDERS if not word.startswith("-1")], column.type)
        column = column.filter(pc.invert(pc.is_in(column, words)))
    return column.drop_null()
