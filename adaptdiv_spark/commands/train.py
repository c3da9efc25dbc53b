"""`adaptdiv train`: train a model and save it under `<output>/models`."""

from argparse import Namespace

from adaptdiv_spark.commands import configured


def main(options: Namespace) -> None:
    with configured(options) as (spark, config):
        from adaptdiv_spark import api
        from adaptdiv_spark.data.job import new_id
        from adaptdiv_spark.publishing.publish import check_writable
        from adaptdiv_spark.recommendation.training import save_model

        check_writable(spark, config.output.path, "models")
        model = api.train(spark, config)
        folder = f"{config.output.path}/models/{new_id()}"
        save_model(spark, model, folder)
    print(f"Trained {model.name} on {int(model.model.known.sum()):,} items.\nModel: {folder}")
