"""What the usual names of columns and of events mean. All are matched as `plain` spells them."""

import re
from collections.abc import Sequence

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
"""Patterns, the likeliest first."""
ITEMS = (
    rf"(?!stock$)({_THINGS}){_ID}?|content{_ID}|iid|asin|isbn(1[03])?|ean|upc|gtin",
    rf"({_THINGS})(name|title)",
    rf"(?!order|line|cart|basket).*(({_THINGS}){_ID}|asin)",
    rf"(artist|album|post|ad|app|content){_ID}?|artistname",
)
TITLES = ("title", "name", rf"({_THINGS})(title|name)")
TIMES = (
    "timestamp|time|utcdate|datetime|eventtime|eventtimestamp|createdat|ts|unixreviewtime",
    "date|eventdate|day",
    r"(?!.*(birth|signup|regist|join|releas|publish|ship|deliver|expir|dwell|play|watch|read|total"
    r"|life|run|update))(.*(timestamp|time|date)(utc|ms)?|.*edat|tdat|dt)",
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
ATTRIBUTES = (
    r"genres?|category|categories|brand|authors?|artist|tags?|keywords|topic|directors?|publisher"
    r"|country|language|colou?r"
)
DESCRIPTIONS = r"(product|item|short|long)?description|plot|overview|summary|abstract|synopsis"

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
