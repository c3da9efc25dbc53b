"""`adaptdiv rollback`: point `LATEST` at an earlier run."""

from argparse import Namespace

from adaptdiv_spark.commands import configured


def main(options: Namespace) -> None:
    with configured(options) as (spark, config):
        from adaptdiv_spark.publishing.runs import rollback

        run = rollback(spark, config, options.to)
    print(f"LATEST names {run.id}.\nLists: {run.lists}")
