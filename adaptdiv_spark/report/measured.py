"""The reports of `evaluate` and `tune`, which measure lists on held-out rows."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.evaluation.picks import Findings, Setting
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.metrics.results import FIRST_QUADRANT, Results, tastes_record
from adaptdiv_spark.report import (
    Cell,
    Chapter,
    Chart,
    Exhibit,
    Headline,
    Page,
    Series,
    TextTable,
    Verdict,
    sections,
)
from adaptdiv_spark.report.html import page_html
from adaptdiv_spark.report.verdicts import (
    Judged,
    change_of,
    verdict_on,
    verdict_on_models,
    verdict_on_shelves,
)
from adaptdiv_spark.report.wording import (
    Change,
    described,
    figure,
    heading,
    label,
    listed,
    p_value,
)

Overview = tuple[Verdict, list[TextTable]]

_LEADING = ("precision", "ndcg", "ild", "variety_fit", "coverage", "gini_equity")
_ITEMS_PLOTTED = 150
_CLOSE_UP = 0.85


def report_of_lists(dataset: TrainingPart, results: Results) -> tuple[Overview, str]:
    """Somebody else's lists, which are compared with nothing."""
    tune = dataset.job.config.tune
    keys = [key for key in (tune.accuracy, tune.diversity, "coverage") if key in results.metrics]
    changes = [Change(key, metrics.find(key), None, results.value(key, 0)) for key in keys]
    figures = [f"{change.metric.name.lower()} {change.figures[1]}" for change in changes]
    points = {
        "How sure": f"Measured on {results.sums.tested:,} users with a test item.",
        "Whether to ship": "One set of lists cannot tell. Measure others on the same split.",
    }
    verdict = Verdict(f"{results.sums.lists[0]:,} lists: {listed(figures)}.", points)
    parts = [
        Chapter("Every metric", [_alone(results, results.metrics), _by_group(results, [0])]),
        Chapter("Items and users", _spread(dataset, results, [0])),
    ]
    page = _page("evaluate", dataset, results, verdict, [one.headline() for one in changes], parts)
    return (verdict, [_alone(results, _leading(results, tune))]), page


def report_of_models(dataset: TrainingPart, models: Mapping[str, Judged]) -> tuple[Overview, str]:
    """The models' columns are those of one measurement."""
    first = next(iter(models.values()))
    results, config = first.measured.results, dataset.job.config
    if len(models) == 1:
        return _report_of_one("evaluate", dataset, first, verdict_on(first))
    about = {}
    for judged in models.values():
        seconds = {"seconds to train": judged.record["seconds_to_train"]}
        about[judged.before] = described(judged.record["chosen"] | seconds)
        if not np.array_equal(*results.sums.ranks[judged.columns]):
            about[judged.before + 1] = ""
    about |= dict.fromkeys(results.baselines, "a simple rule")
    note = "Candidates are compared with the first model's, and a re-ranking with its candidates."
    keys = _leading(results, config.tune, *config.evaluate.choose_by)
    table, verdict = _by_column(results, keys, "The models", about, note), verdict_on_models(models)
    parts = [Chapter("Side by side", [table, _models_chart(results, models)])]
    parts += [_details(dataset, f"Model: {name}", judged) for name, judged in models.items()]
    return (verdict, [table]), _page("evaluate", dataset, results, verdict, [], parts)


def report_of_shelves(dataset: TrainingPart, shelves: Mapping[str, Judged]) -> tuple[Overview, str]:
    verdict = verdict_on_shelves(shelves)
    tables = [_overview_table(judged, name) for name, judged in shelves.items()]
    parts = [_details(dataset, f"Shelf: {name}", judged) for name, judged in shelves.items()]
    results = next(iter(shelves.values())).measured.results
    return (verdict, tables), _page("evaluate", dataset, results, verdict, [], parts)


def report_of_tuning(
    dataset: TrainingPart,
    judged: Judged,
    findings: Findings,
    settings: Mapping[str, Setting],
    budgets: Mapping[str, Mapping[str, Any]],
) -> tuple[Overview, str]:
    """`settings` has the pick first. `budgets` has the record of each shown budget's pick."""
    results, tune = judged.measured.results, judged.config.tune
    about = {name: described(setting.searched_keys) for name, setting in settings.items()}
    picked = results.columns[1]
    points = {
        "The pick": f"{picked}, with {about[picked]}. Tried {len(findings.trials.settings):,} "
        f"settings on {findings.users:,} of {findings.tested_users:,} users with a validation item."
    }
    if findings.models:
        chosen = findings.models[0]
        keys = f", with {described(chosen.keys)}" if chosen.keys else ""
        points["The model"] = f"{chosen.model}{keys}, the best of {len(findings.models)} tried."
    verdict = verdict_on(judged, is_tuned=True)
    verdict = verdict._replace(points={**points, **verdict.points})

    families = {results.columns.index(name): about[name] for name in about if name not in budgets}
    title, note = "The pick, and the best of each other family", "Changes are from the candidates."
    row = findings.trials.settings.index(settings[picked])
    search: list[Exhibit] = [
        _frontier_chart(findings, tune, row, 0, "The best trades on the validation part"),
        _frontier_chart(findings, tune, row, _CLOSE_UP, "Their accurate end"),
        _by_column(results, _leading(results, tune), title, {0: ""} | families, note),
        *_model_trials(findings, tune),
    ]
    table = _budgets_table(results, tune, settings, budgets)
    return _report_of_one(
        "tune", dataset, judged, verdict, [table], [Chapter("The search", search)]
    )


def _report_of_one(
    command: str,
    dataset: TrainingPart,
    judged: Judged,
    verdict: Verdict,
    tables: Sequence[TextTable] = (),
    further: Sequence[Chapter] = (),
) -> tuple[Overview, str]:
    results, tune = judged.measured.results, judged.config.tune
    keys = dict.fromkeys([tune.accuracy, tune.diversity, "coverage", "gini_equity"])
    headlines = [judged.change(key).headline() for key in keys if key in results.metrics]
    overview = [_overview_table(judged), *tables]
    parts = [
        Chapter("At a glance", [*overview, *_tastes(judged)]),
        sections.sample_section(sections.sample_tables(dataset, judged.measured.samples[0])),
        *further,
        Chapter("Every metric", _statistics(judged)),
        Chapter("Items and users", _spread(dataset, results, judged.columns)),
    ]
    return (verdict, overview), _page(command, dataset, results, verdict, headlines, parts)


def _details(dataset: TrainingPart, title: str, judged: Judged) -> Chapter:
    """All about one of several models or shelves."""
    parts = [
        verdict_on(judged),
        _overview_table(judged),
        *sections.sample_tables(dataset, judged.measured.samples[judged.before], most=2),
        *_statistics(judged),
        *_tastes(judged),
        *_spread(dataset, judged.measured.results, judged.columns),
    ]
    return Chapter(title, parts)


def _page(
    command: str,
    dataset: TrainingPart,
    results: Results,
    verdict: Verdict,
    headlines: Sequence[Headline],
    parts: Sequence[Chapter],
) -> str:
    counts = results.sums.users[FIRST_QUADRANT:].reshape(-1, 5).tolist()
    log = sections.log_section(dataset)
    quadrants = sections.quadrant_shares(dict(zip(results.attributes, counts, strict=True)))
    parts = [*parts, log._replace(parts=[*quadrants, *log.parts])]
    title, notes = f"adaptdiv {command}", dataset.job.notes
    return page_html(
        Page(title, split_sentence(dataset.record()), verdict, headlines, notes, parts)
    )


def split_sentence(split: Mapping[str, Any]) -> str:
    """From the record of a split."""
    how = {
        "user_time": "the last rows of each user",
        "random": "random rows of each user",
        "file": "those of split.test_path",
        "time": "the last rows of the log",
    }[split["method"]]
    if days := split["days"]:
        start = datetime.fromtimestamp(split["instant"], UTC)
        how = f"the {days:.3g} day{'s' * (days != 1)} from {start:%Y-%m-%d %H:%M} UTC"
    return (
        f"Learnt from {split['training_rows']:,} rows, and tested on {split['held_rows']:,}: {how}."
    )


def _leading(results: Results, tune: Tune, *first: str) -> list[str]:
    """The handful of metrics that the console shows."""
    keys = dict.fromkeys([*first, *_LEADING, tune.accuracy, tune.diversity])
    return [key for key in keys if key in results.metrics and results.value(key, 0) is not None]


def _figure(results: Results, key: str, column: int, group: int = 0) -> str:
    return figure(metrics.find(key), results.value(key, column, group))


def _overview_table(judged: Judged, corner: str = "") -> TextTable:
    results = judged.measured.results
    rows = [
        [*judged.change(key).row(), *(_figure(results, key, rule) for rule in results.baselines)]
        for key in _leading(results, judged.config.tune)
    ]
    header = [corner, "before", "after", "change", *(results.columns[n] for n in results.baselines)]
    return TextTable("Before and after re-ranking, beside simple rules", header, rows, wide=True)


def _budgets_table(
    results: Results,
    tune: Tune,
    settings: Mapping[str, Setting],
    budgets: Mapping[str, Mapping[str, Any]],
) -> TextTable:
    """A row for each budget, with the changes from the candidates."""
    keys = list(dict.fromkeys([tune.accuracy, tune.diversity, "gini_equity"]))
    losses = {name: budget["expected_loss"] for name, budget in budgets.items()}
    rows = [
        [
            Cell(name, detail=described(settings[name].searched_keys)),
            *([] if loss is None else [f"{-loss:+.1%}"]),
            *(change_of(results, key, 0, results.columns.index(name)).cell() for key in keys),
        ]
        for name, loss in losses.items()
    ]
    expected = [] if None in losses.values() else ["Ranking quality, expected"]
    header = ["", *expected, *map(heading, keys)]
    note = "The pick at each rerank.max_loss against the candidates, on the test part."
    return TextTable("What each budget would buy", header, rows, note)


def _tastes(judged: Judged) -> list[TextTable]:
    results = judged.measured.results
    tastes = tastes_record(results.sums.tastes, results.attributes, [*judged.columns, -1])
    return sections.tastes_table(tastes)


def _statistics(judged: Judged) -> list[TextTable]:
    """Every metric, the groups of users, and the points of the model's grid."""
    results, (before, after), rows = judged.measured.results, judged.columns, []
    for key in results.metrics:
        change, paired = judged.change(key), results.differences(key, after).get(before)
        rows.append([*change.row(), change.sureness(), p_value(paired.p_value) if paired else ""])
    header = ["", "before", "after", "change", "95% interval", "p"]
    note = (
        "Colour marks a change beyond its interval. A figure of all lists together has none. "
        "p is that of Wilcoxon's paired test."
    )
    every = TextTable(f"Lists of {results.item_stats.length}", header, rows, note, wide=True)
    return [every, _by_group(results, judged.columns), *_validation(judged.record, judged.config)]


def _alone(results: Results, keys: Sequence[str]) -> TextTable:
    """A row for each metric of the only column."""
    rows = []
    for key in keys:
        margin = results.margin(key, 0)
        interval = "" if margin is None else f"± {figure(metrics.find(key), margin)}"
        rows.append([label(key), _figure(results, key, 0), interval])
    header = ["", results.columns[0], "95% interval"]
    return TextTable(f"Lists of {results.item_stats.length}", header, rows, wide=True)


def _by_column(
    results: Results, keys: Sequence[str], title: str, about: Mapping[int, str], note: str
) -> TextTable:
    """A row for each column that `about` describes, with its changes from its first comparison."""

    def cell(key: str, column: int) -> Cell:
        text = _figure(results, key, column)
        other = next((b for a, b in results.sums.changed if a == column), None)
        if other is None:
            return Cell(text)
        change = change_of(results, key, other, column)
        return Cell(text, detail=change.cell().text, tone=change.tone)

    rows = [
        [Cell(results.columns[column], detail=detail), *(cell(key, column) for key in keys)]
        for column, detail in about.items()
    ]
    return TextTable(title, ["", *map(heading, keys)], rows, note, wide=True)


def _by_group(results: Results, columns: Sequence[int]) -> TextTable:
    keys = [key for key in (*_LEADING, "epc") if key in results.sums.moments]
    rows = [
        [
            name,
            f"{results.sums.users[group]:,}",
            *(" → ".join(_figure(results, key, n, group) for n in columns) for key in keys),
        ]
        for name, group in results.groups.items()
    ]
    title = "By group of users" + (", before → after" if len(columns) > 1 else "")
    note = "Cold users have no row to learn from."
    return TextTable(title, ["", "users", *map(heading, keys)], rows, note, wide=True)


def _validation(model: Mapping[str, Any], config: Config) -> list[TextTable]:
    keys = config.evaluate.choose_by
    rows = [
        [
            described({key: value for key, value in tried.items() if key not in keys}),
            *(figure(metrics.find(key), tried.get(key)) for key in keys),
        ]
        for tried in model.get("validation", [])
    ]
    header = ["Settings", *map(heading, keys)]
    return [TextTable("Tried on the validation part", header, rows)] if rows else []


def _model_trials(findings: Findings, tune: Tune) -> list[TextTable]:
    metric = metrics.find(tune.accuracy)
    rows = [
        [trial.model, described(trial.keys), figure(metric, trial.accuracy)]
        for trial in findings.models
    ]
    header = ["Model", "settings", heading(tune.accuracy)]
    title = "The models on the validation part, the chosen one first"
    return [TextTable(title, header, rows, labels=2, wide=True)] if rows else []


def _spread(dataset: TrainingPart, results: Results, columns: Sequence[int]) -> list[Exhibit]:
    exposure, counts = results.sums.exposure[list(columns)], dataset.counts
    parts: list[Exhibit] = [
        sections.most_exposed(dataset, exposure, results.sums.lists[columns[-1]]),
        sections.exposure_chart(exposure),
    ]
    if (counts.positive < counts.seen).any():
        rates = counts.positive / np.where(counts.seen > 0, counts.seen, np.nan)
        parts.append(_rank_against_rate(results, columns[0], rates))
    return parts


def _models_chart(results: Results, models: Mapping[str, Judged]) -> Chart:
    keys = next(key for key in ("ild", "eild", "epc") if key in results.metrics), "ndcg"
    series = [
        Series(name, *np.array([[results.value(key, judged.before)] for key in keys], float))
        for name, judged in models.items()
    ]
    return Chart("Before re-ranking", str(heading(keys[0])), str(heading(keys[1])), series)


def _rank_against_rate(results: Results, column: int, rates: Array) -> Chart:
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


def _frontier_chart(
    findings: Findings, tune: Tune, picked: int, least_share: float, title: str
) -> Chart:
    """The frontiers, down to this share of the candidates' accuracy."""
    scores = findings.trials.scores * findings.signs
    floor = min(least_share * findings.baseline[0], scores[picked, 0])
    series = [Series("candidates", *(findings.baseline * findings.signs)[::-1, None])]
    for family, rows in findings.frontiers().items():
        accuracy, diversity = scores[rows[scores[rows, 0] >= floor]].T
        series.append(Series(family, diversity, accuracy))
    series.append(Series("the pick", scores[[picked], 1], scores[[picked], 0], "ring"))
    return Chart(title, str(heading(tune.diversity)), str(heading(tune.accuracy)), series)
