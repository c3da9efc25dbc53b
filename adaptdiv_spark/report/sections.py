"""The report of a run, and the parts of it that `evaluate` and `tune` show too."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.lists.making import Recommendations
from adaptdiv_spark.lists.summary import Sample
from adaptdiv_spark.metrics import METRICS
from adaptdiv_spark.publishing.runs import recent_runs
from adaptdiv_spark.report import (
    Cell,
    Chapter,
    Chart,
    Exhibit,
    Page,
    Series,
    Shares,
    TextTable,
    number,
    runs,
)
from adaptdiv_spark.report.html import page_html
from adaptdiv_spark.report.wording import figure

QUADRANTS = ("no quadrant", "narrow, short", "varied, short", "narrow, long", "varied, long")
_ATTRIBUTES = 3
_VALUES = 3
_LETTERS = 120
_RANKS = 20
_MOST_EXPOSED = 10
_EARLIER_RUNS = 7


def run_report(result: Recommendations, record: Mapping[str, Any] | None = None) -> str:
    """`record` is what `run.json` will hold. `LATEST` still names the run before."""
    dataset, totals, job = result.dataset, result.totals, result.dataset.job
    record = record or result.summary | job.record()
    earlier = [
        run.record for run in recent_runs(job.storage, job.config.output.path, _EARLIER_RUNS)
    ]
    lists = [
        Chapter(f"Shelf: {name}", _shelf_parts(result, name, shelf))
        for name, shelf in record.get("shelves", {}).items()
    ] or [sample_section(sample_tables(dataset, totals.samples))]
    quadrants = dict(zip(job.config.attribute_sources, totals.quadrants.tolist(), strict=True))
    spread: list[Exhibit] = [
        most_exposed(dataset, totals.exposure, record["users"]["served"]),
        exposure_chart(totals.exposure),
        *tastes_table(record.get("variety_by_taste", {})),
        *quadrant_shares(quadrants),
        *runs.rules_table(record),
    ]
    parts = [
        Chapter("The shelves", runs.shelves_table(record)),
        Chapter("The experiment", runs.arms_table(record)),
        *lists,
        Chapter("The last runs", runs.trend_table([record, *earlier])),
        Chapter("Items and users", spread),
        log_section(dataset),
    ]
    verdict = runs.run_overview(record)[0]
    headlines = [change.headline() for change in runs.changes_of(record)]
    return page_html(Page("adaptdiv run", job.id, verdict, headlines, job.notes, parts))


def _shelf_parts(result: Recommendations, name: str, shelf: Mapping[str, Any]) -> list[Exhibit]:
    totals = result.counted.pooled(shelf=name)
    return [
        *sample_tables(result.dataset, totals.samples, most=2),
        runs.changes_table(shelf),
        most_exposed(result.dataset, totals.exposure, shelf["users"]["served"]),
    ]


def sample_section(tables: Sequence[TextTable]) -> Chapter:
    note = "A typical user of each quadrant. Items that re-ranking brought in are green."
    return Chapter("Some users' lists", tables, note)


def sample_tables(dataset: Dataset, samples: Sequence[Sample], most: int = 4) -> list[TextTable]:
    """Of some users of each quadrant, the median one among those whose list got other items."""
    chosen = _typical(samples)[:most]
    if not chosen:
        return []
    config = dataset.job.config
    lists = [items[:_RANKS] for sample in chosen for items in (sample.before, sample.after)]
    cells = _cells(dataset, np.concatenate(lists))
    tables = []
    for place, sample in enumerate(chosen, 1):
        before = [cells[item] for item in sample.before[:_RANKS]]
        after = [
            Cell(cells[item].text, "", cells[item].detail, "" if item in sample.before else "good")
            for item in sample.after[:_RANKS]
        ]
        user = f"User {sample.user}" if config.output.report_user_ids else f"Sample user {place}"
        tastes = zip(config.attribute_sources, sample.quadrants, strict=True)
        about = [f"{name}: {QUADRANTS[quadrant]}" for name, quadrant in tastes if quadrant]
        repeats = [
            f"{name} {_commonest(holds, sample.before)} → {_commonest(holds, sample.after)}"
            for name, (holds, _) in _shown_attributes(dataset)
        ]
        note = f"The most items with one value: {', '.join(repeats)}. " if repeats else ""
        note += f"Quadrant on {'; '.join(about[:_ATTRIBUTES])}." if about else ""
        title = f"{user}, with {sample.length:,} items in the profile"
        rows = list(zip_longest(before, after, fillvalue=""))
        tables.append(TextTable(title, ["Before", "After"], rows, note.strip(), labels=2))
    return tables


def most_exposed(dataset: Dataset, exposure: Array, lists: int) -> TextTable:
    """`exposure` has a row for the lists before re-ranking and one for after, or just one."""
    last = exposure[-1, : dataset.items]
    items = np.flatnonzero(last)
    items = items[np.argsort(-last[items], kind="stable")[:_MOST_EXPOSED]]
    cells, shares = _cells(dataset, items), exposure[:, items].T / max(lists, 1)
    rows = [
        [cells[item], *(figure(METRICS["max_share"], share) for share in own)]
        for item, own in zip(items.tolist(), shares, strict=True)
    ]
    header = ["", "before", "after"] if len(exposure) > 1 else ["", "share"]
    return TextTable(
        "The most exposed items", header, rows, "The share of lists that hold the item."
    )


def tastes_table(variety: Mapping[str, Sequence[Sequence[float | None]]]) -> list[TextTable]:
    """By attribute, the variety for narrow users and that for varied ones: in their lists before
    and after re-ranking, and where it is known in their later choices."""
    stages = ("before re-ranking", "after re-ranking", "what they chose next")
    rows = [
        [name if stage == stages[0] else "", stage, number(narrow), number(varied)]
        for name, tastes in variety.items()
        for stage, narrow, varied in zip(stages, *tastes, strict=False)
        if narrow is not None or varied is not None
    ]
    header = ["Attribute", "", "narrow users", "varied users"]
    note = (
        "Variety on each attribute: 0 is all alike, 1 is nothing in common. Narrow users are the "
        "half whose history is least varied on it."
    )
    return [TextTable("Narrow and varied users", header, rows, note, labels=2)] if rows else []


def quadrant_shares(counts: Mapping[str, Sequence[int]]) -> list[Shares]:
    """By attribute, the users without a quadrant and then those of each."""
    names = [f"{place or ''} {name}".strip() for place, name in enumerate(QUADRANTS)]
    note = "Whether a user's taste is narrow or varied, and their history short or long."
    return [Shares("Users by quadrant", names, counts, note)] if counts else []


def exposure_chart(exposure: Array) -> Chart:
    """From a row for the lists before re-ranking and one for after, or from just one."""
    series = list(map(_descending, ("before", "after"), exposure))
    note = "The flatter and longer the line, the more evenly the catalogue is shown."
    return Chart("Exposure", "items, the most recommended first", "lists", series, "xy", note)


def log_section(dataset: Dataset) -> Chapter:
    statistics, met_by = dataset.table_counts["history"].statistics, dataset.counts.seen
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
    parts: list[TextTable | Chart] = [
        TextTable("In numbers", [], list(figures.items())),
        Chart("Users by their number of rows", "rows", "users", by_count, "xy"),
        Chart("The long tail", "items, the most popular first", "users", tail, "y"),
    ]
    weeks = weekly_users.values
    if len(weeks) > 1:
        by_week = [
            Series("positive rows", weeks - weeks[0], weekly_positives.counts),
            Series("users with one", weeks - weeks[0], weekly_users.counts),
        ]
        parts.append(Chart("Week by week", _weeks_from(int(weeks[0])), "count", by_week))
    return Chapter("The log", parts)


def _typical(samples: Sequence[Sample]) -> list[Sample]:
    """The largest quadrant first, by the first attribute. Users without one come last."""
    groups: dict[int, list[Sample]] = {}
    changed = [sample for sample in samples if set(sample.after) - set(sample.before)]
    for sample in sorted(changed or samples, key=lambda one: len(set(one.after) - set(one.before))):
        groups.setdefault(sample.quadrants[0] if sample.quadrants else 0, []).append(sample)
    order = sorted(groups, key=lambda quadrant: (not quadrant, -len(groups[quadrant]), quadrant))
    return [groups[quadrant][len(groups[quadrant]) // 2] for quadrant in order]


def _commonest(holds: sparse.csr_matrix, items: Array) -> int:
    return int(np.unique(holds[items].indices, return_counts=True)[1].max(initial=0))


def _shown_attributes(
    dataset: Dataset,
) -> list[tuple[str, tuple[sparse.csr_matrix, pa.StringArray]]]:
    return list(dataset.attribute_values.items())[:_ATTRIBUTES]


def _cells(dataset: Dataset, items: Array) -> dict[int, Cell]:
    """By item, its title and its attribute values."""

    def values(item: int) -> str:
        texts = []
        for _, (holds, names) in _shown_attributes(dataset):
            own = holds.indices[holds.indptr[item] : holds.indptr[item + 1]]
            more = ", …" if len(own) > _VALUES else ""
            texts.append(", ".join(names[value].as_py() for value in own[:_VALUES]) + more)
        return " · ".join(filter(None, texts))

    return {
        item: Cell(_short(title), detail=_short(values(item)))
        for item, title in zip(items.tolist(), dataset.titles(items), strict=True)
    }


def _short(text: str) -> str:
    return text if len(text) <= _LETTERS else text[: _LETTERS - 1] + "…"


def _weeks_from(week: int) -> str:
    is_date = 52 < week < 52 * 200  # times may be mere positions
    return f"weeks from {date(1970, 1, 1) + timedelta(weeks=week)}" if is_date else "weeks"


def _descending(name: str, counts: Array) -> Series:
    """The counts above 0 by their rank, as the corners of steps, which take no sort."""
    items = np.bincount(counts.astype(np.int64, copy=False))
    values = np.flatnonzero(items[1:])[::-1] + 1
    lasts = items[values].cumsum()
    return Series(name, np.c_[lasts - items[values] + 1, lasts].ravel(), values.repeat(2))
