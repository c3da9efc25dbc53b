"""`adaptdiv train`: train a model and save it under `<output>/models`."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import say


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.publishing.models import save_model
        from adaptdiv_spark.publishing.publish import check_writable
        from adaptdiv_spark.workflows.run import train

        check_writable(job.engine, job.config.output.path, "models")
        model, folder = train(job), f"{job.config.output.path}/models/{job.id}"
        save_model(job.storage, model, folder)
    print(f"Trained {model.name} on {int(model.model.known.sum()):,} items.")
    say(f"Model: {folder}")
