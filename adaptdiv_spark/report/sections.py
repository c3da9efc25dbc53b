"""The parts that the reports of `run`, `evaluate` and `tune` share."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from itertools import zip_longest

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.report.charts import Chart, Series
from adaptdiv_spark.report.page import Cell, Section, Shares, Table
from adaptdiv_spark.users.statistics import LogStatistics

QUADRANTS = (
    "no quadrant",
    "1 narrow, short",
    "2 varied, short",
    "3 narrow, long",
    "4 varied, long",
)


def quadrant_shares(counts: Mapping[str, Sequence[int]]) -> list[Shares]:
    """By attribute, the users without a quadrant and then those of each."""
    return [Shares("Users over the quadrants", QUADRANTS, counts)] if counts else []


def exposure_chart(exposures: Mapping[str, Array]) -> Chart:
    series = [_descending(name, exposure) for name, exposure in exposures.items()]
    return Chart("Exposure", "items, the most recommended first", "lists", series, "xy")


def side_by_side(user: str, about: str, before: Sequence[str], after: Sequence[str]) -> Table:
    marked = [Cell(title, stressed=title not in before) for title in after]
    rows = list(zip_longest(before, marked, fillvalue=""))
    return Table(f"User {user}", ["Before", "After"], rows, about, labels=2)


def log_section(statistics: LogStatistics, met_by: Array) -> Section:
    """`met_by` is the number of users who met each item."""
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
    return Series(name, np.arange(1, len(counts) + 1), np.sort(counts)[::-1])
