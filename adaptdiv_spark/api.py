"""The Python calls.

Each takes a SparkSession, which is never stopped and is left as it was found, or None. Then comes
a config: a path, a dict or a `Config`. By keyword, pandas, Arrow or Spark tables stand in for those
of the config: `interactions`, `items`, `users`, `candidates`, `blocked`, `test`, `lists`, and
`attribute_<name>` for an attribute's own table.
"""

from contextlib import ExitStack
from os import PathLike
from typing import TYPE_CHECKING, Any

from adaptdiv_spark.config.loading import ConfigSource, load_config
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.publishing import models, runs
from adaptdiv_spark.publishing.publish import publish as publish_lists
from adaptdiv_spark.recommendation.lists import Recommendations
from adaptdiv_spark.workflows import check as checking
from adaptdiv_spark.workflows import evaluate as evaluating
from adaptdiv_spark.workflows import explain as explaining
from adaptdiv_spark.workflows import run as running
from adaptdiv_spark.workflows import tune as tuning

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def run(
    spark: "SparkSession | None",
    config: ConfigSource,
    model: TrainedModel | None = None,
    **tables: Any,
) -> runs.Run:
    """Train unless a model is given, re-rank, and publish under `output.path`."""
    with Job.of(spark, config, tables) as job:
        return running.run(job, model)


def train(spark: "SparkSession | None", config: ConfigSource, **tables: Any) -> TrainedModel:
    """Train the config's model. `save_model` writes it."""
    with Job.of(spark, config, tables) as job:
        return running.train(job)


def recommend(
    spark: "SparkSession | None",
    config: ConfigSource,
    model: TrainedModel | None = None,
    **tables: Any,
) -> Recommendations:
    """Every user's list, from a trained model or else from one trained now. Publishes nothing.

    The result holds the engine's memory until it is released, or its `with` block ends.
    """
    with ExitStack() as on_failure:
        result = running.recommend(on_failure.enter_context(Job.of(spark, config, tables)), model)
        on_failure.pop_all()
    return result


def publish(result: Recommendations) -> runs.Run:
    """Publish what `recommend` gave, if it passes the gates."""
    return publish_lists(result)


def check(spark: "SparkSession | None", config: ConfigSource, **tables: Any) -> dict[str, Any]:
    """Raise whatever `run` would raise before training, and else return a profile of the input."""
    with Job.of(spark, config, tables) as job:
        return checking.check(job)


def evaluate(
    spark: "SparkSession | None", config: ConfigSource, **tables: Any
) -> evaluating.Evaluation:
    """Measure the config's lists before and after re-ranking, or those of `evaluate.lists`."""
    with Job.of(spark, config, tables) as job:
        return evaluating.evaluate(job)


def tune(spark: "SparkSession | None", config: ConfigSource, **tables: Any) -> tuning.Tuning:
    """Find the settings that `[tune]` asks for, and write them as a config."""
    with Job.of(spark, config, tables) as job:
        return tuning.tune(job)


def explain(
    spark: "SparkSession | None", config: ConfigSource, user: str | int, **tables: Any
) -> explaining.Explanation:
    """Say why a user's list in the run that `LATEST` names is what it is."""
    with Job.of(spark, config, tables) as job:
        return explaining.explain(job, str(user))


def rollback(spark: "SparkSession | None", config: ConfigSource, to: str | None = None) -> runs.Run:
    """Point `LATEST` at the run that the present one replaced, or at the run `to`."""
    with Job(spark, load_config(config), reads=False) as job:
        return runs.rollback(job.engine, job.config.output, to)


def save_model(
    spark: "SparkSession | None", model: TrainedModel, folder: str | PathLike[str]
) -> None:
    """Write a model to a new folder, at any path or URI."""
    with _job_in(spark, folder) as job:
        models.save_model(job.storage, model, str(folder))


def load_model(spark: "SparkSession | None", folder: str | PathLike[str]) -> TrainedModel:
    """Read the model that `train`, `run` or `save_model` wrote."""
    with _job_in(spark, folder) as job:
        return models.load_model(job.storage, str(folder))


def _job_in(spark: "SparkSession | None", folder: str | PathLike[str]) -> Job:
    return Job(
        spark, load_config({"interactions": {}, "output": {"path": str(folder)}}), reads=False
    )
