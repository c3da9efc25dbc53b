"""The Python calls.

All but `diversify` and `publish` take the same arguments:

- `spark`: a SparkSession, classic or Connect, which is never stopped and is left as it was found.
  With None, the config's `engine` decides where the work runs.
- `config`: the path of a TOML file, a dict, or a `Config`.
- By keyword, pandas, Arrow or Spark tables that stand in for those of the config: `interactions`,
  `items`, `users`, `candidates`, `blocked`, `shown`, `test`, `lists`, and `attribute_<name>` for
  an attribute's own table.

A wrong config or bad data raises `InputError`, a gate that refuses a run `GateError`, and any other
failure that a user can act on `AdaptdivError`. Progress goes to the logger `adaptdiv`, at INFO.
Results show as tables in a notebook.

The examples run where `adaptdiv demo` has been run, after `import adaptdiv_spark as adaptdiv` and
`config = "adaptdiv-demo/demo.toml"`.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

from adaptdiv_spark.config import ConfigSource, load_config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.lists.making import Recommendations
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.publishing import models, runs
from adaptdiv_spark.publishing.publish import publish as publish_lists
from adaptdiv_spark.report.explanation import Explanation
from adaptdiv_spark.workflows import check as checking
from adaptdiv_spark.workflows import diversify as diversifying
from adaptdiv_spark.workflows import evaluate as evaluating
from adaptdiv_spark.workflows import explain as explaining
from adaptdiv_spark.workflows import export as exporting
from adaptdiv_spark.workflows import forget as forgetting
from adaptdiv_spark.workflows import readout as reading_out
from adaptdiv_spark.workflows import run as running
from adaptdiv_spark.workflows import similar as finding
from adaptdiv_spark.workflows import tune as tuning

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

Session: TypeAlias = "SparkSession | None"
Place = str | PathLike[str]


def diversify(
    candidates: Any,
    items: Any,
    attributes: Mapping[str, Mapping[str, Any]] | None = None,
    history: Any = None,
    count: int = 10,
    *,
    user: str = "user",
    item: str = "item",
    score: str = "score",
    lower_is_better: bool | None = None,
    probabilities: bool = False,
    **sections: Any,
) -> Any:
    """Turn anybody's scores into varied lists. Nothing is trained or published.

    Whatever a run would note, such as candidates that were left out, is told through `warnings`.

    Args:
        candidates: A row for each user, item and score, or the output of `recommendForAllUsers`.
        items: The catalogue. Candidates outside it are left out.
        attributes: By name, the keys of `[attributes.<name>]`: what lists should vary on.
        history: A row for each item that a user liked. With it, each user gets the variety that
            their history shows, and none of its items. Without, all users are treated alike.
        count: The length of a list. One with fewer candidates is short.
        user, item, score: The names of those columns, in all three tables.
        lower_is_better: True for ranks or distances, which come back negated.
        probabilities: True if scores are probabilities. `rerank.max_loss` then limits the cost.
        sections: Any further part of a config, such as `rerank={"relevance_weight": 0.5}`.

    Returns:
        `user`, `item`, `rank` and `score`, in the kind of table that `candidates` is: pandas, Arrow
        or Spark. The first two are sorted by user and rank.

    >>> import pandas as pd
    >>> scores = pd.DataFrame({"user": 7, "item": list("abcd"), "score": [1.0, 0.9, 0.8, 0.0]})
    >>> films = pd.DataFrame({"item": list("abcd"), "genre": ["war", "war", "comedy", "horror"]})
    >>> adaptdiv.diversify(scores, films, {"genre": {"column": "genre"}}, count=2)
       user item  rank  score
    0     7    a     1    1.0
    1     7    c     2    0.8
    """
    tables = {"candidates": candidates, "items": items, "interactions": history}
    names = {"user": user, "item": item, "score": score, "lower_is_better": lower_is_better}
    names["probabilities"] = probabilities
    return diversifying.diversify(tables, names, count, sections | {"attributes": attributes or {}})


def run(
    spark: Session, config: ConfigSource, model: TrainedModel | None = None, **tables: Any
) -> runs.Run:
    """Train unless a model is given, re-rank, and publish under `output.path`.

    Returns:
        The run: its `id`, its `folder`, the folder of its `lists`, and the `record` of `run.json`.

    >>> adaptdiv.run(None, config).record["engine"]
    'process'
    """
    with Job.of(spark, config, tables) as job:
        return running.run(job, model)


def train(spark: Session, config: ConfigSource, **tables: Any) -> TrainedModel:
    """Train the config's model, for `recommend`, `run` or `save_model`.

    >>> adaptdiv.train(None, config).name
    'ranked'
    """
    with Job.of(spark, config, tables) as job:
        return running.train(job)


def recommend(
    spark: Session, config: ConfigSource, model: TrainedModel | None = None, **tables: Any
) -> Recommendations:
    """Every user's list, from a trained model or else from one trained now. Publishes nothing.

    Returns:
        A result with `lists`, `profiles` and `summary`. The tables are DataFrames on the caller's
        session; without one they are pandas, or Arrow if `interactions` is. The result holds the
        engine's memory, and can be used until `release()` or the end of its `with` block.

    >>> with adaptdiv.recommend(None, config) as result:
    ...     list(result.lists.columns)
    ['user', 'item', 'rank', 'score', 'source']
    """
    with ExitStack() as on_failure:
        result = running.recommend(on_failure.enter_context(Job.of(spark, config, tables)), model)
        on_failure.pop_all()
    return result


def publish(result: Recommendations) -> runs.Run:
    """Publish what `recommend` gave, if it passes the gates. A result is published only once.

    >>> with adaptdiv.recommend(None, config) as result:
    ...     adaptdiv.publish(result).record["users"] == result.summary["users"]
    True
    """
    return publish_lists(result)


def check(spark: Session, config: ConfigSource, **tables: Any) -> checking.InputProfile:
    """Raise whatever `run` would raise before training, and else return a profile of the input.

    >>> adaptdiv.check(None, config)["rows"]["interactions"]["left_out"]
    {}
    """
    with Job.of(spark, config, tables) as job:
        return checking.check(job)


def evaluate(spark: Session, config: ConfigSource, **tables: Any) -> evaluating.Evaluation:
    """Measure the config's lists before and after re-ranking, or those of `evaluate.lists`.

    Returns:
        Its `metrics`, the `record` of `evaluation.json`, and the `folder` with that and the report.

    >>> metrics = adaptdiv.evaluate(None, config).metrics
    >>> metrics["reranked"]["ild"] > metrics["candidates"]["ild"]
    True
    """
    with Job.of(spark, config, tables) as job:
        return evaluating.evaluate(job)


def tune(spark: Session, config: ConfigSource, **tables: Any) -> tuning.Tuning:
    """Choose the model and the re-ranking that `[tune]` asks for.

    Returns:
        The tuned `config`, the `record` of `tuning.json`, and the `folder` with `tuned.toml`.

    >>> quick = adaptdiv.load_config(config, ["tune.step=0.5", "candidates.model=graph"])
    >>> adaptdiv.tune(None, quick).config.rerank.count
    10
    """
    with Job.of(spark, config, tables) as job:
        return tuning.tune(job)


def explain(spark: Session, config: ConfigSource, user: str | int, **tables: Any) -> Explanation:
    """Say why a user's list in the run that `LATEST` names is what it is.

    Returns:
        The user's `profile`, their `tastes` on each attribute, and the `picks` with their reasons.

    >>> import pandas as pd
    >>> someone = pd.read_parquet(adaptdiv.run(None, config).lists)["user"][0]
    >>> len(adaptdiv.explain(None, config, someone).picks)
    10
    """
    with Job.of(spark, config, tables) as job:
        return explaining.explain(job, str(user))


def rollback(
    spark: Session, config: ConfigSource, to: str | None = None, *, similar: bool = False
) -> runs.Run:
    """Point `LATEST` at the run that the present one replaced, or at the run with the id `to`.

    With `similar`, do so for the lists of `similar`.

    >>> first, second = adaptdiv.run(None, config), adaptdiv.run(None, config)
    >>> adaptdiv.rollback(None, config).id == first.id
    True
    """
    with Job(spark, load_config(config), reads=False) as job:
        output = job.config.output
        return runs.rollback(job.engine, output.of_similar if similar else output, to)


def export(
    spark: Session,
    config: ConfigSource,
    path: Place,
    *,
    titles: bool = False,
    columns: Sequence[str] = (),
    similar: bool = False,
    items: Any = None,
) -> int:
    """Write the lists that `LATEST` names to one file, with one row a user, in rank order.

    Args:
        path: Ends in `.jsonl`, `.parquet` or `.csv`. It is replaced only once the file is whole.
        titles: Add each item's title, from today's catalogue or from `items`.
        columns: Add these columns of the catalogue, such as a link and a picture.
        similar: Write the lists of `similar`, with one row an item.

    Returns:
        The number of rows.

    >>> served = adaptdiv.run(None, config).record["users"]["served"]
    >>> adaptdiv.export(None, config, "lists.jsonl") == served
    True
    """
    job = Job.of(spark, config, {} if items is None else {"items": items})
    return exporting.export(job, str(path), titles=titles, similar=similar, columns=columns)


def similar(
    spark: Session, config: ConfigSource, model: TrainedModel | None = None, **tables: Any
) -> runs.Run:
    """Publish a varied "you may also like" list for each item, under `<output.path>/similar`.

    >>> import pandas as pd
    >>> list(pd.read_parquet(adaptdiv.similar(None, config).lists).columns)
    ['item', 'similar', 'rank', 'score']
    """
    with Job.of(spark, config, tables) as job:
        return finding.similar(job, model)


def readout(spark: Session, config: ConfigSource, **tables: Any) -> reading_out.Readout:
    """Compare the arms of the config's experiment, on the log's rows since it began.

    Returns:
        `arms` has each arm's users and figures, and their differences from the control with 95%
        intervals. `verdict` says the same in plain words.

    >>> adaptdiv.readout(None, config)
    Traceback (most recent call last):
    adaptdiv_spark.errors.InputError: ...experiment...
    """
    with Job.of(spark, config, tables) as job:
        return reading_out.readout(job)


def forget(spark: Session, config: ConfigSource, users: Any) -> forgetting.Forgotten:
    """Remove users from every run, model, sample and report under `output.path`.

    Args:
        users: A list of ids, a table with a `user` column, or the path of such a table.

    Returns:
        How many of the users were `found` in lists, how many `files` changed, and what is
        `out_of_reach`, such as the log and earlier exports.

    >>> _ = adaptdiv.run(None, config)
    >>> adaptdiv.forget(None, config, ["nobody"]).found
    0
    """
    with Job(spark, load_config(config), reads=False) as job:
        return forgetting.forget(job, users)


def save_model(spark: Session, model: TrainedModel, folder: Place) -> None:
    """Write a model to a new folder, at any path or URI.

    >>> adaptdiv.save_model(None, adaptdiv.train(None, config), "saved")
    >>> adaptdiv.load_model(None, "saved").name
    'ranked'
    """
    with _job_in(spark, folder) as job:
        models.save_model(job.storage, model, str(folder))


def load_model(spark: Session, folder: Place) -> TrainedModel:
    """Read the model that `train`, `run` or `save_model` wrote.

    A model from outside the package is read only once its class has been imported.
    """
    with _job_in(spark, folder) as job:
        return models.load_model(job.storage, str(folder))


def _job_in(spark: Session, folder: Place) -> Job:
    config = load_config({"interactions": {}, "output": {"path": str(folder)}})
    return Job(spark, config, reads=False)
