"""The parts that the reports of `run`, `evaluate` and `tune` share."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.report.charts import Chart, Series
from adaptdiv_spark.report.page import Section, Shares, Table
from adaptdiv_spark.users.profiles import LogStatistics

QUADRANTS = ("no quadrant", "narrow, short", "varied, short", "narrow, long", "varied, long")


def sample_section(tables: Sequence[Table]) -> Section:
    note = "A typical user of each quadrant. Items that re-ranking brought in are green."
    return Section("Some users' lists", tables, note)


def quadrant_shares(counts: Mapping[str, Sequence[int]]) -> list[Shares]:
    """By attribute, the users without a quadrant and then those of each."""
    names = [f"{number or ''} {name}".strip() for number, name in enumerate(QUADRANTS)]
    note = "Whether a user's taste is narrow or varied, and their history short or long."
    return [Shares("Users by quadrant", names, counts, note)] if counts else []


def exposure_chart(exposure: Array) -> Chart:
    """From a row for the lists before re-ranking and one for after, or from just one."""
    series = list(map(_descending, ("before", "after"), exposure))
    note = "The flatter and longer the line, the more evenly the catalogue is shown."
    return Chart("Exposure", "items, the most recommended first", "lists", series, "xy", note)


def log_section(statistics: LogStatistics | None, met_by: Array) -> Section:
    """`met_by` is the number of users who met each item."""
    assert statistics
    rows, positives, weekly_positives, weekly_users = statistics
    users, shown, liked = rows.total, rows.values @ rows.counts, positives.values @ positives.counts
    likers = positives.counts[positives.values > 0].sum()
    figures = {
        "Users": f"{users:,}",
        "Items to learn from": f"{np.count_nonzero(met_by):,}",
        "Rows": f"{shown:,}",
        "Positive rows": f"{liked:,}",
        "Rows of a user: most": f"{rows.values[-1]:,}",
        "Rows of a user: mean": f"{shown / users:,.2f}",
        "Positive rows of a user: most": f"{positives.values[-1]:,}",
        "Positive rows of a user: fewest": f"{positives.values[0]:,}",
        "Positive rows of a user: mean": f"{liked / users:,.3f}",
        "The same, among users with any": f"{liked / max(likers, 1):,.3f}",
    }
    by_count = [
        Series(name, histogram.values, histogram.counts, "dots")
        for name, histogram in (("all rows", rows), ("positive rows", positives))
    ]
    tail = [_descending("users", met_by)]
    parts: list[Table | Chart] = [
        Table("In numbers", [], list(figures.items())),
        Chart("Users by their number of rows", "rows", "users", by_count, "xy"),
        Chart("The long tail", "items, the most met first", "users", tail, "y"),
    ]
    weeks = weekly_users.values
    if len(weeks) > 1:
        by_week = [
            Series("positive rows", weeks - weeks[0], weekly_positives.counts),
            Series("users with one", weeks - weeks[0], weekly_users.counts),
        ]
        parts.append(Chart("Week by week", _weeks_from(int(weeks[0])), "count", by_week))
    return Section("The log", parts)


def _weeks_from(week: int) -> str:
    is_date = 52 < week < 52 * 200  # times may be mere positions
    return f"weeks from {date(1970, 1, 1) + timedelta(weeks=week)}" if is_date else "weeks"


def _descending(name: str, counts: Array) -> Series:
    """The counts above 0 by their rank, as the corners of steps, which take no sort."""
    items = np.bincount(counts.astype(np.int64, copy=False))
    values = np.flatnonzero(items[1:])[::-1] + 1
    lasts = items[values].cumsum()
    return Series(name, np.c_[lasts - items[values] + 1, lasts].ravel(), values.repeat(2))
