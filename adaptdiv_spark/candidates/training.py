"""Trains the config's model, and lays a trained model over tonight's data."""

from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.users.grouping import numbers_of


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
    settings = config.candidates.model_settings
    trained = TrainedModel(config.candidates.model, settings, dataset.item_ids, model, embeddings)
    try:
        trained.validate()
    except ValueError as error:
        raise InputError(
            f"Training {trained.name} gave no usable model ({error}). Check its settings, and "
            f"{dataset.job.tables['interactions'].name} for huge values."
        ) from None
    return trained


def config_for(saved: TrainedModel, config: Config) -> Config:
    """The config with a saved model's name and settings. Raises if it asks for others."""
    where = saved.folder or "The model"
    try:
        candidates = config.candidates.with_saved(saved.name, saved.settings)
    except ValueError as error:
        raise InputError(f"{where} {error}. Train again, or remove that key.") from None
    return config.model_copy(update={"candidates": candidates})


def sourcing_of(dataset: Dataset, trained: TrainedModel | None, config: Config) -> Sourcing:
    """Where the candidates and the fill of this config come from, on this data."""
    candidates = config.candidates
    return Sourcing(
        eligible=dataset.eligible,
        popularity=dataset.counts.positive,
        model=_placed(trained, dataset) if trained else None,
        exclude=candidates.exclude_for(dataset.inputs.exclude),
        only_history=candidates.among == "history",
        half_life=candidates.half_life,
        gives_probabilities=not trained and candidates.gives_probabilities,
    )


def _placed(trained: TrainedModel, dataset: Dataset) -> PlacedModel:
    numbers = numbers_of(dataset.item_ids, trained.item_ids)
    if (numbers[dataset.counts.seen > 0] < 0).all():
        raise InputError(
            f"The model knows no item of {dataset.job.tables['interactions'].name}. It has ids "
            f"such as {trained.item_ids[:3].to_pylist()}, today's data "
            f"{dataset.item_ids[:3].to_pylist()}. Train again, or name another model."
        )
    return PlacedModel(trained.model, numbers, numbers_of(trained.item_ids, dataset.item_ids))
