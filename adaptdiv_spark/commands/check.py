"""`adaptdiv check`: validate and profile the input, without training."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_remarks, print_table, say


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.workflows.check import check

        profile = check(job)
    verdict, tables = profile.overview()
    for table in tables:
        print_table([table.header, *table.rows], indent=0)
        say("")
    say(*(f"{label}: {text}" for label, text in verdict.points.items()), "")
    print_remarks(profile)
    say(verdict.headline)
