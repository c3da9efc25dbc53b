"""The arms of a run, each with its own plan. Without an experiment there is one, named ""."""

from dataclasses import replace
from functools import partial

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.lists.planning import with_config
from adaptdiv_spark.rerank.plan import Plan


def plans_of(dataset: Dataset, plan: Plan) -> dict[str, Plan]:
    """By arm, from the plan of the job's config."""
    config = dataset.job.config
    if not (experiment := config.experiment):
        return {"": plan}
    return {
        name: replace(
            with_config(plan, dataset, arm),
            serves=partial(_is_in_arm, experiment, number),
            share=experiment.shares[name],
        )
        for number, (name, arm) in enumerate(config.arms.items())
    }


def _is_in_arm(experiment: Experiment, number: int, keys: Array) -> Array:
    return experiment.arms_of(keys) == number
