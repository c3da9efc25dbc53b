"""`adaptdiv tune`: find the most diversity for the accuracy that the user will give up."""

from argparse import Namespace

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.commands.printing import print_table


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.publishing.reports import tuning_table
        from adaptdiv_spark.workflows.tune import tune

        tuning = tune(job)
    outcome, table = tuning.outcome, tuning_table(tuning.results, tuning.outcome, job.config.tune)
    print(
        f"Tried {len(outcome.trials.settings):,} settings on {outcome.users:,} of "
        f"{outcome.tested_users:,} users with a relevant validation item."
    )
    print(f"{table.title}, on the test part:")
    print_table([table.header, *table.rows])
    print(table.note)
    for note in tuning.record["notes"]:
        print(f"Note: {note}")
    print(f"Report: {tuning.folder}/report.html\nNext: adaptdiv run {tuning.folder}/tuned.toml")
