"""Publishes a varied "you may also like" list for each item, apart from the users' lists."""

from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.lists.similar import similar_items, similar_table
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.publishing.publish import publish
from adaptdiv_spark.publishing.records import Run
from adaptdiv_spark.rules.settings import Fatigue
from adaptdiv_spark.workflows.check import checked_dataset


def similar(job: Job, model: TrainedModel | None = None) -> Run:
    if not job.config.candidates.trainer:
        raise InputError(
            'candidates.model is "file", which has scores for users only. For similar items, name '
            "a model, as with --set candidates.model=als."
        )
    job.config = _for_items(job.config)
    dataset = checked_dataset(job, trains=not model, publishes=True)
    model = model or training.fit(dataset)
    assert model
    result = similar_items(dataset, model)
    return publish(result, similar_table(result))


def _for_items(config: Config) -> Config:
    """Without all that concerns single users."""
    defaults = type(config.candidates)()
    candidates = {key: getattr(defaults, key) for key in ("exclude", "among", "half_life")}
    # The default push to even exposure is made for users. Here it puts unrelated items first.
    strength = config.exposure.strength or 0
    sections = {
        "users": None,
        "experiment": None,
        "fatigue": Fatigue(),
        "candidates": config.candidates.model_copy(update=candidates),
        "rules": config.rules.model_copy(update={"match": {}, "blocked": None}),
        "exposure": config.exposure.model_copy(update={"strength": strength}),
        "output": config.output.of_similar,
    }
    return config.model_copy(update=sections)
