from adaptdiv_spark.report.html import Displayed  # noqa: F401
