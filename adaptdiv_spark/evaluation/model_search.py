"""The models that `evaluate` and `tune` try, and the choice among them on the validation part."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from statistics import harmonic_mean
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.candidates import training
from adaptdiv_spark.candidates.settings import Candidates
from adaptdiv_spark.config import Config, load_config, tree_of
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.measuring import Columns, measure
from adaptdiv_spark.evaluation.picks import ModelTrial
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.models import Trainers, is_outside
from adaptdiv_spark.rerank.plan import Plan

_HALF_LIVES = ("half_life_days", "half_life_items")
_USUAL_MODELS = ("als", "graph")


class GridPoint(NamedTuple):
    """One model at one point of its grid."""

    keys: dict[str, Any]
    config: Config
    scores: Mapping[str, float] = {}
    """Its metrics on the validation part, once it has been tried."""

    @property
    def needs_log(self) -> bool:
        return self.config.needs_embeddings or self.config.candidates.needs_log


def grid_points(config: Config) -> dict[str, list[GridPoint]]:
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
            point_of(config, model, dict(zip(grid, values, strict=True)))
            for grid in config.evaluate.grids.get(model) or [{}]
            for values in product(*grid.values())
        ]
        for model in models
    }


def try_out(
    validation: Dataset, plan: Plan, points: Sequence[GridPoint], names: Sequence[str]
) -> Iterator[GridPoint]:
    """Each point with its candidates' scores."""
    for alike in _by_training(points):
        trained = training.fit(validation, alike[0].config)
        plans = (make_plan(validation, trained, point.config, like=plan) for point in alike)
        results = measure(validation, [Columns.unranked(own, "") for own in plans], names).results
        for column, point in enumerate(alike):
            yield point._replace(scores=results.values(column))


def best_of(tried: Sequence[GridPoint], names: Sequence[str]) -> GridPoint:
    """By the harmonic mean of the named metrics. A tie goes to the earlier."""
    return max(tried, key=lambda one: harmonic_mean([max(one.scores.get(n, 0), 0) for n in names]))


def point_of(config: Config, model: str, keys: dict[str, Any]) -> GridPoint:
    """The config with another model, and with some of its settings or a half-life changed."""
    tree = tree_of(config)
    candidates = tree["candidates"] = config.candidates.keys_for(model)
    if model != config.candidates.model:  # its scores may be no probabilities
        tree.get("rerank", {}).pop("max_loss", None)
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
    return GridPoint(keys, varied)


def points_to_try(config: Config) -> list[GridPoint]:
    """For `tune`: the config as it is, then each model's grid without the keys that are set."""
    own, models = config.candidates, config.tune.models
    if not own.trainer:
        if models:
            raise InputError('candidates.model is "file", so tune.models has no use. Remove it.')
        return [GridPoint({}, config)]
    if models is None:
        models = [own.model, *(() if "model" in own.model_fields_set else _USUAL_MODELS)]
    points = [GridPoint({}, config)]
    for model in dict.fromkeys(models):
        trainer, fixed = getattr(own, model), set(getattr(own, model).model_fields_set)
        if own.half_life or not config.interactions.time:
            fixed |= set(_HALF_LIVES)
        declared = [{key: grid[key] for key in grid if key not in fixed} for grid in trainer.grid]
        for grid in config.evaluate.grids.get(model) or [{}, *declared]:
            for values in product(*grid.values()):
                points.append(point_of(config, model, dict(zip(grid, values, strict=True))))
    distinct: dict[object, GridPoint] = {}
    for point in points:
        distinct.setdefault((_training_of(point), point.config.candidates.half_life), point)
    return list(distinct.values())


def spelt_out(config: Config) -> Candidates:
    """With the model and its main settings set, even where they are the defaults."""
    own, trainer = config.candidates, config.candidates.trainer
    if not trainer:
        return own
    values = trainer.model_dump()
    keys = {key: values[key] for grid in trainer.grid for key in grid if key in values}
    return point_of(config, own.model, keys).config.candidates


def choose_model(
    validation: TrainingPart, points: Sequence[GridPoint]
) -> tuple[GridPoint, Plan, list[ModelTrial]]:
    """The first point, unless another is clearly more accurate: with its plan, and with every
    point's accuracy, the chosen one's first."""
    config, chosen = points[0].config, points[0]
    trained = training.fit(validation, config)
    best = plan = make_plan(validation, trained, config)
    if len(points) == 1:
        return chosen, plan, []
    tune, gain, trials = config.tune, 0.0, list[ModelTrial]()
    sample = tune.max_users / validation.sizes.tested_users
    for number, alike in enumerate(_by_training(points)):
        trained = training.fit(validation, alike[0].config) if number else trained
        plans = [make_plan(validation, trained, point.config, like=plan) for point in alike]
        columns = [Columns.unranked(one, "") for one in (plan, *plans)]
        pairs = [(column, 0) for column in range(1, len(columns))]
        results = measure(validation, columns, [tune.accuracy], pairs, sample=sample).results
        for column, (point, own) in enumerate(zip(alike, plans, strict=True), 1):
            change = results.sums.paired[tune.accuracy, column, 0].moments
            error = float(np.nan_to_num(change.standard_error))
            accuracy = results.value(tune.accuracy, column) or 0
            trial = ModelTrial(point.config.candidates.model, point.keys, accuracy, error)
            if change.mean > max(tune.caution * error, gain):
                best, chosen, gain, trials = own, point, float(change.mean), [trial, *trials]
            else:
                trials.append(trial)
    return chosen, best, trials


def _by_training(points: Sequence[GridPoint]) -> list[list[GridPoint]]:
    """Points that differ only in half-life share a trained model."""
    groups: dict[str, list[GridPoint]] = {}
    for point in points:
        groups.setdefault(_training_of(point), []).append(point)
    return list(groups.values())


def _training_of(point: GridPoint) -> str:
    return repr((point.config.candidates.model, point.config.candidates.model_settings))
