"""`adaptdiv similar`: publish a varied list of similar items for each item."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_remarks, say


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.publishing.models import load_model
        from adaptdiv_spark.workflows.similar import similar

        run = similar(job, load_model(job.storage, options.model) if options.model else None)
    counts = run.record["users"]
    say(f"Published lists for {counts['served']:,} of {counts['total']:,} items.")
    print_remarks(run.record)
    say(f"Lists: {run.lists}")
