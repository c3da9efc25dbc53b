"""`adaptdiv explain`: a user's profile and weights, and what each pick added."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_overview


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.workflows.explain import explain

        found = explain(job, options.user)

    print_overview(*found.overview())
