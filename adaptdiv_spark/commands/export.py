"""`adaptdiv export`: write the published lists to one file, with one row a user."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.report.console import say


def main(options: Namespace) -> None:
    job = job_of(options)

    from adaptdiv_spark.workflows.export import export

    rows = export(
        job, options.path, titles=options.titles, similar=options.similar, columns=options.columns
    )
    say(f"Wrote {rows:,} lists to {options.path}.")
