"""Builds the rules of a config for a dataset, and refuses those that cannot hold."""

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.rules.match import value_names
from adaptdiv_spark.rules.reserve import Reserve
from adaptdiv_spark.rules.rule import Boost, Fatigue, Match, Rule
from adaptdiv_spark.users.grouping import numbers_of


def rules_of(dataset: Dataset, config: Config) -> tuple[Rule, ...]:
    catalogue, fatigue = dataset.inputs.catalogue, config.fatigue
    rules: list[Rule] = []
    if config.rules.match:
        holders = [pairs.matrix(dataset.item_ids)[0].T for pairs in catalogue.matched.values()]
        nobody = sparse.csr_matrix((1, dataset.items))
        rules.append(Match(sparse.vstack([*holders, nobody], "csr", np.float32)))
    if config.rules.boost:
        rules.append(Boost(catalogue.boosts(dataset.item_ids)))
    if fatigue.is_on:
        rules.append(Fatigue(fatigue.penalty, fatigue.max_shown))
    return tuple(rules)


def reserves_of(dataset: Dataset, config: Config) -> tuple[Reserve, ...]:
    return tuple(
        Reserve(
            members=dataset.eligible & (numbers_of(dataset.item_ids, ids) >= 0),
            least=reserve.count,
            places=tuple(rank - 1 for rank in reserve.ranks),
        )
        for reserve, ids in zip(
            config.rules.reserve, dataset.inputs.catalogue.reserved, strict=False
        )
    )


def check_rules(dataset: Dataset, config: Config) -> None:
    """Raise before any training. What depends on the user is counted in the summary instead."""
    if config.rules.match:
        _check_match(dataset, config)
    elif cap := config.exposure.max_share:  # with `match`, a reserve may be for few users
        for wanted, reserve in zip(config.rules.reserve, reserves_of(dataset, config), strict=True):
            items = int(reserve.members.sum())
            if items and (share := min(reserve.least / items, 1)) > cap:
                raise InputError(
                    f"exposure.max_share = {cap:g} and the reserve for {wanted.where!r} cannot "
                    f"both hold: its {items:,} items would each be in {share:.3g} of the lists. "
                    "Raise the cap, or widen the reserve."
                )


def _check_match(dataset: Dataset, config: Config) -> None:
    names, tables = value_names(dataset.inputs.catalogue.matched), dataset.job.tables
    known = dataset.blocks.only("traits").sum(_known_values, (len(names), sum(map(len, names))))
    for (own, other), values, count in zip(config.rules.match.items(), names, known, strict=True):
        if not count:
            raise InputError(
                f"No value of column {own!r} in {tables['users'].name} is in column {other!r} of "
                f"{tables['items'].name}, which has values such as {values[:3].to_pylist()}. "
                "Check rules.match, or make the values alike with a query."
            )


def _known_values(block: Block, shared: tuple[int, int]) -> Array:
    """By matched column, how many users' values some item has."""
    assert block.traits
    columns, unknown = shared
    return np.sum(block.traits.items.reshape(-1, columns) != unknown, axis=0)
