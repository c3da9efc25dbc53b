"""The count of a table's rows and faults, and tests for ids that are placeholders or misspelt.

Tasks only count. The driver raises errors, as only it has the counts of the whole table.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError

_EXAMPLES = 3


@dataclass(frozen=True)
class Doubt:
    """A sign of a fault that honest input shows too, though in fewer than half of the cases."""

    signs: int = 0
    cases: int = 0
    message: str = ""

    def __add__(self, other: "Doubt") -> "Doubt":
        message = self.message if self.signs else other.message
        return Doubt(self.signs + other.signs, self.cases + other.cases, message)


@dataclass(frozen=True)
class UserIds:
    """A table's distinct users, and the odd ones among them: those that may be misspelt."""

    SAMPLE: ClassVar[int] = 20_000

    total: int = 0
    odd: int = 0
    sample: list[str] = field(default_factory=list)
    """The odd ids whose hashes come first."""
    placeholder_rows: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "UserIds") -> "UserIds":
        return UserIds(
            self.total + other.total,
            self.odd + other.odd,
            (self.sample + other.sample)[: self.SAMPLE],
            self.placeholder_rows + other.placeholder_rows,
        )


@dataclass
class Tally:
    """Adding two pools their counts."""

    kept: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    """For each kind of malformed row, the first few."""
    values: set[float] = field(default_factory=set)
    """Which of -1, 0 and 1 the value column holds, and one other value if there is any."""
    latest: float | None = None
    """The time of the newest row kept that is not from the future."""
    future: int = 0
    """The rows kept whose time is still to come."""
    dislikes: int = 0
    users: UserIds = UserIds()
    unmatched: dict[str, int] = field(default_factory=dict)
    """Of `users` and of `items`, how many the table that this one is matched to lacks."""
    doubts: dict[str, Doubt] = field(default_factory=dict)
    torn: bool = False
    """A file was split inside a quoted field, and must be read again by one task."""
    error: str | None = None

    @property
    def rows(self) -> int:
        return self.kept + self.left_out.total()

    @property
    def is_flag(self) -> bool:
        return bool(self.values) and (self.values <= {0, 1} or self.values <= {-1, 1})

    def leave_out(self, reason: str, count: SupportsInt) -> None:
        if count:
            self.left_out[reason] += int(count)

    def take_back(self, reason: str, count: SupportsInt) -> None:
        """Leave out rows that were counted as kept."""
        self.kept -= int(count)
        self.leave_out(reason, count)

    def malformed(self, problem: str, count: int, examples: list[str]) -> None:
        """`problem` names the cause and the fix."""
        self.leave_out("malformed", count)
        if count:
            shortened = {example[:120] for example in examples[:_EXAMPLES]}
            self.examples[problem] = sorted({*self.examples.get(problem, []), *shortened})[
                :_EXAMPLES
            ]

    def doubt(self, kind: str, signs: int, cases: int, message: str) -> None:
        """`check` raises the message if, over the whole table, most cases show the sign."""
        self.doubts[kind] = self.doubts.get(kind, Doubt()) + Doubt(signs, cases, message)

    def __add__(self, other: "Tally") -> "Tally":
        times = [tally.latest for tally in (self, other) if tally.latest is not None]
        return Tally(
            kept=self.kept + other.kept,
            left_out=self.left_out + other.left_out,
            examples={**other.examples, **self.examples},
            values=self.values | other.values,
            latest=max(times, default=None),
            future=self.future + other.future,
            dislikes=self.dislikes + other.dislikes,
            users=self.users + other.users,
            unmatched=self.unmatched | other.unmatched,
            doubts={
                kind: self.doubts.get(kind, Doubt()) + other.doubts.get(kind, Doubt())
                for kind in self.doubts | other.doubts
            },
            torn=self.torn or other.torn,
            error=self.error or other.error,
        )

    def check(self, name: str, key: str, malformed_share: float) -> None:
        """Raise if the table `name`, under the config's `key`, cannot be used."""
        if self.error:
            raise InputError(self.error)
        for doubt in self.doubts.values():
            if 2 * doubt.signs > doubt.cases:
                raise InputError(doubt.message)
        malformed = self.left_out["malformed"]
        if malformed > malformed_share * self.rows:
            lines = [f"{name} has {malformed:,} malformed of {self.rows:,} rows."]
            for problem, examples in list(self.examples.items())[:_EXAMPLES]:
                lines += [f"  {problem}:", *(f"    {example!r}" for example in examples)]
            lines.append(f"Mend them, or let a share be left out with {key}.malformed_share.")
            raise InputError("\n".join(lines))

    def record(self) -> dict[str, object]:
        noted = {"future": self.future, "dislikes": self.dislikes, "unmatched": self.unmatched}
        return {
            "read": self.rows,
            "kept": self.kept,
            "left_out": dict(sorted(self.left_out.items())),
            **{name: count for name, count in noted.items() if count},
        }


_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "undefined")
_OTHERS = ("unknown", "(not set)", "anonymous", "anon", "guest", "<pad>", "[pad]", "<unk>", "[unk]")
PLACEHOLDERS = sorted(
    {case(word) for word in _WORDS + _OTHERS for case in (str.lower, str.upper, str.title)}
    | {"NaN", "\\N", "-", "?", "-1", "-1.0", "00000000-0000-0000-0000-000000000000"}
)
"""What programs write where they have no id."""

_LOOSENINGS = (
    (r"^\{?(\w{8})-(\w{4})-(\w{4})-(\w{4})-(\w{12})\}?$", r"\1\2\3\4\5"),
    (r"^(-?\d+)[.,]0+$", r"\1"),
    (r"^\+?0*(\d)", r"\1"),
    (r"^(\d{1,3}),(\d{3})$", r"\1\2"),
)
_AMBIGUOUS_SHARE = 0.1


class Respelt(NamedTuple):
    """Ids that another table has only in another spelling."""

    found: Array
    """(ids,) bool."""
    pair: tuple[str, str] | None
    """One of them, and the other table's spelling of it."""


def is_placeholder(ids: pa.StringArray) -> Array:
    return pc.is_in(ids, pa.array(PLACEHOLDERS)).to_numpy(zero_copy_only=False)


def rounded_id(ids: pa.StringArray, name: str) -> str | None:
    """An error's message, if a spreadsheet has rounded an id to the like of `4.39801E+10`."""
    found = ids.filter(pc.match_substring_regex(ids, r"^\d([.,]\d+)?[eE]\+\d\d$"))
    if not len(found):
        return None
    written = found[0].as_py()
    return (
        f"{name} has the id {written!r}, a number that may have lost digits. Export the column "
        f'again as text or, to leave such rows out, set missing = ["{written}"] on that table.'
    )


def loosened(ids: pa.StringArray) -> pa.StringArray:
    """One spelling for all that exports and spreadsheets make of an id.

    It has no outer quotes or spaces, leading zeros, `.0`, capitals or dashes of a UUID.
    """
    loose = pc.utf8_lower(pc.utf8_trim(ids, " \t\"'=\u00a0\u200b\ufeff"))
    if pc.string_is_ascii(loose).false_count:
        loose = pc.utf8_normalize(loose, "NFKC")
    # Rewriting is slow, and most ids need none.
    odd = pc.match_substring_regex(loose, r"^[+0]|[-.,]")
    rewritten = loose.filter(odd)
    for pattern, replacement in _LOOSENINGS:
        rewritten = pc.replace_substring_regex(rewritten, pattern, replacement)
    return pc.replace_with_mask(loose, odd, rewritten)


def alike(ids: pa.StringArray, loose: pa.StringArray) -> pa.StringArray:
    """Those of the ids that have one of these loosened spellings."""
    return ids.filter(pc.is_in(loosened(ids), loose))


def respelt(unmatched: pa.StringArray, among: pa.StringArray) -> Respelt:
    """`among` holds distinct ids, and none of `unmatched`.

    Where it tells such spellings apart itself, as with `007` and `7`, they are different ids.
    """
    if not len(unmatched):
        return Respelt(np.zeros(0, bool), None)
    loose = loosened(unmatched)
    near = alike(among, loose)
    keys = loosened(near)
    spellings = keys.value_counts().field("counts").to_numpy()
    places = pc.index_in(loose, keys).fill_null(-1).to_numpy()
    if not len(near) or np.mean(spellings > 1) > _AMBIGUOUS_SHARE:
        return Respelt(np.zeros(len(unmatched), bool), None)
    first = np.argmax(places >= 0)
    return Respelt(places >= 0, (unmatched[first].as_py(), near[places[first]].as_py()))
