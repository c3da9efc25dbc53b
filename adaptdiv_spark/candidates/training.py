"""Trains the config's model."""

from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.saving import TrainedModel


def check_libraries(config: Config) -> None:
    """Raise if training needs an extra that is not installed."""
    if trainer := config.candidates.trainer:
        trainer.check()


def check_learnable(dataset: Dataset) -> None:
    if not dataset.counts.weighted.any():
        raise InputError(
            f"No row of {dataset.job.tables['interactions'].name} weighs above 0, so there is "
            "nothing to learn. Check interactions.value and interactions.positive_from."
        )


def check_limits(dataset: Dataset, config: Config) -> None:
    """Raise if the config's model cannot be trained on this data. It takes no pass."""
    if trainer := config.candidates.trainer:
        check_learnable(dataset)
        trainer.check_size(dataset)


def fit(dataset: Dataset, config: Config | None = None) -> TrainedModel | None:
    """The model of the job's config, or of another. None where candidates come from a file."""
    config = config or dataset.job.config
    if not (trainer := config.candidates.trainer):
        return None
    check_limits(dataset, config)
    with dataset.job.stage("train"):
        model = trainer.fit(dataset)
    embeddings = dataset.embeddings() if config.needs_embeddings else None
    settings = trainer.model_dump(mode="json")
    trained = TrainedModel(config.candidates.model, settings, dataset.item_ids, model, embeddings)
    try:
        trained.validate()
    except ValueError as error:
        raise InputError(
            f"Training {trained.name} gave no usable model ({error}). Check its settings, and "
            f"{dataset.job.tables['interactions'].name} for huge values."
        ) from None
    return trained
