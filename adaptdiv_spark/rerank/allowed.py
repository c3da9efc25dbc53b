"""Which items some users may get, stored by group of users and never by pair."""

from typing import NamedTuple

from adaptdiv_spark.arrays import Array


class Allowed(NamedTuple):
    masks: Array
    """(groups, items) bool."""
    groups: Array
    """(users,) each user's row of `masks`."""
