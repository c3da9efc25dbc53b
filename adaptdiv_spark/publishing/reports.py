"""The reports of `run`, `evaluate` and `tune`. None makes a pass over the users."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adaptdiv_spark.config.tune import Tune
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.data.splitting import TrainingPart
from adaptdiv_spark.evaluation.measuring import Measurement
from adaptdiv_spark.metrics.results import FIRST_QUADRANT, Results
from adaptdiv_spark.recommendation.exposure import AFTER, BEFORE
from adaptdiv_spark.recommendation.lists import Recommendations
from adaptdiv_spark.recommendation.summary import Sample
from adaptdiv_spark.report import results as tables
from adaptdiv_spark.report import sections
from adaptdiv_spark.report.charts import Chart
from adaptdiv_spark.report.page import Headline, Page, Section, Shares, Table, change, number
from adaptdiv_spark.tuning.outcome import Outcome, keys_of

_SAMPLES = 4
_CLOSE_UP = 0.9


def run_report(result: Recommendations) -> str:
    """The HTML page of a run."""
    dataset, totals, job = result.dataset, result.totals, result.dataset.job
    users, diversity = result.summary["users"], result.summary["diversity"]
    headlines = [
        Headline("Users served", f"{users['served']:,}", f"{users['popular']:,} by popular items"),
        *(
            _headline(name, diversity["candidates"][name], diversity["reranked"][name])
            for name in ("ild", "coverage", "gini_equity")
        ),
    ]
    exposure = totals.exposure[:, dataset.in_catalogue]
    quadrants = dict(zip(job.config.attribute_sources, totals.quadrants.tolist(), strict=True))
    spread: list[Chart | Shares] = [
        sections.exposure_chart({"candidates": exposure[BEFORE], "reranked": exposure[AFTER]}),
        *sections.quadrant_shares(quadrants),
    ]
    parts = [Section("Items and users", spread), *_closing_sections(dataset, totals.samples)]
    return Page("adaptdiv run", job.id, headlines, job.notes, parts).html()


def evaluation_report(
    dataset: TrainingPart, measured: Measurement, models: Mapping[str, Any]
) -> str:
    """`models` has the record of each model, in the order of the columns."""
    results, job = measured.results, dataset.job
    firsts = {model: 2 * place for place, model in enumerate(models)} or {"lists": 0}
    parts: list[Table | Chart] = [evaluation_table(results, models)]
    if len(models) > 1:
        parts.append(tables.models_chart(results, firsts))
    tried = [
        Table(
            model,
            ["settings", *job.config.evaluate.choose_by],
            [_validation_row(row, job.config.evaluate.choose_by) for row in record["validation"]],
        )
        for model, record in models.items()
        if record["validation"]
    ]
    seen, positive = dataset.counts.seen, dataset.counts.positive
    rates = positive / np.where(seen > 0, seen, np.nan)
    by_rate = [tables.rank_against_rate(results, column, rates) for column in firsts.values()]
    leading = [
        Section("On the test part", parts),
        Section("On the validation part", tried),
        Section("Rank against click-through rate", by_rate if (positive < seen).any() else []),
    ]
    names = [] if len(models) > 1 else ["precision", "ndcg", "ild", "coverage", "gini_equity"]
    return _page("adaptdiv evaluate", dataset, measured, names, leading)


def evaluation_table(results: Results, models: Mapping[str, Any]) -> Table:
    if len(models) < 2:
        return tables.by_metric(results)
    about, ranks = {}, results.sums.ranks
    for first, record in zip(range(0, len(ranks), 2), models.values(), strict=True):
        keys = record["chosen"] | {"seconds to train": record["seconds_to_train"]}
        about[results.columns[first + BEFORE]] = tables.described(keys)
        if (ranks[first + BEFORE] != ranks[first + AFTER]).any():
            about[results.columns[first + AFTER]] = ""
    against = "a: candidates differ from the first model's, or a re-ranking from its candidates."
    at_cutoffs = [name for name in results.metrics if name.startswith("map@")]
    names = tables.leading(results, *at_cutoffs, *(["map"] if at_cutoffs else []))
    return tables.by_column(results, names, "The models", against, about)


def tuning_report(dataset: TrainingPart, outcome: Outcome, confirmed: Measurement) -> str:
    tune = dataset.job.config.tune
    title = (
        f"{len(outcome.trials.settings):,} settings, on {outcome.users:,} of "
        f"{outcome.tested_users:,} users with a relevant item"
    )
    frontiers = [
        tables.frontier_chart(outcome, tune, 0, title),
        tables.frontier_chart(outcome, tune, _CLOSE_UP, "The accurate end"),
    ]
    leading = [
        Section("Frontiers on the validation part", frontiers),
        Section("On the test part", [tuning_table(confirmed.results, outcome, tune)]),
    ]
    names = [tune.accuracy, tune.diversity, "coverage", "gini_equity"]
    return _page("adaptdiv tune", dataset, confirmed, list(dict.fromkeys(names)), leading)


def tuning_table(results: Results, outcome: Outcome, tune: Tune) -> Table:
    about = {results.columns[0]: ""} | {
        family: tables.described(keys_of(outcome.trials.settings[row]))
        for family, row in outcome.picks(tune).items()
    }
    title = f"The pick by {tune.pick}, {results.columns[1]}, and that of each other family"
    against = "a: differs from the candidates. b: differs from the same method's plain pick."
    names = tables.leading(results, tune.accuracy, tune.diversity)
    return tables.by_column(results, names, title, against, about)


def _page(
    title: str,
    dataset: TrainingPart,
    measured: Measurement,
    names: Sequence[str],
    leading: Sequence[Section],
) -> str:
    """The headlines and the later sections show the first two columns."""
    (results, samples), sizes = measured, dataset.sizes
    shown = range(min(len(results.columns), 2))
    headlines = [
        _headline(
            name, results.value(name, 0) if shown[-1] else None, results.value(name, shown[-1])
        )
        for name in names
        if name in results.metrics
    ]
    exposure = results.sums.exposure[:, results.item_stats.in_catalogue]
    quadrants = results.sums.users[FIRST_QUADRANT:].reshape(-1, 5).tolist()
    spread: list[Chart | Shares | Table] = [
        sections.exposure_chart({results.columns[column]: exposure[column] for column in shown}),
        *sections.quadrant_shares(dict(zip(results.attributes, quadrants, strict=True))),
        tables.by_group(results, shown),
    ]
    subtitle = (
        f"Split by {dataset.cut.method}: {sizes.training_rows:,} rows to learn from, "
        f"{sizes.held_rows:,} to test on, {sizes.tested_users:,} users with a relevant item."
    )
    parts = [*leading, Section("Items and users", spread), *_closing_sections(dataset, samples)]
    return Page(title, subtitle, headlines, dataset.job.notes, parts).html()


def _validation_row(row: Mapping[str, Any], metrics: Sequence[str]) -> list[str]:
    keys = {key: value for key, value in row.items() if key not in metrics}
    return [tables.described(keys), *(number(row.get(metric)) for metric in metrics)]


def _headline(name: str, before: float | None, after: float | None) -> Headline:
    moved = change(before, after)
    return Headline(name, number(after), moved and f"{moved} from {number(before)}")


def _closing_sections(dataset: Dataset, samples: Sequence[Sample]) -> list[Section]:
    """Some users' lists, and the log's statistics."""
    shown = []
    for sample in sorted(samples, key=lambda sample: not any(sample.quadrants))[:_SAMPLES]:
        quadrants = zip(dataset.job.config.attribute_sources, sample.quadrants, strict=True)
        about = f"{sample.length:,} items in the profile" + "".join(
            f"; quadrant {quadrant} on {name}" for name, quadrant in quadrants if quadrant
        )
        lists = dataset.titles(sample.before), dataset.titles(sample.after)
        shown.append(sections.side_by_side(sample.user, about + ".", *lists))
    statistics = dataset.table_counts["history"].statistics
    log = [sections.log_section(statistics, dataset.counts.seen)] if statistics else []
    return [Section("Some users' lists", shown), *log]
