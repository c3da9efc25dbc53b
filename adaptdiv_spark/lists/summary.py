"""What a run says of its lists: counted in each block, and summed up on the driver."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.exposure.solver import AFTER, BEFORE
from adaptdiv_spark.metrics.aggregate import coverage, gini_equity
from adaptdiv_spark.rerank.lists import POPULAR, RESERVED, Lists
from adaptdiv_spark.rerank.reranker import Plan, Reranker

_SAMPLES_A_BLOCK = 40
_FEW_CLASSED = 0.1
_NEARLY_EMPTY = 0.02
_MOST = 0.5


class Sample(NamedTuple):
    """One user's lists, to show. Items are numbers of the dataset."""

    user: str
    length: int
    quadrants: list[int]
    before: Array
    after: Array


class Totals(NamedTuple):
    """Sums over users. Arrays with two rows have the lists before and after re-ranking."""

    users: int
    without_list: int
    short: int
    popular: int
    """Users whose list has no item of the model's."""
    partly_popular: int
    ild: Array
    lists_with_ild: Array
    exposure: Array
    """(2, items)."""
    quadrants: Array
    """(attributes, 5): users without a quadrant, then those of each."""
    samples: list[Sample]
    changed: Array
    """(2,) the lists, and the places, that hold an item which the list before lacks."""
    rules: dict[str, dict[str, int]]
    """Each rule's own counts."""
    unmet: Array
    """(reserves,) the lists that lack some of a reserve's items, or have them at other ranks."""
    reserved: Array
    """(reserves,) the places that each has filled."""
    untyped_ids: int = 0
    """Blocks with a user id that the log's type cannot hold."""


def totals_of(reranker: Reranker, lists: Lists, ids: pa.StringArray) -> Totals:
    plan, items, sources = reranker.plan, lists.items[:, AFTER], lists.sources[:, AFTER]
    sizes, from_model = lists.sizes[:, AFTER], lists.from_model[:, AFTER]
    ild, others = lists.ild(reranker.entropy.shape[1]), np.flatnonzero(from_model < sizes)
    both = np.sort(np.hstack([lists.items[:, BEFORE], items]), axis=1)
    new = sizes - np.count_nonzero((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0), axis=1)
    counts = {rule.name: rule.counts(reranker.batch, items) for rule in plan.rules}
    return Totals(
        users=len(sizes),
        without_list=int(np.sum(sizes == 0)),
        short=int(np.sum((sizes > 0) & (sizes < reranker.plan.rerank.count))),
        popular=int(np.sum((sizes > 0) & (from_model == 0))),
        partly_popular=int(
            np.sum((from_model[others] > 0) & (sources[others] == POPULAR).any(axis=1))
        ),
        ild=np.nansum(ild, axis=0),
        lists_with_ild=np.isfinite(ild).sum(axis=0),
        exposure=lists.exposure(len(reranker.plan.eligible)),
        quadrants=(reranker.quadrants[:, :, None] == np.arange(5)).sum(axis=0),
        samples=samples_of(reranker, lists.items, ids),
        changed=np.array([np.count_nonzero(new), new.sum()]),
        rules=counts,
        unmet=np.array([np.sum((sizes > 0) & ~one.is_met(items)) for one in plan.reserves]),
        reserved=np.array([np.sum(sources == RESERVED + n) for n in range(len(plan.reserves))]),
    )


def samples_of(reranker: Reranker, lists: Array, ids: pa.StringArray) -> list[Sample]:
    """From (users, 2, length) items. Users with a quadrant show best what re-ranking does."""
    lengths = reranker.profiles.lengths
    shown = np.argsort(lengths < reranker.plan.rerank.min_profile, kind="stable")[:_SAMPLES_A_BLOCK]
    return [
        Sample(
            ids[user].as_py(),
            int(lengths[user]),
            reranker.quadrants[user].tolist(),
            *(items[items >= 0] for items in lists[user]),
        )
        for user in shown
    ]


def summarise(
    dataset: Dataset, plan: Plan, totals: Totals, arms: Mapping[str, Totals]
) -> dict[str, Any]:
    """The run's figures, ready for JSON. Also adds the job's notes on where adaptation is weak."""
    names, population = list(dataset.job.config.attribute_sources), plan.population
    outside = (dataset.counts.seen > 0) & ~dataset.in_catalogue
    served, places = totals.users - totals.without_list, int(totals.exposure[AFTER].sum())
    if plan.rerank.method != "none" and plan.rerank.adaptation != "none":
        dataset.job.notes += _weak_adaptation(dataset, plan, totals, names)
    summary = {
        "users": {
            "total": totals.users,
            "served": served,
            "without_list": totals.without_list,
            "short": totals.short,
            "popular": totals.popular,
            "partly_popular": totals.partly_popular,
            "classed": population.lengths.total,
        },
        "items": {
            "catalogue": int(dataset.in_catalogue.sum()),
            "eligible": int(dataset.eligible.sum()),
            "outside_catalogue": int(outside.sum()),
            "unknown_to_model": int(np.sum(plan.eligible & ~plan.model.scored))
            if plan.model
            else 0,
        },
        "recommendations": places,
        "exclude": plan.exclude,
        "medians": {
            "length": population.lengths.median(),
            "entropy": {n: h.median() for n, h in zip(names, population.entropies, strict=True)},
        },
        "quadrants": dict(zip(names, totals.quadrants[:, 1:].tolist(), strict=True)),
        "diversity": {
            "candidates": _diversity(plan, totals, BEFORE),
            "reranked": _diversity(plan, totals, AFTER),
        },
        "changed": {
            "lists": float(totals.changed[0] / max(served, 1)),
            "slots": float(totals.changed[1] / max(places, 1)),
        },
        "rules": _rules(dataset, plan, totals),
    }
    if experiment := dataset.job.config.experiment:
        summary["arms"] = {
            name: {
                "share": experiment.shares[name],
                "users": own.users - own.without_list,
                "diversity": _diversity(plan, own, AFTER),
                "rules": own.rules,
            }
            for name, own in arms.items()
        }
    return summary


def _diversity(plan: Plan, totals: Totals, row: int) -> dict[str, float | None]:
    exposure, lists = totals.exposure[row, plan.in_catalogue], totals.lists_with_ild[row]
    return {
        "ild": float(totals.ild[row] / lists) if lists else None,
        "coverage": coverage(exposure),
        "gini_equity": gini_equity(exposure),
        "max_share": float(exposure.max() / max(totals.users - totals.without_list, 1)),
    }


def _rules(dataset: Dataset, plan: Plan, totals: Totals) -> dict[str, Any]:
    """What each rule did. Also adds a note for each reserve that some list does not meet."""
    config, reserves = dataset.job.config, []
    for number, (wanted, reserve) in enumerate(
        zip(config.rules.reserve, plan.reserves, strict=True)
    ):
        exposure, unmet = totals.exposure[AFTER, reserve.members], int(totals.unmet[number])
        reserves.append(
            {
                "where": wanted.where,
                "items": len(exposure),
                "new_items": len(plan.new_items[number].items),
                "items_served": int(np.count_nonzero(exposure)),
                "places": int(exposure.sum()),
                "places_reserved": int(totals.reserved[number]),
                "top_item_share": float(exposure.max(initial=0) / max(exposure.sum(), 1)),
                "lists_unmet": unmet,
            }
        )
        if unmet:
            dataset.job.notes.append(
                f"{unmet:,} lists do not meet the reserve for {wanted.where!r}: their users may "
                f"get too few of its {len(exposure):,} items."
            )
    found: dict[str, Any] = totals.rules | ({"reserve": reserves} if reserves else {})
    if config.fatigue_runs:
        found["fatigue"] = found["fatigue"] | {"runs": dataset.inputs.shown_runs}
    return found


def _weak_adaptation(dataset: Dataset, plan: Plan, totals: Totals, names: list[str]) -> list[str]:
    notes, classed, attributes = [], plan.population.lengths.total, plan.attributes
    few_classed = classed < _FEW_CLASSED * dataset.users
    if few_classed:
        notes.append(
            f"Only {classed:,} of {dataset.users:,} users have the {plan.rerank.min_profile} items "
            "that a quadrant needs, so adaptation does little."
        )
    holders, items = np.diff(attributes.holder_starts), dataset.in_catalogue.sum()
    for number, name in enumerate(names):
        absent = 1 - np.count_nonzero(attributes.sizes[number]) / items
        first, last = attributes.first_values[number : number + 2]
        commonest, sizes = holders[first:last].max(initial=0) / items, totals.quadrants[number, 1:]
        if absent > _MOST:
            reason = f"{absent:.0%} of items lack it"
        elif commonest > _MOST:
            reason = f"{commonest:.0%} of items share one value"
        elif sizes.min() < _NEARLY_EMPTY * sizes.sum() and not few_classed:
            reason = f"quadrant {sizes.argmin() + 1} is nearly empty"
        else:
            continue
        notes.append(f"Adaptation does little on {name}: {reason}.")
    return notes
