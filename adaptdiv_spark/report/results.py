"""The tables and charts of a measurement and of a search."""

from collections.abc import Mapping, Sequence

import numpy as np

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.evaluation.outcome import Outcome
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.report.charts import Chart, Series
from adaptdiv_spark.report.page import Cell, Table
from adaptdiv_spark.report.wording import Change, figure, heading, label, p_value

_LEADING = ("precision", "ndcg", "ild", "coverage", "gini_equity")
_ITEMS_PLOTTED = 150


def change_of(results: Results, key: str, before: int, after: int) -> Change:
    """With the paired interval where the two columns were compared, and else an unpaired one."""
    paired = results.differences(key, after).get(before)
    paired = paired or results.differences(key, before).get(after)
    margins = [results.margin(key, column) for column in (before, after)]
    unpaired = None if None in margins else float(np.hypot(*np.array(margins)))
    values = results.value(key, before), results.value(key, after)
    return Change(key, metrics.find(key), *values, paired.margin if paired else unpaired)


def leading(results: Results, *first: str) -> list[str]:
    """The metrics that fit in one row."""
    return [key for key in dict.fromkeys([*first, *_LEADING]) if key in results.metrics]


def compared(results: Results, before: int, after: int, statistics: bool = True) -> Table:
    """A row for each metric."""
    rows = []
    for key in results.metrics:
        change, paired = change_of(results, key, before, after), results.differences(key, after)
        p = p_value(paired[before].p_value) if before in paired else ""
        rows.append([*change.row(), change.sureness(), *[p][:statistics]])
    header = ["", "before", "after", "change", "95% interval", *["p"][:statistics]]
    note = "A figure of all lists together has no interval."
    if statistics:
        note += " p is that of Wilcoxon's paired test. Colour marks a change beyond its interval."
    return Table(f"Lists of {results.item_stats.length}", header, rows, note, wide=True)


def alone(results: Results) -> Table:
    """A row for each metric of the only column."""
    rows = []
    for key in results.metrics:
        metric, margin = metrics.find(key), results.margin(key, 0)
        interval = "" if margin is None else f"± {figure(metric, margin)}"
        rows.append([label(key), figure(metric, results.value(key, 0)), interval])
    header = ["", results.columns[0], "95% interval"]
    return Table(f"Lists of {results.item_stats.length}", header, rows, wide=True)


def by_column(
    results: Results, keys: Sequence[str], title: str, about: Mapping[int, str], note: str
) -> Table:
    """A row for each column that `about` describes, with its changes from its first comparison."""

    def cell(key: str, column: int) -> Cell:
        text = figure(metrics.find(key), results.value(key, column))
        other = next((b for a, b in results.sums.changed if a == column), None)
        if other is None:
            return Cell(text)
        change = change_of(results, key, other, column)
        return Cell(text, detail=change.cell().text, tone=change.tone)

    rows = [
        [Cell(results.columns[column], detail=detail), *(cell(key, column) for key in keys)]
        for column, detail in about.items()
    ]
    return Table(title, ["", *map(heading, keys)], rows, note, wide=True)


def by_group(results: Results, columns: Sequence[int]) -> Table:
    keys = [key for key in leading(results) + ["epc"] if key in results.sums.moments]

    def cell(key: str, group: int) -> str:
        return " → ".join(figure(metrics.find(key), results.value(key, c, group)) for c in columns)

    rows = [
        [name, f"{results.sums.users[group]:,}", *(cell(key, group) for key in keys)]
        for name, group in results.groups.items()
    ]
    title = "By group of users" + (", before → after" if len(columns) > 1 else "")
    note = "Cold users have no row to learn from."
    return Table(title, ["", "users", *map(heading, keys)], rows, note, wide=True)


def models_chart(results: Results, columns: Mapping[str, int]) -> Chart:
    diversity = next(key for key in ("ild", "eild", "epc") if key in results.metrics)
    series = [
        Series(model, *np.array([[results.value(n, column)] for n in (diversity, "ndcg")], float))
        for model, column in columns.items()
    ]
    return Chart("Before re-ranking", str(heading(diversity)), str(heading("ndcg")), series)


def rank_against_rate(results: Results, column: int, rates: Array) -> Chart:
    """Figure 2 of Sidana et al.: does a model just rank by click-through rate?"""
    exposure = results.sums.exposure[column, : len(rates)]
    items = np.argsort(-exposure, kind="stable")[: min(_ITEMS_PLOTTED, np.count_nonzero(exposure))]
    ranks, ends = results.sums.ranks[column, items] / exposure[items], results.item_stats.length
    series = [
        Series("the mean of all items", np.full(2, np.nanmean(rates)), np.array([1, ends])),
        Series("the most recommended items", rates[items], ranks, "dots"),
    ]
    title = "Do the candidates just follow the click-through rate?"
    return Chart(title, "click-through rate", "mean rank", series)


def frontier_chart(outcome: Outcome, tune: Tune, least_share: float, title: str) -> Chart:
    """The frontiers, down to this share of the candidates' accuracy."""
    scores, picked = outcome.trials.scores * outcome.signs, next(iter(outcome.picks(tune).values()))
    floor = min(least_share * outcome.baseline[0], scores[picked, 0])
    series = [Series("candidates", *(outcome.baseline * outcome.signs)[::-1, None])]
    for family, rows in outcome.frontiers().items():
        accuracy, diversity = scores[rows[scores[rows, 0] >= floor]].T
        series.append(Series(family, diversity, accuracy))
    series.append(Series("the pick", scores[[picked], 1], scores[[picked], 0], "ring"))
    return Chart(title, str(heading(tune.diversity)), str(heading(tune.accuracy)), series)
