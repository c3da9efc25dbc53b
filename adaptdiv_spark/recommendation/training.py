"""Trains the config's model."""

from adaptdiv_spark.config import Config
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.saving import TrainedModel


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
