"""The model that `tune` chooses: the config's own, unless another is clearly more accurate."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from adaptdiv_spark.candidates import training
from adaptdiv_spark.candidates.settings import Candidates
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.model_search import Variant, variant_of, with_model
from adaptdiv_spark.evaluation.outcome import ModelTrial
from adaptdiv_spark.evaluation.setting_scorer import accuracy_by_user
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.metrics.results import Moments
from adaptdiv_spark.rerank.reranker import Plan

_USUAL_MODELS = ("als", "graph")


def variants_to_try(config: Config) -> list[Variant]:
    """The config as it is, then each model's grid without the keys that the config sets."""
    own, models = config.candidates, config.tune.models
    if not own.trainer:
        if models:
            raise InputError('candidates.model is "file", so tune.models has no use. Remove it.')
        return [Variant({}, config)]
    if models is None:
        models = [own.model, *(() if "model" in own.model_fields_set else _USUAL_MODELS)]
    variants = [Variant({}, config)]
    for model in dict.fromkeys(models):
        trainer, fixed = getattr(own, model), set(getattr(own, model).model_fields_set)
        if own.half_life or not config.interactions.time:
            fixed |= {"half_life_days", "half_life_items"}
        declared = [{key: grid[key] for key in grid if key not in fixed} for grid in trainer.grid]
        for grid in config.evaluate.grids.get(model) or [{}, *declared]:
            for values in product(*grid.values()):
                variants.append(variant_of(config, model, dict(zip(grid, values, strict=True))))
    distinct: dict[object, Variant] = {}
    for variant in variants:
        candidates = variant.config.candidates
        settings = repr(candidates.trainer)  # equal trainers differ in which keys were set
        distinct.setdefault((settings, candidates.half_life), variant)
    return list(distinct.values())


def spelt_out(config: Config) -> Candidates:
    """With the model and its main settings set, even where they are the defaults."""
    own, trainer = config.candidates, config.candidates.trainer
    if not trainer:
        return own
    values = trainer.model_dump()
    keys = {key: values[key] for grid in trainer.grid for key in grid if key in values}
    return variant_of(config, own.model, keys).config.candidates


def choose_model(
    validation: TrainingPart, variants: Sequence[Variant]
) -> tuple[Variant, Plan, list[ModelTrial]]:
    """The chosen variant, its plan, and every variant's accuracy with the chosen one's first."""
    config = variants[0].config
    trained, trainer = training.fit(validation, config), config.candidates.trainer
    best = plan = make_plan(validation, trained, config)
    if len(variants) == 1:
        return variants[0], plan, []
    own = accuracy_by_user(validation, plan, config.tune)
    trials, chosen, margin = [], 0, 0.0
    for number, (keys, tried, _) in enumerate(variants):
        if tried.candidates.trainer != trainer:  # those that differ in half-life share a model
            trained, trainer = training.fit(validation, tried), tried.candidates.trainer
        other = with_model(plan, trained, tried)
        accuracy = accuracy_by_user(validation, other, config.tune) if number else own
        change = Moments.of((accuracy - own)[:, None])
        gain, error = np.nan_to_num([change.mean[0], change.standard_error[0]]).tolist()
        mean = float(accuracy.sum() / max(len(own), 1))
        trials.append(ModelTrial(tried.candidates.model, keys, mean, error))
        if gain > max(config.tune.caution * error, margin):
            best, chosen, margin = other, number, gain
    return variants[chosen], best, [trials.pop(chosen), *trials]
