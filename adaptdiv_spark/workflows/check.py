"""All that can be known before training: whether a job can run, and what its input is like."""

from typing import Any

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import read_inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.exposure.solver import check_solvable
from adaptdiv_spark.items.building import check_attributes
from adaptdiv_spark.publishing import gates
from adaptdiv_spark.publishing.nights import shown_lists
from adaptdiv_spark.publishing.publish import check_destination
from adaptdiv_spark.report import TextTable, Verdict
from adaptdiv_spark.report.html import Displayed
from adaptdiv_spark.rules.registry import check_rules
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Histogram, profiles_of

_EXAMPLE_VALUES = 3


class InputProfile(Displayed, dict[str, Any]):
    """What `check` found. It is a dict, which a notebook shows as tables."""

    def overview(self) -> tuple[Verdict, list[TextTable]]:
        users, items, pairs = self["users"], self["items"], self["pairs"]
        points = {
            "Users": f"{users['total']:,}. {users['with_profile']:,} have a profile (median length "
            f"{users['median_length'] or 0:g}, longest {users['longest']:,}), and "
            f"{users['classed']:,} have enough for a quadrant.",
            "Items": f"{items['catalogue']:,} in the catalogue, of which {items['eligible']:,} are "
            f"eligible and {items['unseen']:,} are not in the log. The log has "
            f"{items['outside_catalogue']:,} others.",
            "Pairs of user and item": f"{pairs['total']:,}, of which {pairs['positive']:,} are "
            "positive.",
        }
        if self["newest_row"]:
            points["Newest row"] = self["newest_row"]
        counts = [[key, f"{n['read']:,}", f"{n['kept']:,}"] for key, n in self["rows"].items()]
        tables = [TextTable("Tables", ["Table", "rows", "kept"], counts)]
        if rows := [_attribute_row(*item) for item in self["attributes"].items()]:
            header = ["Attribute", "values", "items with one", "commonest"]
            tables.append(TextTable("Attributes", header, rows))
        return Verdict("The config and the input are fit to run.", points), tables


def check(job: Job) -> InputProfile:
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
        "exclude": job.config.candidates.exclude_for(dataset.inputs.exclude),
        "attributes": {name: _describe(dataset, name) for name in dataset.attribute_values},
    }
    return InputProfile(profile | job.record())


def checked_dataset(job: Job, *, trains: bool, publishes: bool) -> Dataset:
    """Read the input for serving. The quickest checks come first."""
    if trains:
        for config in job.config.variants.values():
            training.check_libraries(config)
    if publishes:
        check_destination(job)
    dataset = Dataset(job, read_inputs(job, fatigue=shown_lists(job)))
    check_before_training(dataset, job.config, trains)
    if publishes:
        gates.check_input(dataset)
    return dataset


def check_before_training(dataset: Dataset, config: Config, trains: bool = True) -> None:
    """Refuse what cannot work on this data, in any arm or shelf. Every command calls this."""
    check_attributes(dataset, config)
    for variant, own in config.variants.items():
        check_solvable(
            dataset, own, config.experiment.shares[variant.arm] if config.experiment else 1
        )
        check_rules(dataset, own)
        if trains:
            training.check_limits(dataset, own)


def _attribute_row(name: str, found: dict[str, Any]) -> list[str]:
    shares = (f"{value[:30]} {share:.0%}" for value, share in found["commonest"].items())
    return [name, f"{found['values']:,}", f"{found['items_with_value']:.0%}", ", ".join(shares)]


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
