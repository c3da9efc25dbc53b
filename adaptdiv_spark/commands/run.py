"""`adaptdiv run`: train, re-rank and publish."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_run


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.workflows.run import run

        print_run(run(job))
