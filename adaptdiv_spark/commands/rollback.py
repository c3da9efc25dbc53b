"""`adaptdiv rollback`: point `LATEST` at an earlier run."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of


def main(options: Namespace) -> None:
    with job_of(options, reads=False) as job:
        from adaptdiv_spark.publishing.runs import rollback

        run = rollback(job.engine, job.config.output, options.to)
    print(f"LATEST names {run.id}.\nLists: {run.lists}")
