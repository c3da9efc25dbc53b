"""The main job: read, train, re-rank and publish, or some of those steps."""

from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import read_inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.items.building import check_attributes
from adaptdiv_spark.lists.making import Recommendations, serve
from adaptdiv_spark.models.saving import TrainedModel
from adaptdiv_spark.publishing.publish import publish
from adaptdiv_spark.publishing.runs import Run
from adaptdiv_spark.workflows.check import checked_dataset


def run(job: Job, model: TrainedModel | None = None) -> Run:
    return publish(recommend(job, model, publishes=True))


def train(job: Job) -> TrainedModel:
    if not job.config.candidates.trainer:
        raise InputError('candidates.model is "file", so there is nothing to train.')
    training.check_libraries(job.config)
    dataset = Dataset(job, read_inputs(job, serving=False))
    check_attributes(dataset, job.config)
    model = training.fit(dataset)
    job.check_inputs_unchanged()
    assert model
    return model


def recommend(job: Job, model: TrainedModel | None, publishes: bool = False) -> Recommendations:
    """Every user's list. A model that is given stands for the config's; others are trained now."""
    if model:
        if not job.config.candidates.trainer:
            raise InputError('candidates.model is "file", so a saved model has no use. Choose one.')
        job = job.with_config(training.config_for(model, job.config))
    dataset = checked_dataset(job, trains=not model, publishes=publishes)
    return serve(dataset, model)
