"""Turns a table's cells into records: user, item, value, positive and, where needed, time.

The cells come under the names of the config's keys. Every row that is not kept is counted.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tables import Interactions, Table
from adaptdiv_spark.reading import cells
from adaptdiv_spark.reading.columns import folded
from adaptdiv_spark.reading.tally import Tally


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
                columns[role] = cells.ids(raw[role])
                sieve.drop_nulls(f"no {role} id", columns[role])
                sieve.reject_line_breaks(role, columns[role], self.key)
        columns |= self.measures(raw, sieve)
        tally.kept += int(sieve.kept.sum())
        records = pa.table(columns)
        return records if sieve.kept.all() else records.filter(sieve.kept)

    def measures(self, raw: pa.Table, sieve: "_Sieve") -> dict[str, Array]:
        for role in ("score", "rank"):
            if role in raw.column_names:
                sieve.drop_nulls(f"no {role}", raw[role])
                return {"value": self.numbers(raw, role, sieve)}
        return {}

    def numbers(self, raw: pa.Table, role: str, sieve: "_Sieve", fix: str = "") -> Array:
        column = f"{self.name}, column {getattr(self.table, role)!r},"
        values = cells.numbers(raw[role], self.decimal, column, self.key)
        sieve.reject(f"The {role} must be a finite number{fix}", ~np.isfinite(values), role)
        return values


@dataclass(frozen=True)
class LogReader(Reader):
    """For the log. A record's value is the row's weight."""

    table: Interactions
    keep_times: bool
    window: tuple[float, float]
    """Rows are kept from the first time to before the second."""

    def measures(self, raw: pa.Table, sieve: "_Sieve") -> dict[str, Array]:
        log, found = self.table, {}
        if log.time:
            times = self._times(raw, sieve)
            if self.keep_times:
                found["time"] = times
        if log.value:
            found["value"], found["positive"] = self._weights(raw, sieve)
        else:
            found["value"] = np.full(len(raw), log.positive_weight, np.float32)
        if log.time:
            latest = np.max(times, where=sieve.kept & np.isfinite(times), initial=-np.inf)
            if latest > (-np.inf if sieve.tally.latest is None else sieve.tally.latest):
                sieve.tally.latest = float(latest)
        return found

    def _times(self, raw: pa.Table, sieve: "_Sieve") -> Array:
        times = cells.seconds(raw["time"], self.table.time_format)
        unread = ~np.isfinite(times)
        if self.keep_times or np.isfinite(self.window).any():
            sieve.drop_nulls("no time", raw["time"])
        elif raw["time"].null_count:
            unread &= raw["time"].is_valid().to_numpy()
        problem = (
            "The time must be ISO 8601 or epoch seconds or milliseconds. For other forms, where "
            f'day and month could be swapped, set {self.key}.time_format, as in "%d/%m/%Y %H:%M"'
        )
        sieve.reject(problem, unread, "time")
        sieve.drop("before the window", times < self.window[0])
        sieve.drop("after as_of", times >= self.window[1])
        return times

    def _weights(self, raw: pa.Table, sieve: "_Sieve") -> tuple[Array, Array]:
        log = self.table
        sieve.drop_nulls("no value", raw["value"])
        if log.event_weights:
            known = {folded(kind): weight for kind, weight in log.event_weights.items()}
            kinds = raw["value"].cast(pa.string())
            values = cells.by_distinct(kinds, lambda texts: texts.str.casefold().map(known))
            problem = f"Every kind of event needs a weight in {self.key}.event_weights"
            sieve.reject(problem, np.isnan(values), "value")
        else:
            fix = f" or a flag. For kinds of event, set {self.key}.event_weights"
            values = self.numbers(raw, "value", sieve, fix)
            sieve.note_values(values)

        positive = values > 0 if log.positive_from is None else values >= log.positive_from
        if log.event_weights:
            return values.astype(np.float32), positive
        scale: Any = 1
        if log.value_scale:
            amounts = np.maximum(values, 0)
            scale = np.log1p(amounts) if log.value_scale == "log" else amounts
        weights = np.where(positive, log.positive_weight * scale, log.other_weight)
        return weights.astype(np.float32), positive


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
        letters = np.frombuffer(ids.buffers()[2] or b"", np.uint8)
        if letters.min(initial=255) <= ord("\n"):
            broken = np.asarray(pc.match_substring(ids, "\n").fill_null(False))
            problem = (
                f"An id holds a line break. If quotes are ordinary text, set {key}.quoted = false"
            )
            self.reject(problem, broken, role)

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
