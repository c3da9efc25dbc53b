"""Says why one user's published list is what it is, by making it again with a trace."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import reduce

from adaptdiv_spark.config.schema import Variant
from adaptdiv_spark.dataset import saved_counts
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import read_inputs, read_user, rows_of_user
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.exposure.solver import restored_settings
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.opening import open_table
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.lists.explanation import explanation_of
from adaptdiv_spark.lists.making import PRICES, price_path
from adaptdiv_spark.lists.planning import Shelf, make_plans, model_names
from adaptdiv_spark.publishing.models import load_model
from adaptdiv_spark.publishing.nights import shown_lists
from adaptdiv_spark.publishing.runs import Run, latest_run, read_if_there
from adaptdiv_spark.report.explanation import Explanation
from adaptdiv_spark.rerank.plan import Plan


def explain(job: Job, user: str) -> Explanation:
    """Explain a list of the run that `LATEST` names, under that run's own config and model."""
    run = latest_run(job.storage, job.config.output.path)
    if not (published := _published_list(job, run, user)):
        raise InputError(f"{run.folder} has no list for user {user!r}. Check the id.")

    config = run.config(job.config)
    job = job.with_config(config, datetime.fromisoformat(run.record["started"]))
    names = set(model_names(config).values())
    models = {name: load_model(job.storage, f"{run.folder}/{name}") for name in names}
    for dataset in _datasets(job, run, user):
        shelves = _shelves(dataset, run, make_plans(dataset, models))
        found = explanation_of(dataset, shelves, user, run.id)
        if found and {pick.item: pick.rank for pick in found.picks} == published:
            return found
    raise InputError(
        f"The input has changed since run {run.id}, and no longer gives the list that user "
        f"{user!r} got. Restore the input, or run again and explain the new list."
    )


def _datasets(job: Job, run: Run, user: str) -> Iterator[Dataset]:
    """First the user's own rows with the run's saved counts, and then the whole input.

    A run of format 1 has no counts. And scores can round differently for a user who is scored
    alone, which may overturn a near tie.
    """
    recalled, shown = None, shown_lists(job)
    if saved := read_if_there(job.storage, f"{run.folder}/{saved_counts.FILE}"):
        with suppress(InputError, ValueError, KeyError):
            exclude = run.record.get("exclude_by_default") or run.record["exclude"]
            inputs = read_user(job, user, exclude, shown)
            recalled = saved_counts.recalled_dataset(job, inputs, saved)
    if recalled:
        yield recalled
    yield Dataset(job, read_inputs(job, fatigue=shown))


def _published_list(job: Job, run: Run, user: str) -> dict[str, int]:
    """Each item's rank. No item is on two shelves."""
    scan = open_table(job.engine, "lists", Table(path=run.lists)).scan
    rows = rows_of_user(job.engine, scan, {name: name for name in ("user", "item", "rank")}, user)
    return dict(zip(cells.ids(rows["item"]).to_pylist(), rows["rank"].to_pylist(), strict=True))


def _shelves(dataset: Dataset, run: Run, plans: dict[Variant, Plan]) -> dict[Variant, Shelf]:
    """Each plan with the one setting that its lists were made with."""
    path, shelves = f"{run.folder}/{PRICES}", {}
    try:
        saved = json.loads(read_if_there(dataset.job.storage, path) or "{}")
        for variant, config in dataset.job.config.variants.items():
            own = reduce(lambda tree, key: tree.get(key) or {}, price_path(variant), saved)
            shelves[variant] = Shelf(
                plans[variant], restored_settings(config, own, dataset.item_ids)
            )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged. Restore it, or run again.") from None
    return shelves
