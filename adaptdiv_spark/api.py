"""The steps as Python calls, on the caller's SparkSession, which is never stopped or changed.

Each call takes a config (a path, a dict or a `Config`) and, by keyword, DataFrames that stand in
for its tables: `interactions`, `items`, `users`, `candidates`, `blocked`, `test`, `lists`, and
`attribute_<name>` for an attribute's own table.
"""

from contextlib import ExitStack

from pyspark.sql import DataFrame, SparkSession

from adaptdiv_spark.config.loading import ConfigSource
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.data.inputs import read_inputs
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.publishing.publish import publish
from adaptdiv_spark.publishing.runs import Run
from adaptdiv_spark.recommendation import training
from adaptdiv_spark.recommendation.lists import Recommendations, serve
from adaptdiv_spark.workflows.check import checked_dataset


def run(
    spark: SparkSession,
    config: ConfigSource,
    model: TrainedModel | None = None,
    **frames: DataFrame,
) -> Run:
    """Train unless a model is given, re-rank, and publish under `output.path`."""
    with Job.of(spark, config, frames) as job:
        return publish(_recommend(job, model, publishes=True))


def train(spark: SparkSession, config: ConfigSource, **frames: DataFrame) -> TrainedModel:
    """Train the config's model. `save_model` writes it."""
    with Job.of(spark, config, frames) as job:
        if not job.config.candidates.trainer:
            raise InputError('candidates.model is "file", so there is nothing to train.')
        training.check_libraries(job.config)
        model = training.fit(Dataset(job, read_inputs(job, serving=False)))
        job.check_inputs_unchanged()
    assert model
    return model


def recommend(
    spark: SparkSession,
    config: ConfigSource,
    model: TrainedModel | None = None,
    **frames: DataFrame,
) -> Recommendations:
    """Every user's list, from a trained model or else from one trained now. Writes nothing.

    The result holds executor memory until it is released, or its `with` block ends.
    """
    with ExitStack() as on_failure:
        job = on_failure.enter_context(Job.of(spark, config, frames))
        result = _recommend(job, model, publishes=False)
        on_failure.pop_all()
    return result


def _recommend(job: Job, model: TrainedModel | None, publishes: bool) -> Recommendations:
    if model and not job.config.candidates.trainer:
        raise InputError('candidates.model is "file", so a saved model has no use. Choose one.')
    dataset = checked_dataset(job, trains=not model, publishes=publishes)
    return serve(dataset, model or training.fit(dataset))
