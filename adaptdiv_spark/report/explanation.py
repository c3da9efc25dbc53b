"""Why one user's list is what it is, and how that is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from adaptdiv_spark.report import TextTable, Verdict
from adaptdiv_spark.report.html import Displayed

_QUADRANTS = {
    None: "none: too few items",
    1: "1: narrow, short",
    2: "2: varied, short",
    3: "3: narrow, long",
    4: "4: varied, long",
}


class Taste(NamedTuple):
    """The user on one attribute."""

    attribute: str
    entropy: float
    median: float | None
    quadrant: int | None
    weight: float
    values: list[tuple[str, int]]
    """The profile's values with their counts, commonest first."""


class Pick(NamedTuple):
    item: str
    title: str
    shelf: str | None
    rank: int
    source: str
    rank_before: int | None
    """Its place among the candidates or, for a user without any, the popular items."""
    relevance: float
    """Before the rules' gains. A reserved item's is among the items of its reserve."""
    variety: float
    """The objective's diversity term when the item was picked."""
    penalty: float
    """What its exposure took from its gain."""
    new_values: dict[str, list[str]]
    """By attribute, the values that no earlier pick has."""
    gains: dict[str, float]
    """By rule, what it added to relevance."""
    reserve: str | None
    """The condition of the reserve that put it there."""
    because: list[str]
    """The titles of the history that add most to its score, where the model can tell."""
    odds: dict[str, float]
    """For `ranked`: what raises the odds most that the user takes it, and by what factor."""


@dataclass(frozen=True, repr=False)
class Explanation(Displayed):
    user: str
    run: str
    profile: list[str]
    """Titles, heaviest first."""
    median_length: float | None
    tastes: list[Taste]
    picks: list[Pick]
    arm: str | None
    barred: dict[str, int]
    """By rule, the number of eligible items that it keeps from the user."""
    unmet: list[str]
    """The conditions of the reserves that the list does not meet."""

    def overview(self) -> tuple[Verdict, list[TextTable]]:
        median = "" if self.median_length is None else f" (the median is {self.median_length:g})"
        titles = f": {_first(self.profile, 5)}" if self.profile else ""
        points = {
            "Profile": f"{len(self.profile):,} items{median}{titles}",
            "Arm": self.arm or "",
            "Items barred": ", ".join(f"{n:,} by {rule}" for rule, n in self.barred.items()),
            "Reserves not met": "; ".join(self.unmet),
        }
        verdict = Verdict(
            f"User {self.user} in run {self.run}",
            {key: text for key, text in points.items() if text},
        )
        header = ["attribute", "quadrant", "entropy", "median", "weight", "commonest"]
        tastes = [
            [
                taste.attribute,
                _QUADRANTS[taste.quadrant],
                taste.entropy,
                taste.median,
                taste.weight,
                _first([f"{value} {count}" for value, count in taste.values]),
            ]
            for taste in self.tastes
        ]
        tables = [TextTable("Taste", header, tastes, labels=2)]
        for shelf, picks in groupby(self.picks, lambda pick: pick.shelf):
            columns = _columns(list(picks))
            header = [f"rank on {shelf}" if shelf else "rank", *list(columns)[1:]]
            rows = list(zip(*columns.values(), strict=True))
            tables.append(TextTable(f"Shelf {shelf}" if shelf else "List", header, rows, labels=4))
        return verdict, tables


def _columns(picks: Sequence[Pick]) -> dict[str, Sequence[object]]:
    """By heading. Those after `variety` are left out where they would be empty."""
    rules = dict.fromkeys(name for pick in picks for name in pick.gains)
    optional: dict[str, Sequence[object]] = {
        **{name: [pick.gains.get(name, 0.0) for pick in picks] for name in rules},
        "exposure penalty": [pick.penalty for pick in picks],
        "adds": [
            "; ".join(f"{name}: {_first(values)}" for name, values in pick.new_values.items())
            for pick in picks
        ],
        "likely for": [
            ", ".join(f"{reason} x{factor:.1f}" for reason, factor in pick.odds.items())
            for pick in picks
        ],
        "because of": [pick.reserve or ", ".join(pick.because) for pick in picks],
    }
    return {
        "rank": [pick.rank for pick in picks],
        "before": [pick.rank_before for pick in picks],
        "title": [pick.title for pick in picks],
        "source": [pick.source for pick in picks],
        "relevance": [pick.relevance for pick in picks],
        "variety": [pick.variety for pick in picks],
        **{heading: cells for heading, cells in optional.items() if any(cells)},
    }


def _first(texts: Sequence[str], count: int = 3) -> str:
    return ", ".join(texts[:count]) + (f" and {len(texts) - count:,} more" if texts[count:] else "")
