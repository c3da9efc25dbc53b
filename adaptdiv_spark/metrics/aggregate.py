from adaptdiv_spark.metrics.formulas import coverage, gini_equity  # noqa: F401
