"""Refuses tables that were read without fault but do not fit together."""

from typing import TYPE_CHECKING

from adaptdiv_spark.data.catalogue import MAX_ITEMS
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.users.grouping import numbers_of

if TYPE_CHECKING:
    from adaptdiv_spark.data.dataset import Dataset

_YEAR_1973 = 1e8


def check_dataset(dataset: "Dataset") -> None:
    tables, counted = dataset.job.tables, dataset.table_counts
    log, history = tables["interactions"].name, counted["history"]
    if dataset.items > MAX_ITEMS:
        raise InputError(
            f"{log} and the catalogue have {dataset.items:,} items; the limit is {MAX_ITEMS:,}. "
            "Check interactions.item, or drop rare items with interactions.query."
        )
    config, latest = dataset.job.config, dataset.job.tallies["interactions"].latest or 0
    if latest < _YEAR_1973 and (config.interactions.as_of or config.candidates.half_life_days):
        raise InputError(
            f"The times of {log} end at {latest:,.0f}, so are not epoch seconds. They "
            "can order rows, but as_of and half_life_days need dates: convert them with "
            "interactions.query."
        )
    listed = dataset.item_ids.filter(dataset.in_catalogue)
    catalogue = tables["items"].name if "items" in tables else log
    named = {log: history.items.ids}
    for name, pairs in dataset.inputs.catalogue.attributes.items():
        if own := tables.get(f"attributes.{name}.table"):
            named[own.name] = pairs.owners
    if offered := counted.get("candidates"):
        file = tables["candidates.file"].name
        named[file] = offered.items.ids
        if not offered.users_with_history:
            raise _no_match("user", file, offered.example_users, log, history.example_users)
    for name, ids in named.items():
        if (numbers_of(ids, listed) < 0).all():
            some = ids.unique()[:3].to_pylist()
            raise _no_match("item", name, some, catalogue, listed[:3].to_pylist())
    if not dataset.eligible.any():
        raise InputError(f"No item of {catalogue} meets rules.eligible. Check the condition.")
    for name, key in (("blocked", "rules.blocked"), ("users", "users")):
        if name in counted and counted[name].users and not counted[name].users_with_history:
            dataset.job.notes.append(f"No user of {tables[key].name} is in {log}. Check the ids.")


def _no_match(kind: str, table: str, ids: list[str], other: str, others: list[str]) -> InputError:
    return InputError(
        f"No {kind} id of {table} is in {other}. The first has ids such as {ids[:3]}, the second "
        f"{others[:3]}. Check both {kind} columns, or make the ids alike with a query."
    )
