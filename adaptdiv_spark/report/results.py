"""The tables and charts of a measurement and of a search."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tune import Tune
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.report.charts import Chart, Series
from adaptdiv_spark.report.page import Cell, Table, change, number
from adaptdiv_spark.tuning.outcome import Outcome

_SIGNIFICANT, _STRONGLY = 0.05, 0.001
_MARKS = "A capital letter is for p < 0.001, a small one for p < 0.05, by Wilcoxon's paired test."
_LEADING = ("precision", "recall", "ndcg", "map", "ild", "eild", "coverage", "gini_equity")
_ITEMS_PLOTTED = 150


def cell(results: Results, metric: str, column: int) -> Cell:
    """The value, with a letter for each comparison that is significant."""
    marks = ""
    for letter, difference in zip("ab", results.differences(metric, column).values(), strict=False):
        if difference.p_value < _SIGNIFICANT:
            marks += letter.upper() if difference.p_value < _STRONGLY else letter
    margin = results.margin(metric, column)
    detail = "" if margin is None else f"± {margin:.4f}"
    return Cell(number(results.value(metric, column)), marks, detail)


def by_metric(results: Results) -> Table:
    """A row for each metric of one column, or of two with the change from the first."""
    rows: list[list[Cell | str]] = []
    for metric in results.metrics:
        values = [results.value(metric, column) for column in range(len(results.columns))]
        margins = [results.margin(metric, column) for column in range(len(values))]
        rows.append([metric, *map(_with_margin, values, margins)])
        if len(values) == 2:
            paired = results.differences(metric, 1).get(0)
            margin = f" ± {paired.margin / values[0]:.1%}" if paired and values[0] else ""
            moved = Cell(change(*values) + margin, cell(results, metric, 1).marks)
            rows[-1] += [moved, p_value(paired.p_value) if paired else ""]
    header = ["", *results.columns, *(["change", "p"] if len(results.columns) == 2 else [])]
    note = "Means with their 95% intervals. " + (_MARKS if len(results.columns) == 2 else "")
    return Table(f"At {results.item_stats.length} items", header, rows, note)


def by_column(
    results: Results, metrics: Sequence[str], title: str, against: str, about: Mapping[str, str]
) -> Table:
    """A row for each column that `about` describes. `against` says what the letters mean."""
    rows = [
        [Cell(name, detail=about[name]), *(cell(results, m, column) for m in metrics)]
        for column, name in enumerate(results.columns)
        if name in about
    ]
    return Table(title, ["", *metrics], rows, f"{against} {_MARKS}")


def leading(results: Results, *first: str) -> list[str]:
    """The metrics that fit in one row."""
    return [name for name in dict.fromkeys([*first, *_LEADING]) if name in results.metrics]


def by_group(results: Results, columns: Sequence[int]) -> Table:
    names = [name for name in leading(results, "epc") if name in results.sums.moments]
    names = sorted(names, key=list(results.metrics).index)
    rows = [
        [label, f"{results.sums.users[group]:,}"]
        + [" → ".join(number(results.value(n, column, group)) for column in columns) for n in names]
        for label, group in results.groups.items()
    ]
    title = " → ".join(results.columns[column] for column in columns)
    return Table(title, ["", "users", *names], rows, "Cold users have no row to learn from.")


def models_chart(results: Results, columns: Mapping[str, int]) -> Chart:
    diversity = next(name for name in ("ild", "eild", "epc") if name in results.metrics)
    series = [
        Series(model, *np.array([[results.value(n, column)] for n in (diversity, "ndcg")], float))
        for model, column in columns.items()
    ]
    return Chart("The models' candidates", diversity, "ndcg", series)


def rank_against_rate(results: Results, column: int, rates: Array) -> Chart:
    """Figure 2 of Sidana et al.: does a model just rank by click-through rate?"""
    exposure = results.sums.exposure[column, : len(rates)]
    items = np.argsort(-exposure, kind="stable")[: min(_ITEMS_PLOTTED, np.count_nonzero(exposure))]
    ranks, ends = (
        results.sums.ranks[column, items] / exposure[items],
        [1, results.item_stats.length],
    )
    series = [
        Series("the mean of all items", np.full(2, np.nanmean(rates)), np.array(ends)),
        Series("the most recommended items", rates[items], ranks, "dots"),
    ]
    return Chart(results.columns[column], "click-through rate", "mean rank", series)


def frontier_chart(outcome: Outcome, tune: Tune, least_share: float, title: str) -> Chart:
    """The frontiers, down to this share of the candidates' accuracy."""
    scores, picked = outcome.trials.scores * outcome.signs, next(iter(outcome.picks(tune).values()))
    floor = min(least_share * outcome.baseline[0], scores[picked, 0])
    series = [Series("candidates", *(outcome.baseline * outcome.signs)[::-1, None])]
    for family, rows in outcome.frontiers().items():
        accuracy, diversity = scores[rows[scores[rows, 0] >= floor]].T
        series.append(Series(family, diversity, accuracy))
    series.append(Series("the pick", scores[[picked], 1], scores[[picked], 0], "ring"))
    return Chart(title, tune.diversity, tune.accuracy, series)


def described(keys: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in keys.items())


def p_value(p: float) -> str:
    return "< 0.001" if p < _STRONGLY else f"{p:.3f}"


def _with_margin(value: float | None, margin: float | None) -> str:
    return number(value) + ("" if margin is None else f" ± {margin:.4f}")
