"""OLD."""

from adaptdiv_spark.dataset.dataset import ItemTotals  # noqa: F401
