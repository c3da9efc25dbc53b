"""The report of a run, and what every report takes from a dataset. None makes a pass over users."""

from collections.abc import Sequence

from adaptdiv_spark.pipeline.dataset import Dataset
from adaptdiv_spark.pipeline.pricing import AFTER, BEFORE
from adaptdiv_spark.pipeline.serving import Recommendations
from adaptdiv_spark.pipeline.summary import Sample
from adaptdiv_spark.report import sections
from adaptdiv_spark.report.page import Headline, Page, Section, change, number

_SAMPLES = 4


def run_report(result: Recommendations) -> str:
    """The HTML page of a run."""
    dataset, totals, job = result.dataset, result.totals, result.dataset.job
    users, diversity = result.summary["users"], result.summary["diversity"]
    headlines = [
        Headline("Users served", f"{users['served']:,}", f"{users['popular']:,} by popular items"),
        *(
            headline(name, diversity["candidates"][name], diversity["reranked"][name])
            for name in ("ild", "coverage", "gini_equity")
        ),
    ]
    exposure = totals.exposure[:, dataset.in_catalogue]
    quadrants = dict(zip(job.config.attribute_sources, totals.quadrants.tolist(), strict=True))
    spread = [
        sections.exposure_chart({"candidates": exposure[BEFORE], "reranked": exposure[AFTER]}),
        *sections.quadrant_shares(quadrants),
    ]
    parts = [Section("Items and users", spread), *closing_sections(dataset, totals.samples)]
    return Page("adaptdiv run", job.id, headlines, job.notes, parts).html()


def headline(name: str, before: float | None, after: float | None) -> Headline:
    moved = change(before, after)
    return Headline(name, number(after), moved and f"{moved} from {number(before)}")


def closing_sections(dataset: Dataset, samples: Sequence[Sample]) -> list[Section]:
    """Some users' lists, and the log's statistics."""
    tables = []
    for sample in sorted(samples, key=lambda sample: not any(sample.quadrants))[:_SAMPLES]:
        quadrants = zip(dataset.job.config.attribute_sources, sample.quadrants, strict=True)
        about = f"{sample.length:,} items in the profile" + "".join(
            f"; quadrant {quadrant} on {name}" for name, quadrant in quadrants if quadrant
        )
        lists = dataset.titles(sample.before), dataset.titles(sample.after)
        tables.append(sections.side_by_side(sample.user, about + ".", *lists))
    statistics = dataset.census["history"].statistics
    log = [sections.log_section(statistics, dataset.counts.seen)] if statistics else []
    return [Section("Some users' lists", tables), *log]
