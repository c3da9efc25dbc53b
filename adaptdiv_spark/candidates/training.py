"""Trains the config's model, and lays a trained model over tonight's data."""

from dataclasses import fields, replace

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.learning import Numbering, learn
from adaptdiv_spark.candidates.ranker import Ranker
from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.blend import BlendModel
from adaptdiv_spark.models.interface import Model
from adaptdiv_spark.models.ranked import Ranked, RankedModel
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.models.trending import Pace, TrendingModel, Trends
from adaptdiv_spark.rules.eligible import eligible_items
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
        dataset.job.engine.check_memory(trainer.model_bytes(dataset))


def fit(dataset: Dataset, config: Config | None = None) -> TrainedModel | None:
    """The model of the job's config, or of another. None where candidates come from a file."""
    config = config or dataset.job.config
    if not (trainer := config.candidates.trainer):
        return None
    check_limits(dataset, config)
    with dataset.job.stage("train"):
        if isinstance(trainer, Ranked):
            pace = _pace_of(dataset, config.candidates.trending.half_life)
            model: Model = learn(dataset, config, trainer, pace)
        else:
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
    candidates, placed = config.candidates, _placed(trained, dataset) if trained else None
    model, fills_by_trends = trained and trained.model, config.rerank.fill == "trending"
    eligible, trends, ranker = eligible_items(dataset, config), None, None
    if isinstance(model, RankedModel | TrendingModel):
        trends = _trends_of(dataset, candidates.trending.half_life or model.half_life)
    elif fills_by_trends:
        trends = _trends_of(dataset, candidates.trending.half_life)
    if placed and trends and isinstance(model, RankedModel):
        ranker = Ranker(placed, trends, dataset.attribute_values, eligible, candidates)
    return Sourcing(
        eligible=eligible,
        popularity=dataset.counts.positive,
        model=placed,
        exclude=candidates.exclude_for(dataset.inputs.exclude),
        only_history=candidates.among == "history",
        half_life=candidates.half_life,
        gives_probabilities=bool(ranker) if trained else candidates.gives_probabilities,
        trends=trends,
        fills_by_trends=fills_by_trends,
        ranker=ranker,
    )


def first_stage_of(trained: TrainedModel) -> TrainedModel:
    """`blend` for `ranked`, and any other model as it is."""
    if not isinstance(model := trained.model, RankedModel):
        return trained
    blend = BlendModel(*(getattr(model, field.name) for field in fields(BlendModel)))
    return replace(trained, name="blend", settings=trained.settings["blend"], model=blend)


def _pace_of(dataset: Dataset, half_life: float) -> Pace:
    """A half-life of 0 is learnt."""
    found = dataset.totals(
        f"pace {half_life}", lambda: {"pace": np.array(Pace.of(dataset, half_life))}
    )
    return Pace(*found["pace"].tolist())


def _trends_of(dataset: Dataset, half_life: float) -> Trends:
    """Those of this job's log. A run saves them, so that `explain` need not count again."""

    def count() -> dict[str, Array]:
        histories = dataset.blocks.only("keys", "history", "segments")
        sums = histories.sum(
            lambda block, own: own.faded_counts(block, pace), Numbering.of(dataset)
        )
        return Trends.of(sums, pace).flat()

    pace = _pace_of(dataset, half_life)
    return Trends.of_flat(dataset.totals(f"trends {pace.half_life}", count), pace)


def _placed(trained: TrainedModel, dataset: Dataset) -> PlacedModel:
    numbers = numbers_of(dataset.item_ids, trained.item_ids)
    if (numbers[dataset.counts.seen > 0] < 0).all():
        raise InputError(
            f"The model knows no item of {dataset.job.tables['interactions'].name}. It has ids "
            f"such as {trained.item_ids[:3].to_pylist()}, today's data "
            f"{dataset.item_ids[:3].to_pylist()}. Train again, or name another model."
        )
    return PlacedModel(trained.model, numbers, numbers_of(trained.item_ids, dataset.item_ids))
