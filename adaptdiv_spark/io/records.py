"""Turns a table's cells into records: user, item, value and, for the log, its marks and time.

The cells come under the names of the config's keys. Integer ids stay integers.
Every row that is not kept is counted.
"""

import re
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, times
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.tables import CandidateTable, Interactions, Table
from adaptdiv_spark.io.tally import Tally

_MASK = 1e30  # recommenders bar an item by a score of -inf, or of the lowest float
_HEAVIEST = 1e30  # sums of weights must fit a float32
_CLOCK_SKEW_SECONDS = 300
_ZONES_SECONDS = 14 * 3600
"""Local times that are read as UTC can be this far ahead. A row beyond it has not happened."""
FUTURE = "in the future"
CELL_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Reader:
    """For tables of users, of pairs, and of pairs with a score or a rank."""

    name: str
    key: str
    table: Table
    decimal: str | None

    def __call__(self, raw: pa.Table, tally: Tally) -> pa.Table:
        sieve = _Sieve(raw, tally)
        columns: dict[str, Any] = {}
        for role in ("user", "item"):
            if role in raw.column_names:
                as_it_is = pa.types.is_integer(raw[role].type) and not self.table.missing
                ids = raw[role] if as_it_is else cells.ids(raw[role], self.table.missing)
                sieve.drop_nulls(f"no {role} id", ids)
                if not as_it_is:
                    sieve.reject_line_breaks(role, ids, self.key)
                columns[role] = ids
        columns |= self.measures(raw, sieve)
        tally.kept += int(np.count_nonzero(sieve.kept))
        records = pa.table(columns).combine_chunks()
        return records if sieve.kept.all() else records.filter(sieve.kept)

    def measures(self, raw: pa.Table, sieve: "_Sieve") -> dict[str, Array]:
        if "score" in raw.column_names:
            scores = self.numbers(raw, "score", sieve)
            if isinstance(self.table, CandidateTable) and self.table.lower_is_better:
                scores = -scores
            sieve.drop("masked score", scores <= -_MASK)
            key = f"{self.key}.lower_is_better"
            problem = (
                f"The score must be a finite number below {_MASK:g}. If such scores bar an item, "
                f"check {self.table.alias(key)}"
            )
            sieve.reject(problem, ~(scores < _MASK), "score")
            return {"value": scores}
        if "rank" in raw.column_names:
            ranks = self.numbers(raw, "rank", sieve)
            sieve.reject("The rank must be a finite number", ~np.isfinite(ranks), "rank")
            return {"value": ranks}
        return {}

    def numbers(self, raw: pa.Table, role: str, sieve: "_Sieve") -> Array:
        sieve.drop_nulls(f"no {role}", raw[role])
        if role == "score" and raw[role].type == pa.float32():
            return raw[role].to_numpy()
        return cells.numbers(raw[role], self.decimal, self.column(role), self.key)

    def column(self, role: str) -> str:
        return f"{self.name}, column {getattr(self.table, role)!r},"


@dataclass(frozen=True)
class UserColumnsReader(Reader):
    """For `[users]` with further columns. A record's `item` is the user's cells, joined."""

    def measures(self, raw: pa.Table, _sieve: object) -> dict[str, Array]:
        columns = (raw[role].cast(pa.string()) for role in raw.column_names if role != "user")
        joined = pc.binary_join_element_wise(*columns, CELL_SEPARATOR, null_handling="replace")
        return {"item": joined}


@dataclass(frozen=True)
class LogReader(Reader):
    """For the log. A record's value is the row's weight, but a return's is its negative quantity.

    An event that undoes another has minus that one's weight, and is not marked as disliked.
    """

    table: Interactions
    needs_times: bool
    """Whether a row without a time is left out. Else its time is NaN."""
    window: tuple[float, float]
    """Rows are kept from the first time to before the second."""
    minus_one_dislikes: bool = True
    """False where the -1 of a flag is an impression."""
    keeps_bars: bool = False
    """Whether the rows of `unlearnt` are kept here, to be set aside once they are in blocks."""
    now: float = field(default_factory=time.time)

    def measures(self, raw: pa.Table, sieve: "_Sieve") -> dict[str, Array]:
        log, found = self.table, dict[str, Array]()
        instants = self._times(raw, sieve) if log.time else None
        if log.value:
            found |= self._weights(raw, sieve)
        else:
            found["value"] = np.full(len(raw), log.positive_weight, np.float32)
        if instants is not None:
            sieve.note_times(instants, self.now + _CLOCK_SKEW_SECONDS)
            found["time"] = instants
        return found

    def _times(self, raw: pa.Table, sieve: "_Sieve") -> Array:
        log, what = self.table, self.column("time")
        instants = times.seconds(raw["time"], log.time_format, what, self.key, log.time_zone)
        unread = np.isnan(instants)
        if raw["time"].null_count:
            unread &= raw["time"].is_valid().to_numpy()
        problem = (
            "The time must be ISO 8601, or an epoch number that does not read as a date. For other "
            f'forms set {self.key}.time_format, as in "%d/%m/%Y %H:%M" or "%Y%m%d%H%M%S"; "%s" '
            "says that it is an epoch number"
        )
        if self.table.time_format:
            problem = f"The time must fit {self.key}.time_format, {self.table.time_format!r}"
        sieve.reject(problem, unread, "time")
        if not self.keeps_bars:
            for reason, rows in self.unlearnt(instants).items():
                sieve.drop(reason, rows)
        if self.window[1] < np.inf:
            sieve.drop("after as_of", instants >= self.window[1])
        elif (ahead := instants > self.now + _ZONES_SECONDS).any():
            sieve.drop(FUTURE, ahead)
        return instants

    def unlearnt(self, instants: Array) -> dict[str, Array]:
        """By reason, the rows that nothing is learnt from, though they may bar an item."""
        if not (self.needs_times or np.isfinite(self.window).any()):
            return {}
        return {"no time": np.isnan(instants), "before the window": instants < self.window[0]}

    def _weights(self, raw: pa.Table, sieve: "_Sieve") -> dict[str, Array]:
        log = self.table
        undoing: list[float] = []
        if log.event_weights or log.undoes:
            sieve.drop_nulls("no value", raw["value"])
            weighed, undoing = _kinds_of_event(log)
            values = cells.by_distinct(
                raw["value"], lambda kinds: [weighed.get(folded(kind), np.nan) for kind in kinds]
            )
            problem = f"Every kind of event needs a weight in {self.key}.event_weights"
            sieve.reject(problem, np.isnan(values), "value")
        else:
            values = self.numbers(raw, "value", sieve)
            problem = (
                f"The value must be a finite number below {_HEAVIEST:g}, or a flag. For kinds of "
                f"event, set {self.key}.event_weights"
            )
            sieve.reject(problem, ~(np.abs(values) < _HEAVIEST), "value")
            sieve.note_values(values)

        positive = values > 0 if log.positive_from is None else values >= log.positive_from
        disliked = (values < 0) & ~positive
        if not (self.minus_one_dislikes or log.event_weights or log.value_scale):
            disliked[:] = False
        if undoing:
            disliked &= ~np.isin(values, undoing)
        sieve.tally.dislikes += int(np.count_nonzero(disliked & sieve.kept))
        if log.event_weights:
            weights = values.astype(np.float32)
        else:
            liked: Any = np.float32(log.positive_weight)
            if log.value_scale:
                amounts = np.clip(values, 0, _HEAVIEST)
                scale = np.log1p(amounts) if log.value_scale == "log" else amounts
                liked = (log.positive_weight * scale).astype(np.float32)
            weights = np.where(positive, liked, np.float32(log.other_weight))
            weights[disliked] = values[disliked] if log.value_scale else min(log.other_weight, 0)
        return {"value": weights, "positive": positive, "disliked": disliked}


def undone_kinds(log: Interactions) -> dict[str, str]:
    """`undoes`, or else the kinds that weigh below 0 and are named as the reverse of another."""
    if log.undoes is not None:
        return log.undoes

    def without(pattern: str, kind: str) -> str | None:
        rest, found = re.subn(pattern, "", re.sub(r"[\W_]", "", folded(kind)))
        return rest if found else None

    weights = log.event_weights or {}
    added = {without("add(ed)?(to)?|$", kind): kind for kind in weights if weights[kind] > 0}
    removed = {kind: without("^un|(remove|delete)d?(from)?", kind) for kind in weights}
    return {
        kind: added[rest] for kind, rest in removed.items() if weights[kind] < 0 and rest in added
    }


def _kinds_of_event(log: Interactions) -> tuple[dict[str, float], list[float]]:
    """Each kind's weight, and the weights of those that undo another."""
    weights = {folded(kind): weight for kind, weight in (log.event_weights or {}).items()}
    undone = {folded(kind): folded(other) for kind, other in undone_kinds(log).items()}
    for kind in dict.fromkeys(undone.values()):
        if weights.get(kind, 0) <= 0:
            raise InputError(
                f"interactions.undoes names {kind!r}, so give that a weight above 0 in "
                "interactions.event_weights."
            )
        # Rows are told apart by weight alone, so another kind's weight is avoided by a hair.
        taken = {
            np.float32(abs(weight))
            for other, weight in weights.items()
            if other not in (kind, *undone)
        }
        own = np.float32(weights[kind])
        while own in taken:
            own = np.nextafter(own, np.float32(np.inf))
        weights[kind] = float(own)
    undoing = {kind: -weights[other] for kind, other in undone.items()}
    return weights | undoing, list(undoing.values())


class _Sieve:
    """The rows still kept. A row is counted once, for the first reason that drops it."""

    def __init__(self, raw: pa.Table, tally: Tally) -> None:
        self.raw, self.tally, self.kept = raw, tally, np.ones(len(raw), bool)

    def drop(self, reason: str, rows: Array) -> None:
        self.tally.leave_out(reason, np.count_nonzero(rows & self.kept))
        self.kept &= ~rows

    def drop_nulls(self, reason: str, column: pa.ChunkedArray) -> None:
        if column.null_count:
            self.drop(reason, np.asarray(column.is_null()))

    def reject(self, problem: str, rows: Array, role: str) -> None:
        bad = np.flatnonzero(rows & self.kept)
        if len(bad):
            examples = self.raw[role].take(bad[:100]).unique().to_pylist()
            self.tally.malformed(problem, len(bad), [str(example) for example in examples])
            self.kept[bad] = False

    def reject_line_breaks(self, role: str, ids: pa.StringArray, key: str) -> None:
        """Two stray quotes would otherwise turn all the rows between them into one id."""
        if cells.bytes_of(ids)[1].min(initial=255) <= ord("\r"):
            broken = np.asarray(pc.match_substring_regex(ids, r"[\n\r\x00]").fill_null(False))
            problem = (
                "An id holds a line break or a zero byte. If quotes are ordinary text, set "
                f"{key}.quoted = false"
            )
            self.reject(problem, broken, role)

    def note_times(self, instants: Array, now: float) -> None:
        """Rows from the future are counted, and never make the log look fresh."""
        kept = instants if self.kept.all() else instants[self.kept]
        latest = kept.max(initial=-np.inf)
        if not latest <= now:
            self.tally.future += int(np.count_nonzero(kept > now))
            latest = kept[kept <= now].max(initial=-np.inf)
        if latest > (-np.inf if self.tally.latest is None else self.tally.latest):
            self.tally.latest = float(latest)

    def note_values(self, values: Array) -> None:
        """Note enough of the values to tell a flag from a rating."""
        others = self.kept.copy()
        for flag in (-1.0, 0.0, 1.0):
            matches = others & (values == flag)
            if matches.any():
                self.tally.values.add(flag)
                others ^= matches
        if others.any() and self.tally.values <= {-1, 0, 1}:
            self.tally.values.add(float(values[others.argmax()]))
