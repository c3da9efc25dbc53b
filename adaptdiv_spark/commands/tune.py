"""`adaptdiv tune`: find the most diversity for the accuracy that the user will give up."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.config import load_config
from adaptdiv_spark.report.console import print_overview, print_remarks, say


def main(options: Namespace) -> None:
    lasting = [one for one in options.set if one.partition("=")[0].strip() != "interactions.as_of"]
    with job_of(options) as job:
        from adaptdiv_spark.workflows.tune import tune

        tuning = tune(job, load_config(options.config, lasting))
    print_overview(*tuning.overview())
    print_remarks(tuning.record)
    say(f"Report: {tuning.folder}/report.html", f"Next: adaptdiv run {tuning.folder}/tuned.toml")
