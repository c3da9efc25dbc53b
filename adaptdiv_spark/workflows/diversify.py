"""`diversify`: the main job on somebody's scores, from tables in memory to a table."""

import atexit
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import places_of, starts_of
from adaptdiv_spark.candidates.settings import MAX_CANDIDATES, Candidates
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.choosing import is_spark_frame
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.lists.making import Recommendations
from adaptdiv_spark.report.console import remarks
from adaptdiv_spark.section import laid_over
from adaptdiv_spark.workflows.run import recommend

_TABLES = {"candidates.file": "`candidates`", "interactions": "`history`", "items": "`items`"}
_KEYS = ("user", "item", "score", "lower_is_better")
_ARGUMENTS = {f"{table}.{key}": f"`{key}`" for table in _TABLES for key in _KEYS}
_ARGUMENTS |= _TABLES | {"rerank.count": "`count`"}
"""The caller wrote no config, so messages name these in place of its keys."""


def diversify(
    tables: Mapping[str, Any], names: Mapping[str, Any], count: int, sections: Mapping[str, Any]
) -> Any:
    """`tables` are by keyword, as any call takes them. `names` are the keys of the candidates'
    table. `sections` are laid over the config that follows from these."""
    candidates, ids = tables["candidates"], {role: names[role] for role in ("user", "item")}
    has_history = tables["interactions"] is not None
    if not (sections.get("attributes") or has_history):
        raise InputError(
            'Say what lists should vary on, as in attributes={"genre": {"column": "genre"}}.'
        )
    depth = min(max(Candidates().count, 2 * count), MAX_CANDIDATES)
    config: dict[str, Any] = {
        "interactions": ids,
        "items": {"item": ids["item"]},
        "candidates": {"model": "file", "file": names, "count": depth},
        "rerank": {"count": count, "fill": "none"}
        | ({} if has_history else {"adaptation": "none"}),
    }
    if not has_history:
        tables = {
            **tables,
            "interactions": pa.table(dict.fromkeys(ids.values(), pa.array([], pa.string()))),
        }

    with ExitStack() as held:
        job = held.enter_context(Job.of(None, laid_over(config, sections), tables, _ARGUMENTS))
        result = recommend(job, None)
        for remark in _remarks(result):
            warnings.warn(remark, stacklevel=3)
        lists = result.list_table()
        # Shelves and arms add a column each.
        columns = [name for name in lists.schema.names if name != "source"]
        if not is_spark_frame(candidates):
            rows = _by_user(lists.collect().select(columns))
            return rows if isinstance(candidates, pa.Table) else rows.to_pandas()
        frame = job.engine.frames("A DataFrame").of_blocks(lists).select(*columns)
        if job.engine.has_scratch_files:  # else Spark makes the blocks again when they are needed
            atexit.register(held.pop_all().close)
        return frame


def _remarks(result: Recommendations) -> list[str]:
    """All that a run would print below its verdict."""
    record, users = result.dataset.job.record(), result.summary["users"]
    rows = {_TABLES.get(key, key): counts for key, counts in record["rows"].items()}
    found = [*remarks({"rows": rows}), *record["notes"]]
    # A user whose every score is empty or masked is not even counted.
    unread = rows["`candidates`"]["left_out"].keys() - {"outside the catalogue"}
    if users["without_list"] or unread:
        found.append(f"A user with no candidate left gets no list. {users['served']:,} got one.")
    return found


def _by_user(lists: pa.Table) -> pa.Table:
    """The lists come whole, but in no order. Only their first rows need sorting."""
    firsts = np.flatnonzero(lists["rank"].to_numpy() == 1)
    order = pc.sort_indices(lists["user"].take(firsts)).to_numpy()
    lengths = np.diff(firsts, append=len(lists))[order]
    return lists.take(np.repeat(firsts[order], lengths) + places_of(starts_of(lengths)))
