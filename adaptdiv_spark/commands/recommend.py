"""`adaptdiv recommend`: publish lists from a saved model and today's log."""

from argparse import Namespace

from adaptdiv_spark.commands import configured
from adaptdiv_spark.commands.printing import print_run


def main(options: Namespace) -> None:
    with configured(options) as (spark, config):
        from adaptdiv_spark import api
        from adaptdiv_spark.recommendation.training import load_model, newest_model

        model = None
        if options.model or config.candidates.trainer:
            model = load_model(spark, options.model or newest_model(spark, config.output.path))
        print_run(api.run(spark, config, model))
