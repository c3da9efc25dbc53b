"""Makes one user's list again, and puts each step of it into names and figures."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.items.attributes import Attribute
from adaptdiv_spark.items.building import attributes_of
from adaptdiv_spark.lists.planning import USER_BATCH_PARTS, rerankers_of
from adaptdiv_spark.report.explanation import Explanation, Pick, Taste
from adaptdiv_spark.rerank.lists import MODEL, RESERVED, SOURCE_NAMES, Lists
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.rules.rule import Rule


class _Trace(NamedTuple):
    arm: str
    batch: UserBatch
    """Of the user alone."""
    candidates: Array
    lists: Lists
    """Without the axes of users and settings."""


def explanation_of(
    dataset: Dataset,
    plans: Mapping[str, Plan],
    settings: Mapping[str, SettingArrays],
    user: str,
    run: str,
) -> Explanation | None:
    """`plans` and `settings` are by arm. None if the dataset does not serve the user."""
    shared = (plans, settings, dataset.item_ids, user)
    if not (trace := dataset.blocks.only("ids", *USER_BATCH_PARTS).sum(_trace, shared)):
        return None
    config, plan = dataset.job.config, plans[trace.arm]
    attributes = dict(zip(config.attribute_sources, attributes_of(dataset, config), strict=True))
    reranker = Reranker(plan, trace.batch)
    profile = reranker.profiles.sorted_by(-reranker.profiles.values).items
    barred = {rule.name: _barred(rule, plan, trace.batch) for rule in plan.all_rules}
    reserves = zip(config.rules.reserve, plan.reserves, strict=True)
    return Explanation(
        user=user,
        run=run,
        profile=dataset.titles(profile),
        median_length=plan.population.lengths.median(),
        tastes=_tastes(reranker, attributes, profile),
        picks=_picks(dataset, plan, attributes, trace),
        arm=trace.arm or None,
        barred={name: count for name, count in barred.items() if count},
        unmet=[keys.where for keys, one in reserves if not one.is_met(trace.lists.items[None])[0]],
    )


def _trace(
    block: Block,
    shared: tuple[Mapping[str, Plan], Mapping[str, SettingArrays], pa.StringArray, str],
) -> _Trace | None:
    plans, settings, item_ids, user = shared
    if (place := block.ids.index(user).as_py()) < 0:
        return None
    for number, users, reranker in rerankers_of(block, plans.values(), item_ids):
        if place in users:
            arm, row = list(plans)[number], np.searchsorted(users, [place])
            # Scored among the block's other users, as in the run, so that rounding is the same.
            pool = next(pool for pool in reranker.first_pools() if row in pool.users)
            pool = pool.take(pool.users == row)
            lists = reranker.lists(settings[arm], [pool], trace=True)
            own = Lists(*(column[row[0], 0] for column in lists))
            return _Trace(arm, reranker.batch.take(row), pool.items[0, : pool.sizes[0]], own)
    return None


def _tastes(reranker: Reranker, attributes: Mapping[str, Attribute], profile: Array) -> list[Taste]:
    plan = reranker.plan
    return [
        Taste(
            attribute=name,
            entropy=float(reranker.entropy[0, number]),
            median=plan.population.entropies[number].median(),
            quadrant=int(reranker.quadrants[0, number]) or None,
            weight=float(reranker.weights(plan.rerank)[0, number]),
            values=Counter(_values(attribute, profile)).most_common(),
        )
        for number, (name, attribute) in enumerate(attributes.items())
    ]


def _picks(
    dataset: Dataset,
    plan: Plan,
    attributes: Mapping[str, Attribute],
    trace: _Trace,
) -> list[Pick]:
    items, picks = trace.lists.items[: trace.lists.sizes], []
    ranks = {item: rank for rank, item in enumerate(trace.candidates, 1)}
    gains = {rule.name: _gains(rule, plan, trace.batch) for rule in plan.rules}
    reasons = plan.model.reasons(plan.decayed(trace.batch.users), items) if plan.model else None
    conditions = [reserve.where for reserve in dataset.job.config.rules.reserve]
    for place, (item, title) in enumerate(zip(items, dataset.titles(items), strict=True)):
        new_values = {
            name: sorted({*_values(attribute, item[None])} - {*_values(attribute, items[:place])})
            for name, attribute in attributes.items()
        }
        source, (relevance, variety, price) = trace.lists.sources[place], trace.lists.trace[place]
        picks.append(
            Pick(
                item=dataset.item_ids[item].as_py(),
                title=title,
                source=SOURCE_NAMES[min(source, RESERVED)],
                rank_before=ranks.get(item),
                relevance=float(relevance),
                variety=float(variety),
                price=float(price),
                new_values={name: values for name, values in new_values.items() if values},
                gains={name: float(own[item]) for name, own in gains.items() if own[item]},
                reserve=conditions[source - RESERVED] if source >= RESERVED else None,
                because=dataset.titles(reasons[place]) if reasons and source == MODEL else [],
            )
        )
    return picks


def _gains(rule: Rule, plan: Plan, user: UserBatch) -> Array:
    """(items,) what the rule adds for this one user."""
    gains, by_item = np.zeros(len(plan.eligible)), rule.item_gains()
    if own := rule.user_gains(user):
        gains[own.items] = own.values
    return gains if by_item is None else gains + by_item


def _barred(rule: Rule, plan: Plan, user: UserBatch) -> int:
    barred = np.zeros(len(plan.eligible), bool)
    if rule.group_keys(user) is not None:
        barred = ~rule.allowed(user, 0)
    if own := rule.barred(user):
        barred[own.items] = True
    return int(np.sum(barred & plan.eligible))


def _values(attribute: Attribute, items: Array) -> list[str]:
    """One entry for each item and value."""
    assert attribute.names is not None
    return attribute.names.take(attribute.holds[items].indices).to_pylist()
