"""`adaptdiv recommend`: publish lists from a saved model and today's log."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import print_run


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.publishing.models import load_model, newest_model
        from adaptdiv_spark.workflows.run import run

        model, storage = None, job.storage
        if options.model or job.config.candidates.trainer:
            model = load_model(
                storage, options.model or newest_model(storage, job.config.output.path)
            )
        print_run(run(job, model))
