"""The parts of a report that name items: sample lists, and the most exposed items."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.lists.summary import Sample
from adaptdiv_spark.metrics import METRICS
from adaptdiv_spark.report.page import Cell, Table
from adaptdiv_spark.report.sections import QUADRANTS
from adaptdiv_spark.report.wording import figure

_ATTRIBUTES = 3
_VALUES = 3
_LETTERS = 120
_RANKS = 20
_MOST_EXPOSED = 10


def sample_tables(dataset: Dataset, samples: Sequence[Sample], most: int = 4) -> list[Table]:
    """Of some users of each quadrant, the one whose list changed by the median number of items."""
    chosen = _typical(samples)[:most]
    if not chosen:
        return []
    config = dataset.job.config
    lists = [items[:_RANKS] for sample in chosen for items in (sample.before, sample.after)]
    cells = _cells(dataset, np.concatenate(lists))
    tables = []
    for number, sample in enumerate(chosen, 1):
        before = [cells[item] for item in sample.before[:_RANKS]]
        after = [
            Cell(cells[item].text, "", cells[item].detail, "" if item in sample.before else "good")
            for item in sample.after[:_RANKS]
        ]
        user = f"User {sample.user}" if config.output.report_user_ids else f"Sample user {number}"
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
        tables.append(Table(title, ["Before", "After"], rows, note.strip(), labels=2))
    return tables


def most_exposed(dataset: Dataset, exposure: Array, lists: int) -> Table:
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
    return Table("The most exposed items", header, rows, "The share of lists that hold the item.")


def _typical(samples: Sequence[Sample]) -> list[Sample]:
    """The largest quadrant first, by the first attribute. Users without one come last."""
    groups: dict[int, list[Sample]] = {}
    for sample in sorted(samples, key=lambda one: len(set(one.after) - set(one.before))):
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
