"""`adaptdiv rollback`: point `LATEST` at an earlier run."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import say


def main(options: Namespace) -> None:
    with job_of(options, reads=False) as job:
        from adaptdiv_spark.publishing.runs import rollback

        output = job.config.output
        run = rollback(job.engine, output.of_similar if options.similar else output, options.to)
    say(f"LATEST names {run.id}.", f"Lists: {run.lists}")
