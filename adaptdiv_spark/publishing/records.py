"""Moved to `runs`."""

from adaptdiv_spark.publishing.runs import Run, read_if_there

__all__ = ["Run", "read_if_there"]
