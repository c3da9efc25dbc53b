from adaptdiv_spark.report.sections import run_report  # noqa: F401
