"""The Python calls.

All but `diversify` and `publish` take the same arguments:

- `spark`: a SparkSession, classic or Connect, which is never stopped and is left as it was found.
  With None, the config's `engine` decides where the work runs.
- `config`: the path of a TOML file, a dict, or a `Config`.
- By keyword, pandas, Arrow or Spark tables that stand in for those of the config: `interactions`,
  `items`, `users`, `candidates`, `blocked`, `shown`, `test`, `lists`, and `attribute_<name>` for
  an attribute's own table.

A wrong config or bad data raises `InputError`, a gate that refuses a run `GateError`, and any other
failure that a user can act on `AdaptdivError`. Progress goes to the logger `adaptdiv`.

The examples share a small log and a config:

>>> import pandas as pd
>>> import adaptdiv_spark as adaptdiv
>>> log = pd.DataFrame({"user": list("aabbbccc"), "item": [1, 2, 1, 2, 3, 2, 3, 4]})
>>> config = {"rerank": {"count": 1}}
"""

from contextlib import ExitStack
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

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

Session: TypeAlias = "SparkSession | None"
Folder = str | PathLike[str]


def run(
    spark: Session,
    config: ConfigSource,
    model: TrainedModel | None = None,
    **tables: Any,
) -> runs.Run:
    """Train unless a model is given, re-rank, and publish under `output.path`."""
    with Job.of(spark, config, tables) as job:
        return running.run(job, model)


def train(spark: Session, config: ConfigSource, **tables: Any) -> TrainedModel:
    """Train the config's model. `save_model` writes it."""
    with Job.of(spark, config, tables) as job:
        return running.train(job)


def recommend(
    spark: Session,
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


def check(spark: Session, config: ConfigSource, **tables: Any) -> dict[str, Any]:
    """Raise whatever `run` would raise before training, and else return a profile of the input."""
    with Job.of(spark, config, tables) as job:
        return checking.check(job)


def evaluate(spark: Session, config: ConfigSource, **tables: Any) -> evaluating.Evaluation:
    """Measure the config's lists before and after re-ranking, or those of `evaluate.lists`."""
    with Job.of(spark, config, tables) as job:
        return evaluating.evaluate(job)


def tune(spark: Session, config: ConfigSource, **tables: Any) -> tuning.Tuning:
    """Find the settings that `[tune]` asks for, and write them as a config."""
    with Job.of(spark, config, tables) as job:
        return tuning.tune(job)


def explain(
    spark: Session, config: ConfigSource, user: str | int, **tables: Any
) -> explaining.Explanation:
    """Say why a user's list in the run that `LATEST` names is what it is."""
    with Job.of(spark, config, tables) as job:
        return explaining.explain(job, str(user))


def rollback(
    spark: Session, config: ConfigSource, to: str | None = None, *, similar: bool = False
) -> runs.Run:
    """Point `LATEST` at the run that the present one replaced, or at the run `to`."""
    with Job(spark, load_config(config), reads=False) as job:
        output = job.config.output
        return runs.rollback(job.engine, output.of_similar if similar else output, to)


def export(
    spark: Session,
    config: ConfigSource,
    path: Folder,
    *,
    titles: bool = False,
    similar: bool = False,
    items: Any = None,
) -> int:
    """Write the lists that `LATEST` names to one file, with one row a user, in rank order."""
    from adaptdiv_spark.workflows import export as exporting

    job = Job.of(spark, config, {} if items is None else {"items": items})
    return exporting.export(job, str(path), titles=titles, similar=similar)


def similar(
    spark: Session, config: ConfigSource, model: TrainedModel | None = None, **tables: Any
) -> runs.Run:
    """Publish a varied "you may also like" list for each item, under `<output.path>/similar`."""
    from adaptdiv_spark.workflows import similar as finding

    with Job.of(spark, config, tables) as job:
        return finding.similar(job, model)


def readout(spark: Session, config: ConfigSource, **tables: Any) -> Any:
    """Compare the arms of the config's experiment, on the log's rows since it began."""
    from adaptdiv_spark.workflows import readout as reading_out

    with Job.of(spark, config, tables) as job:
        return reading_out.readout(job)


def save_model(spark: Session, model: TrainedModel, folder: Folder) -> None:
    """Write a model to a new folder, at any path or URI."""
    with _job_in(spark, folder) as job:
        models.save_model(job.storage, model, str(folder))


def load_model(spark: Session, folder: Folder) -> TrainedModel:
    """Read the model that `train`, `run` or `save_model` wrote."""
    with _job_in(spark, folder) as job:
        return models.load_model(job.storage, str(folder))


def _job_in(spark: Session, folder: Folder) -> Job:
    return Job(
        spark, load_config({"interactions": {}, "output": {"path": str(folder)}}), reads=False
    )
