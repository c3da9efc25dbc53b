"""Makes one user's list again, and puts each step of it into names and figures."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.schema import Config, Variant
from adaptdiv_spark.dataset.block import BATCH_FIELDS, Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.items.attributes import Attribute
from adaptdiv_spark.items.building import attributes_of
from adaptdiv_spark.lists.making import shelves_by_arm
from adaptdiv_spark.lists.planning import Shelf, batches_of, fill_shelves
from adaptdiv_spark.report.explanation import Explanation, Pick, Taste
from adaptdiv_spark.rerank.lists import MODEL, RESERVED, SOURCE_NAMES, Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rules.rule import Rule, UserBatch


class _Trace(NamedTuple):
    """How one user's list on one shelf was made."""

    variant: Variant
    batch: UserBatch
    """Of the user alone."""
    candidates: Array
    lists: Lists
    """Without the axes of users and settings."""


def explanation_of(
    dataset: Dataset, shelves: Mapping[Variant, Shelf], user: str, run: str
) -> Explanation | None:
    """None if the dataset does not serve the user."""
    shared = (shelves_by_arm(shelves), user)
    if not (traces := dataset.blocks.only("ids", *BATCH_FIELDS).sum(_trace, shared)):
        return None
    config, first = dataset.job.config, traces[0]
    attributes = dict(zip(config.attribute_sources, attributes_of(dataset, config), strict=True))
    reranker = BatchReranker(shelves[first.variant].plan, first.batch)
    profile = reranker.profiles.sorted_by(-reranker.profiles.values).items
    picks, barred, unmet = [], Counter[str](), []
    for trace in traces:
        plan, own = shelves[trace.variant].plan, config.variants[trace.variant]
        picks += _picks(dataset, own, plan, attributes, trace)
        barred |= Counter({rule.name: _barred(rule, plan, trace.batch) for rule in plan.all_rules})
        reserves = zip(own.rules.reserve, plan.reserves, strict=True)
        unmet += [
            keys.where for keys, one in reserves if not one.is_met(trace.lists.items[None])[0]
        ]
    return Explanation(
        user=user,
        run=run,
        profile=dataset.titles(profile),
        median_length=reranker.plan.population.lengths.median(),
        tastes=_tastes(reranker, attributes, profile),
        picks=picks,
        arm=first.variant.arm or None,
        barred=dict(barred),
        unmet=unmet,
    )


def _trace(block: Block, shared: tuple[dict[str, dict[Variant, Shelf]], str]) -> list[_Trace]:
    """The user is scored among the same others as in the run, so that rounding is the same."""
    arms, user = shared
    place, traces = block.ids.index(user).as_py(), []
    for shelves in arms.values() if place >= 0 else ():
        for users in batches_of(block, [shelf.plan for shelf in shelves.values()]):
            if len(row := np.flatnonzero(users == place)):
                filled = fill_shelves(block, users, list(shelves.values()), trace=True)
                for variant, (reranker, lists) in zip(shelves, filled, strict=True):
                    pools = (pool.take(pool.users == row) for pool in reranker.first_pools())
                    found = [pool.items[0, : pool.sizes[0]] for pool in pools if len(pool.users)]
                    own = Lists(*(column[row[0], 0] for column in lists))
                    candidates = found[0] if found else row[:0]
                    traces.append(_Trace(variant, reranker.batch.take(row), candidates, own))
    return traces


def _tastes(
    reranker: BatchReranker, attributes: Mapping[str, Attribute], profile: Array
) -> list[Taste]:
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
    config: Config,
    plan: Plan,
    attributes: Mapping[str, Attribute],
    trace: _Trace,
) -> list[Pick]:
    items, picks = trace.lists.items[: trace.lists.sizes], []
    ranks = {item: rank for rank, item in enumerate(trace.candidates, 1)}
    gains = {rule.name: _gains(rule, plan, trace.batch) for rule in plan.rules}
    reasons = plan.sourcing.reasons(trace.batch, items)
    conditions = [reserve.where for reserve in config.rules.reserve]
    for place, (item, title) in enumerate(zip(items, dataset.titles(items), strict=True)):
        new_values = {
            name: sorted({*_values(attribute, item[None])} - {*_values(attribute, items[:place])})
            for name, attribute in attributes.items()
        }
        source, (relevance, variety, penalty) = trace.lists.sources[place], trace.lists.trace[place]
        picks.append(
            Pick(
                item=dataset.item_ids[item].as_py(),
                title=title,
                shelf=trace.variant.shelf or None,
                rank=place + 1,
                source=SOURCE_NAMES[min(source, RESERVED)],
                rank_before=ranks.get(item),
                relevance=float(relevance),
                variety=float(variety),
                penalty=float(penalty),
                new_values={name: values for name, values in new_values.items() if values},
                gains={name: float(own[item]) for name, own in gains.items() if own[item]},
                reserve=conditions[source - RESERVED] if source >= RESERVED else None,
                because=dataset.titles(reasons[place].items) if source == MODEL else [],
                odds=reasons[place].odds if source == MODEL else {},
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
