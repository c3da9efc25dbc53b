"""The shape of a log, as Sidana et al. give PANDOR's in their tables 2 and 3 and figure 1."""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.users.history import SECONDS_A_DAY
from adaptdiv_spark.users.profiles import Histogram
from adaptdiv_spark.users.rows import Rows

SECONDS_A_WEEK = 7 * SECONDS_A_DAY


class LogStatistics(NamedTuple):
    """Adding two, field by field, pools their users."""

    rows: Histogram
    """Users, by their number of rows."""
    positives: Histogram
    """Users, by their number of positive rows."""
    weekly_positives: Histogram
    """Positive rows, by their week since 1970. Empty where the job keeps no times."""
    weekly_users: Histogram
    """Users with a positive row, by week."""

    @classmethod
    def of(cls, log: Rows) -> "LogStatistics":
        liked, present = log.where(log.positive), log.lengths > 0
        weeks = active = np.empty(0, np.int64)
        if liked.times is not None and len(liked.times):
            weeks = (liked.times // SECONDS_A_WEEK).astype(np.int64)
            first, span = weeks.min(), np.ptp(weeks) + 1
            pairs = np.sort(liked.owners * span + (weeks - first))
            active = pairs[np.diff(pairs, prepend=-1) > 0] % span + first
        samples = (log.lengths[present], liked.lengths[present], weeks, active)
        return cls(*map(Histogram.of, samples))
