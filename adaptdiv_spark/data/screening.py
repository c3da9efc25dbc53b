"""What can be said of a table only once a user's rows are together. It goes into the tally."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tables import CandidateTable
from adaptdiv_spark.reading import scores
from adaptdiv_spark.reading.records import Reader
from adaptdiv_spark.reading.spellings import is_placeholder, rounded_id
from adaptdiv_spark.reading.tally import Tally, UserIds
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.rows import Rows

_SERVED = {"log", "test", "candidates", "users"}
_MATCHED_TO = {"test": {"log"}, "blocked": _SERVED, "shown": _SERVED}


def screened(part: Part, ids: pa.StringArray, reader: Reader, tally: Tally) -> Part:
    """The part without masked scores, and with a time for each row if the table has times."""
    rows = part.rows
    for own in (ids.filter(rows.lengths > 0), part.item_ids):
        tally.error = tally.error or rounded_id(own, reader.name)
    if isinstance(reader.table, CandidateTable) and len(rows.items):
        scores.doubt_direction(rows, reader.name, reader.key, reader.table, tally)
        masked = scores.masked(rows)
        tally.take_back("masked score", masked.sum())
        rows = rows.where(~masked)
    if rows.times is not None and (untimed := np.isnan(rows.times)).any():
        rows = replace(rows, times=np.where(untimed, _stand_in_times(rows), rows.times))
    return replace(part, rows=rows)


def user_ids(ids: pa.StringArray, field: str, rows: Rows, present: Mapping[str, Array]) -> UserIds:
    """`present` has, for the block's fields, which users have rows there.

    The odd ids of the log end in `.0`, as another file of it may have them bare. Those of any
    other table are the ones that the tables which it is matched to lack.
    """
    odd, placeholders = present[field].copy(), Counter[str]()
    if field == "log":
        odd &= np.asarray(pc.ends_with(ids, ".0"))
        found = np.flatnonzero(is_placeholder(ids) | np.asarray(pc.equal(ids, "0")))
        placeholders.update({ids[user].as_py(): int(rows.lengths[user]) for user in found})
    else:
        for other in present.keys() & _MATCHED_TO.get(field, {"log", "test"}):
            odd &= ~present[other]
    sample = ids.take(np.flatnonzero(odd)[: UserIds.SAMPLE]).to_pylist()
    return UserIds(int(present[field].sum()), int(odd.sum()), sample, placeholders)


def _stand_in_times(log: Rows) -> Array:
    """A row without a time is as old as the user's oldest; a dislike, as new as their newest."""
    assert log.times is not None
    present = log.lengths > 0
    oldest, newest = (
        np.repeat(combine.reduceat(log.times, log.starts[:-1][present]), log.lengths[present])
        for combine in (np.fmin, np.fmax)
    )
    times = oldest if log.disliked is None else np.where(log.disliked, newest, oldest)
    return np.nan_to_num(times, nan=np.nan_to_num(np.fmin.reduce(log.times)))
