"""Metrics as a user would write them, outside the package."""

from adaptdiv_spark.metrics import Metric


def length(batch):
    """The items in a list."""
    return batch.sizes


def one_number(batch):
    return 1.0


SLOTS = Metric("Slots", "All recommendations.", lambda shown, *_: shown.sum(), of="exposure")
