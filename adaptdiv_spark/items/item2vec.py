"""Moved to `items.kinds`."""

from adaptdiv_spark.items.kinds import Item2Vec  # noqa: F401
