"""The report of `run` and `recommend`."""

from collections.abc import Mapping
from typing import Any

from adaptdiv_spark.lists.making import Recommendations
from adaptdiv_spark.publishing.runs import recent_runs
from adaptdiv_spark.report import runs, sections
from adaptdiv_spark.report.html import page_html
from adaptdiv_spark.report.page import Page, Part, Section
from adaptdiv_spark.report.sections import most_exposed, sample_tables

_EARLIER_RUNS = 7


def run_report(result: Recommendations, record: Mapping[str, Any] | None = None) -> str:
    """`record` is what `run.json` will hold. `LATEST` still names the run before."""
    dataset, totals, job = result.dataset, result.totals, result.dataset.job
    record = record or result.summary | job.record()
    earlier = recent_runs(job.storage, job.config.output.path, _EARLIER_RUNS)
    quadrants = dict(zip(job.config.attribute_sources, totals.quadrants.tolist(), strict=True))
    spread: list[Part] = [
        most_exposed(dataset, totals.exposure, record["users"]["served"]),
        sections.exposure_chart(totals.exposure),
        *sections.quadrant_shares(quadrants),
        *runs.rules_table(record),
    ]
    parts = [
        Section("The experiment", runs.arms_table(record)),
        sections.sample_section(sample_tables(dataset, totals.samples)),
        Section("The last runs", runs.trend_table([record, *(run.record for run in earlier)])),
        Section("Items and users", spread),
        sections.log_section(dataset.table_counts["history"].statistics, dataset.counts.seen),
    ]
    verdict = runs.run_overview(record)[0]
    headlines = [change.headline() for change in runs.changes_of(record)]
    return page_html(Page("adaptdiv run", job.id, verdict, headlines, job.notes, parts))
