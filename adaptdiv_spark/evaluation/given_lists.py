from adaptdiv_spark.evaluation.measuring import as_lists, only_measuring  # noqa: F401
