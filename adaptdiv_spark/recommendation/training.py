"""Trains the config's model, and keeps models in the output folder."""

from pyspark.sql import SparkSession

from adaptdiv_spark.config import Config
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.engine.spark.files import Files
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.saving import MANIFEST, TrainedModel, read_model, write_model
from adaptdiv_spark.publishing.runs import latest_id, read_run


def check_libraries(config: Config) -> None:
    """Raise if training needs an extra that is not installed."""
    if trainer := config.candidates.trainer:
        trainer.check()
    if config.needs_embeddings:
        config.item2vec.check()


def check_learnable(dataset: Dataset) -> None:
    if not dataset.counts.weighted.any():
        raise InputError(
            f"No row of {dataset.job.tables['interactions'].name} weighs above 0, so there is "
            "nothing to learn. Check interactions.value and interactions.positive_from."
        )


def fit(dataset: Dataset, config: Config | None = None) -> TrainedModel | None:
    """The model of the job's config, or of another. None where candidates come from a file."""
    config = config or dataset.job.config
    if not (trainer := config.candidates.trainer):
        return None
    check_learnable(dataset)
    with dataset.job.stage("train"):
        model = trainer.fit(dataset)
    embeddings = dataset.embeddings() if config.needs_embeddings else None
    settings = trainer.model_dump(mode="json")
    return TrainedModel(config.candidates.model, settings, dataset.item_ids, model, embeddings)


def save_model(spark: SparkSession, model: TrainedModel, folder: str) -> None:
    """Write a model to a new folder, at any path or URI."""
    files, folder = Files(spark), str(folder)
    if files.names(folder):
        raise InputError(f"{folder} is not empty. Save the model to a new folder.")
    with files.uploading(folder) as scratch:
        write_model(model, scratch)


def load_model(spark: SparkSession, folder: str) -> TrainedModel:
    """Read the model that `train`, `run` or `save_model` wrote."""
    files, folder = Files(spark), str(folder)
    if not files.exists(f"{folder}/{MANIFEST}"):
        raise InputError(
            f"{folder} holds no saved model. Name a folder such as out/models/<id> or "
            "out/runs/<id>/model."
        )
    with files.downloaded(folder) as copy:
        return read_model(copy, folder)


def newest_model(spark: SparkSession, output: str) -> str:
    """The folder of the newest whole model: from `train`, or from the run that `LATEST` names."""
    files = Files(spark)
    folders = {name: f"{output}/models/{name}" for name in files.names(f"{output}/models")}
    run = read_run(files, output, latest_id(files, output))
    # A run of `recommend` holds a copy of an older model, which must not pass for a new one.
    if run and (run.record["trained"] or not folders):
        folders[run.id] = f"{run.folder}/model"
    for name in sorted(folders, reverse=True):
        if files.exists(f"{folders[name]}/{MANIFEST}"):
            return folders[name]
    raise InputError(f"{output} holds no saved model. Run `adaptdiv train` first, or pass --model.")
