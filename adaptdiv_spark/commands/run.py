"""`adaptdiv run`: train, re-rank and publish."""

from argparse import Namespace

from adaptdiv_spark.commands import configured
from adaptdiv_spark.commands.printing import print_run


def main(options: Namespace) -> None:
    with configured(options) as (spark, config):
        from adaptdiv_spark import api

        print_run(api.run(spark, config))
