"""OLD: import it from `block`."""

from adaptdiv_spark.dataset.block import with_history

__all__ = ["with_history"]
