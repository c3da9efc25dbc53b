"""All that can be known before training: whether a job can run, and what its input is like."""

from typing import Any

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.data.inputs import read_inputs
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.publishing import gates
from adaptdiv_spark.publishing.publish import check_destination
from adaptdiv_spark.recommendation import arms, training
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Histogram, profiles_of
from adaptdiv_spark.workflows.earlier_runs import check_experiment, shown_lists

_EXAMPLE_VALUES = 3


def check(job: Job) -> dict[str, Any]:
    """Raise whatever `run` would raise before training, and else return a profile of the input."""
    dataset = checked_dataset(job, trains=True, publishes=True)
    with job.stage("profile"):
        lengths = dataset.sum(_profile_lengths, dataset.in_catalogue)
    newest, counts = gates.newest_row(job), dataset.counts
    classed = lengths.values >= job.config.rerank.min_profile
    profile = {
        "newest_row": newest and newest.isoformat(),
        "users": {
            "total": dataset.users,
            "with_profile": lengths.total,
            "classed": int(lengths.counts[classed].sum()),
            "median_length": lengths.median(),
            "longest": int(lengths.values.max(initial=0)),
        },
        "items": {
            "catalogue": int(dataset.in_catalogue.sum()),
            "eligible": int(dataset.eligible.sum()),
            "unseen": int(np.sum(dataset.in_catalogue & (counts.seen == 0))),
            "outside_catalogue": int(np.sum(~dataset.in_catalogue & (counts.seen > 0))),
        },
        "pairs": {"total": int(counts.seen.sum()), "positive": int(counts.positive.sum())},
        "exclude": dataset.inputs.exclude,
        "attributes": {name: _describe(dataset, name) for name in dataset.attribute_values},
    }
    return profile | job.record()


def checked_dataset(job: Job, *, trains: bool, publishes: bool) -> Dataset:
    """Read the input for serving. The quickest checks come first."""
    if trains:
        training.check_libraries(job.config)
    if publishes:
        check_destination(job)
        check_experiment(job)
    dataset = Dataset(job, read_inputs(job, fatigue=shown_lists(job)))
    arms.check_arms(dataset)
    if trains and job.config.candidates.trainer:
        training.check_learnable(dataset)
    if publishes:
        gates.check_input(dataset)
    return dataset


def _profile_lengths(users: Users, in_catalogue: Array) -> Histogram:
    lengths = profiles_of(users.history, in_catalogue).lengths
    return Histogram.of(lengths[lengths > 0])


def _describe(dataset: Dataset, name: str) -> dict[str, Any]:
    holds, values = dataset.attribute_values[name]
    items, holders = int(dataset.in_catalogue.sum()), holds.getnnz(axis=0)
    commonest = np.argsort(-holders, kind="stable")[:_EXAMPLE_VALUES]
    return {
        "values": len(values),
        "items_with_value": np.count_nonzero(holds.getnnz(axis=1)) / items,
        "commonest": {values[value].as_py(): int(holders[value]) / items for value in commonest},
    }
