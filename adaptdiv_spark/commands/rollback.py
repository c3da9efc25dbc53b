"""`adaptdiv rollback`: point `LATEST` at an earlier run."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.redaction import without_passwords


def main(options: Namespace) -> None:
    with job_of(options, reads=False) as job:
        from adaptdiv_spark.publishing.runs import rollback

        output = job.config.output
        similar = getattr(options, "similar", False)
        run = rollback(job.engine, output.of_similar if similar else output, options.to)
    print(without_passwords(f"LATEST names {run.id}.\nLists: {run.lists}"))
