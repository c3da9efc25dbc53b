"""The models that `evaluate` compares, and the choice of their settings on the validation part."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import harmonic_mean
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.candidates import training
from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.config import Config, load_config
from adaptdiv_spark.config.loading import tree_of
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.measuring import Entry, measure
from adaptdiv_spark.models import Trainers, is_outside
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import SettingArrays

_HALF_LIVES = ("half_life_days", "half_life_items")


class Variant(NamedTuple):
    """One model at one point of its grid."""

    keys: dict[str, Any]
    config: Config
    scores: Mapping[str, float] = {}
    """Its metrics on the validation part, once it has been tried."""


def variants_of(config: Config) -> dict[str, list[Variant]]:
    """By model, every point of its grids as a valid config. Nothing is read yet."""
    named = "model" in config.candidates.model_fields_set
    unlisted = [] if named else list(config.evaluate.grids)
    models = config.evaluate.models or unlisted or [config.candidates.model]
    for model in [*config.evaluate.models, *config.evaluate.grids]:
        if (
            not (model in Trainers.model_fields or is_outside(model))
            or not config.candidates.trainer
        ):
            raise InputError(
                f"[evaluate] names {model!r} beside candidates.model = {config.candidates.model!r}."
                f" Both must be among {', '.join(Trainers.model_fields)}, or your own."
            )
    return {
        model: [
            variant_of(config, model, dict(zip(grid, values, strict=True)))
            for grid in config.evaluate.grids.get(model) or [{}]
            for values in product(*grid.values())
        ]
        for model in models
    }


def with_model(plan: Plan, trained: TrainedModel | None, config: Config) -> Plan:
    """The plan with a model of the same dataset. Attributes are clustered and laid out once."""
    numbers = np.arange(len(plan.eligible), dtype=np.int32)
    placed = PlacedModel(trained.model, numbers, numbers) if trained else None
    return replace(plan, model=placed, half_life=config.candidates.half_life)


def try_out(
    validation: Dataset, plan: Plan, variants: Sequence[Variant], names: Sequence[str]
) -> Iterator[Variant]:
    """Each variant with its candidates' scores. Those that differ in half-life share a model."""
    plan = replace(plan, depth=plan.rerank.count)
    for trainer in dict.fromkeys(variant.config.candidates.trainer for variant in variants):
        alike = [variant for variant in variants if variant.config.candidates.trainer == trainer]
        trained = training.fit(validation, alike[0].config)
        entries = [
            Entry(
                with_model(plan, trained, variant.config), SettingArrays.of([None]), ["candidates"]
            )
            for variant in alike
        ]
        results = measure(validation, entries, names).results
        for column, variant in enumerate(alike):
            yield variant._replace(scores=results.values(column))


def best_of(tried: Sequence[Variant], names: Sequence[str]) -> Variant:
    """By the harmonic mean of the named metrics. A tie goes to the earlier."""
    return max(tried, key=lambda one: harmonic_mean([max(one.scores.get(n, 0), 0) for n in names]))


def variant_of(config: Config, model: str, keys: dict[str, Any]) -> Variant:
    """The config with another model, and with some of its settings or a half-life changed."""
    tree = tree_of(config)
    candidates = tree["candidates"] = tree.get("candidates", {}) | {"model": model}
    if model != config.candidates.model:
        candidates.pop("settings", None)
    half_life = {key: candidates.pop(key) for key in _HALF_LIVES if key in candidates}
    for key, value in keys.items():
        if key in _HALF_LIVES:
            candidates[key] = value or None
        else:
            candidates.setdefault("settings" if is_outside(model) else model, {})[key] = value
    try:
        varied = load_config(tree)
        trainer = varied.candidates.trainer
        if half_life and trainer and trainer.scores_from_history and not keys.keys() & _HALF_LIVES:
            varied = load_config(tree | {"candidates": candidates | half_life})
    except InputError as error:
        raise InputError(f"{error}\nThis comes from evaluate.grids.{model}.") from None
    return Variant(keys, varied)
