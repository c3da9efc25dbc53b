from adaptdiv_spark.metrics import Metric  # noqa: F401
