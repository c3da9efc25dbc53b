from adaptdiv_spark.report.sections import sample_tables  # noqa: F401
