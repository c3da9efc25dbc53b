"""`diversify`: the main job on somebody's scores, from tables in memory to a table."""

import atexit
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import places_of, starts_of
from adaptdiv_spark.candidates.settings import MAX_CANDIDATES, Candidates
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.choosing import is_spark_frame
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.workflows.run import recommend

_COLUMNS = ["user", "item", "rank", "score"]
_TABLE_KEY = r"(?:candidates\.file|interactions|items)"
_AS_ARGUMENTS = {
    r"The DataFrame for candidates\.file": "`candidates`",
    r"The DataFrame for interactions": "`history`",
    r"The DataFrame for items": "`items`",
    rf"{_TABLE_KEY}\.(user|item|score|lower_is_better)\b": r"`\1`",
    r" or, if a text file .*\.columns": "",
    rf"(, or convert them)? with {_TABLE_KEY}\.query": "",
    r"rerank\.count": "`count`",
}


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

    with _errors_by_argument(), ExitStack() as held:
        job = held.enter_context(Job.of(None, _laid_over(config, sections), tables))
        lists = recommend(job, None).list_table()
        if not is_spark_frame(candidates):
            rows = _by_user(lists.collect().select(_COLUMNS))
            return rows if isinstance(candidates, pa.Table) else rows.to_pandas()
        frame = job.engine.frames("A DataFrame").of_blocks(lists).select(*_COLUMNS)
        if job.engine.has_scratch_files:  # else Spark makes the blocks again when they are needed
            atexit.register(held.pop_all().close)
        return frame


@contextmanager
def _errors_by_argument() -> Iterator[None]:
    """The job's messages name config keys, which this call's user never wrote."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for pattern, words in _AS_ARGUMENTS.items():
            message = re.sub(pattern, words, message)
        raise InputError(message) from None


def _laid_over(base: Any, top: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(top, Mapping)):
        return top
    return {**base, **{key: _laid_over(base.get(key), value) for key, value in top.items()}}


def _by_user(lists: pa.Table) -> pa.Table:
    """The lists come whole, but in no order. Only their first rows need sorting."""
    firsts = np.flatnonzero(lists["rank"].to_numpy() == 1)
    order = pc.sort_indices(lists["user"].take(firsts)).to_numpy()
    lengths = np.diff(firsts, append=len(lists))[order]
    return lists.take(np.repeat(firsts[order], lengths) + places_of(starts_of(lengths)))
