"""Until `config/schema.py` has moved."""

from adaptdiv_spark.exposure import Exposure

__all__ = ["Exposure"]
