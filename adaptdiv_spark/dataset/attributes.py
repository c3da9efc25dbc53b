"""Moved to `items.columns`."""

from adaptdiv_spark.items.columns import Pairs, read_attribute  # noqa: F401
