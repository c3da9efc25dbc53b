"""Gathers what a job has into its page. No report makes a pass over the users."""

from adaptdiv_spark.publishing.reports.measured import evaluation_report, tuning_report
from adaptdiv_spark.publishing.reports.run import run_report

__all__ = ["evaluation_report", "run_report", "tuning_report"]
