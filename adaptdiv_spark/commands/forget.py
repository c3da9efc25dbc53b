"""`adaptdiv forget`: remove users from all that is kept under the output folder."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_overview


def main(options: Namespace) -> None:
    with job_of(options, reads=False) as job:
        from adaptdiv_spark.workflows.forget import forget

        print_overview(*forget(job, options.users).overview())
