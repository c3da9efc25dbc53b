"""The reports of `evaluate` and `tune`, which have held-out rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adaptdiv_spark import metrics
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.evaluation.measuring import Measurement
from adaptdiv_spark.evaluation.outcome import Outcome, keys_of
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.metrics.results import FIRST_QUADRANT, Results
from adaptdiv_spark.report import results as tables
from adaptdiv_spark.report import sections, verdicts
from adaptdiv_spark.report.html import page_html
from adaptdiv_spark.report.items import most_exposed, sample_tables
from adaptdiv_spark.report.page import Headline, Page, Part, Section, Table, Verdict
from adaptdiv_spark.report.wording import Change, described, figure, heading

Models = Mapping[str, Any]
"""The record of each model, in the order of the columns. Each has two: before and after."""

_CLOSE_UP = 0.9


def evaluation_overview(
    results: Results, models: Models, config: Config
) -> tuple[Verdict, list[Table]]:
    if not models:
        return verdicts.of_lists(results, config.tune), [tables.alone(results)]
    if len(models) == 1:
        verdict = verdicts.of_reranking(results, 0, 1, config.tune)
        return verdict, [tables.compared(results, 0, 1, statistics=False)]
    key, about = config.evaluate.choose_by[0], {}
    for model, first in _firsts(models).items():
        keys = models[model]["chosen"] | {"seconds to train": models[model]["seconds_to_train"]}
        about[first] = described(keys)
        if (results.sums.ranks[first] != results.sums.ranks[first + 1]).any():
            about[first + 1] = ""
    note = "Candidates are compared with the first model's, and a re-ranking with its candidates."
    keys = tables.leading(results, *config.evaluate.choose_by)
    table = tables.by_column(results, keys, "The models", about, note)
    return verdicts.of_models(results, _firsts(models), key), [table]


def evaluation_report(dataset: TrainingPart, measured: Measurement, models: Models) -> str:
    results, config = measured.results, dataset.job.config
    verdict, overview = evaluation_overview(results, models, config)
    if len(models) < 2:
        columns = [0, 1] if models else [0]
        tried = [table for model in models.values() for table in _validation(model, config)]
        parts = [
            sections.sample_section(sample_tables(dataset, measured.samples.get(0, []))),
            Section("Every metric", [*_statistics(results, columns), *tried]),
            Section("Items and users", _spread(dataset, results, columns)),
        ]
        headlines = _headlines(results, config.tune)
        return _page("adaptdiv evaluate", dataset, results, verdict, headlines, parts)
    parts = [Section("Side by side", [*overview, tables.models_chart(results, _firsts(models))])]
    for model, first in _firsts(models).items():
        own = [
            verdicts.of_reranking(results, first, first + 1, config.tune),
            *sample_tables(dataset, measured.samples.get(first, []), most=2),
            *_statistics(results, [first, first + 1]),
            *_validation(models[model], config),
            *_spread(dataset, results, [first, first + 1]),
        ]
        parts.append(Section(f"Model: {model}", own))
    return _page("adaptdiv evaluate", dataset, results, verdict, [], parts)


def tuning_overview(results: Results, outcome: Outcome, tune: Tune) -> tuple[Verdict, list[Table]]:
    picks = {family: outcome.trials.settings[row] for family, row in outcome.picks(tune).items()}
    about = {0: ""} | {results.columns.index(f): described(keys_of(s)) for f, s in picks.items()}
    title = "The pick first, then the best of each other family, on the test part"
    keys = tables.leading(results, tune.accuracy, tune.diversity)
    table = tables.by_column(results, keys, title, about, "Changes are from the candidates.")
    verdict = verdicts.of_reranking(results, 0, 1, tune, is_tuned=True)
    points = {
        "The pick": f"{results.columns[1]}, with {about[1]}. Tried "
        f"{len(outcome.trials.settings):,} settings on {outcome.users:,} of "
        f"{outcome.tested_users:,} users with a validation item."
    }
    if outcome.models:
        chosen = outcome.models[0]
        keys_text = f", with {described(chosen.keys)}" if chosen.keys else ""
        points["The model"] = (
            f"{chosen.model}{keys_text}, chosen among {len(outcome.models)} on the validation "
            "part. The figures below compare its lists before and after re-ranking."
        )
    return verdict._replace(points={**points, **verdict.points}), [table]


def tuning_report(dataset: TrainingPart, outcome: Outcome, confirmed: Measurement) -> str:
    results, tune = confirmed.results, dataset.job.config.tune
    verdict, overview = tuning_overview(results, outcome, tune)
    search = [
        tables.frontier_chart(outcome, tune, 0, "The best trades on the validation part"),
        tables.frontier_chart(outcome, tune, _CLOSE_UP, "Their accurate end"),
    ]
    parts = [
        sections.sample_section(sample_tables(dataset, confirmed.samples.get(0, []))),
        Section("The search", [*search, *overview, *_model_trials(outcome, tune)]),
        Section("Every metric of the pick", _statistics(results, [0, 1])),
        Section("Items and users", _spread(dataset, results, [0, 1])),
    ]
    return _page("adaptdiv tune", dataset, results, verdict, _headlines(results, tune), parts)


def _model_trials(outcome: Outcome, tune: Tune) -> list[Table]:
    metric = metrics.find(tune.accuracy)
    rows = [
        [trial.model, described(trial.keys), figure(metric, trial.accuracy)]
        for trial in outcome.models
    ]
    header = ["Model", "settings", heading(tune.accuracy)]
    title = "The models on the validation part, the chosen one first"
    return [Table(title, header, rows, labels=2, wide=True)] if rows else []


def _firsts(models: Models) -> dict[str, int]:
    return {model: 2 * place for place, model in enumerate(models)}


def _headlines(results: Results, tune: Tune) -> list[Headline]:
    keys = dict.fromkeys([tune.accuracy, tune.diversity, "coverage", "gini_equity"])
    return [
        tables.change_of(results, key, 0, 1).headline()
        if len(results.columns) > 1
        else Change(key, metrics.find(key), None, results.value(key, 0)).headline()
        for key in keys
        if key in results.metrics
    ]


def _statistics(results: Results, columns: Sequence[int]) -> list[Table]:
    every = (
        tables.compared(results, columns[0], columns[1]) if columns[1:] else tables.alone(results)
    )
    return [every, tables.by_group(results, columns)]


def _validation(model: Mapping[str, Any], config: Config) -> list[Table]:
    keys = config.evaluate.choose_by
    rows = [
        [
            described({key: value for key, value in tried.items() if key not in keys}),
            *(figure(metrics.find(key), tried.get(key)) for key in keys),
        ]
        for tried in model["validation"]
    ]
    header = ["Settings", *map(heading, keys)]
    return [Table("Tried on the validation part", header, rows)] if rows else []


def _spread(dataset: TrainingPart, results: Results, columns: Sequence[int]) -> list[Part]:
    exposure, counts = results.sums.exposure[list(columns)], dataset.counts
    parts: list[Part] = [
        most_exposed(dataset, exposure, results.sums.lists[columns[-1]]),
        sections.exposure_chart(exposure),
    ]
    if (counts.positive < counts.seen).any():
        rates = counts.positive / np.where(counts.seen > 0, counts.seen, np.nan)
        parts.append(tables.rank_against_rate(results, columns[0], rates))
    return parts


def _page(
    title: str,
    dataset: TrainingPart,
    results: Results,
    verdict: Verdict,
    headlines: Sequence[Headline],
    parts: Sequence[Section],
) -> str:
    sizes, counts = dataset.sizes, results.sums.users[FIRST_QUADRANT:].reshape(-1, 5).tolist()
    subtitle = (
        f"Split by {dataset.cut.method}: {sizes.training_rows:,} rows to learn from, and "
        f"{sizes.held_rows:,} to test on."
    )
    log = sections.log_section(dataset.table_counts["history"].statistics, dataset.counts.seen)
    quadrants = sections.quadrant_shares(dict(zip(results.attributes, counts, strict=True)))
    parts = [*parts, log._replace(parts=[*quadrants, *log.parts])]
    return page_html(Page(title, subtitle, verdict, headlines, dataset.job.notes, parts))
