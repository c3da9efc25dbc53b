"""A block: some users, with all that the job's tables say of them."""

from dataclasses import dataclass

import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.profiles import LogStatistics
from adaptdiv_spark.users.rows import Rows


@dataclass(frozen=True, slots=True)
class Block:
    """Each `Part` has a run of rows for every user. None stands for a table that the job lacks."""

    ids: pa.StringArray
    keys: Array
    """(users,) the hashes of the ids, ascending."""
    log: Part
    """The log's own rows. Empty unless a later step needs them."""
    history: Part
    """The log with repeats merged."""
    disliked: Part
    """Items that the user must not get, because of what they did with them."""
    test: Part
    """After a split, each user's distinct positive held-out items."""
    candidates: Part | None
    blocked: Part | None
    users: Part | None
    """One row for each user who is to get a list."""
    lists: Part | None
    """Somebody else's lists, to be measured. The values are ranks."""
    statistics: LogStatistics
    """Of the whole log, before any split."""
    split_rows: tuple[int, int]
    """After a split, the rows to learn from and the rows held out."""
    tallies: dict[str, Tally]
    errors: list[AdaptdivError]
    """What reading met. Both travel with block 0."""
    shown: Part | None = None
    """One row for each showing. Those of published runs have the run's place as their value."""
    ignored: Part | None = None
    """For fatigue: by item, in no order, the number of showings that drew no positive row."""
    traits: Rows | None = None
    """For `rules.match`: each user's values, numbered as `traits.value_names` has them."""
