"""What a run says of its lists: counted in each block, and summed up on the driver."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.schema import Config, Variant
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.exposure.solver import AFTER, BEFORE, Outcome, Solution
from adaptdiv_spark.metrics.formulas import coverage, gini_equity
from adaptdiv_spark.metrics.results import Moments, tastes_of, tastes_record
from adaptdiv_spark.rerank.lists import MODEL, POPULAR, Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rules.registry import summary_of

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


class UserCounts(NamedTuple):
    total: int
    served: int
    without_list: int
    short: int
    popular: int
    """Users who got no item of the model's."""
    partly_popular: int

    @classmethod
    def of(cls, shelves: Sequence[Lists]) -> Self:
        """Of the users' whole pages, which have these lists."""
        items = np.hstack([lists.items[:, AFTER] for lists in shelves])
        sources = np.hstack([lists.sources[:, AFTER] for lists in shelves])
        sizes = sum(lists.sizes[:, AFTER] for lists in shelves)
        from_model = np.count_nonzero((sources == MODEL) & (items >= 0), axis=1)
        mixed = np.flatnonzero((from_model > 0) & (from_model < sizes))
        served = int(np.count_nonzero(sizes))
        return cls(
            total=len(items),
            served=served,
            without_list=len(items) - served,
            short=int(np.sum((sizes > 0) & (sizes < items.shape[1]))),
            popular=int(np.sum((sizes > 0) & (from_model == 0))),
            partly_popular=int((sources[mixed] == POPULAR).any(axis=1).sum()),
        )


class Totals(NamedTuple):
    """Sums over users' lists. Arrays with two rows have them before and after re-ranking."""

    users: UserCounts
    outcome: Outcome
    ild: Array
    lists_with_ild: Array
    quadrants: Array
    """(attributes, 5): users without a quadrant, then those of each."""
    tastes: Moments
    """The variety that narrow and varied users get on each attribute."""
    samples: list[Sample]
    changed: Array
    """(2,) the lists, and the places, that hold an item which the list before lacks."""
    rules: dict[str, dict[str, Any]]
    """Each rule's own counts."""

    @classmethod
    def of(cls, reranker: BatchReranker, lists: Lists, ids: pa.StringArray) -> Self:
        plan, items, sources = reranker.plan, lists.items[:, AFTER], lists.sources[:, AFTER]
        sizes, ild = lists.sizes[:, AFTER], lists.ild(reranker.entropy.shape[1])
        both = np.sort(np.hstack([lists.items[:, BEFORE], items]), axis=1)
        new = sizes - np.count_nonzero((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0), axis=1)
        return cls(
            users=UserCounts.of([lists]),
            outcome=Outcome.of(lists, len(plan.eligible)),
            ild=np.nansum(ild, axis=0),
            lists_with_ild=np.isfinite(ild).sum(axis=0),
            quadrants=(reranker.quadrants[:, :, None] == np.arange(5)).sum(axis=0),
            tastes=tastes_of(lists.items, reranker.quadrants, plan.attributes),
            samples=samples_of(reranker, lists.items, ids),
            changed=np.array([np.count_nonzero(new), new.sum()]),
            rules={rule.name: rule.counts(reranker.batch, items, sources) for rule in plan.rules},
        )

    @property
    def exposure(self) -> Array:
        """(2, items)."""
        return self.outcome.exposure


class RunTotals(NamedTuple):
    """All that a block adds to the summary."""

    variants: dict[Variant, Totals]
    arms: dict[str, UserCounts]
    """Of whole pages."""
    repeats: dict[str, Array | int]
    """By arm, what `repeats_before` gives."""
    untyped_ids: int
    """Blocks with a user id that the log's type cannot hold."""

    def pooled(self, arm: str | None = None, shelf: str | None = None) -> Totals:
        """Of one arm, of one shelf in every arm, or of the whole run. Rules are not pooled."""
        parts = (self.variants[one]._replace(rules={}) for one in self.among(arm, shelf))
        totals = reduce(add, parts)
        if shelf is not None:
            return totals
        # Every shelf counts the same users.
        arms = [name for name in self.arms if arm in (None, name)]
        quadrants = reduce(add, (self.variants[self.among(name)[0]].quadrants for name in arms))
        users, exposure = reduce(add, (self.arms[name] for name in arms)), totals.exposure.copy()
        exposure[BEFORE] -= sum(self.repeats[name] for name in arms)
        outcome = totals.outcome._replace(exposure=exposure)
        return totals._replace(users=users, outcome=outcome, quadrants=quadrants)

    def among(self, arm: str | None = None, shelf: str | None = None) -> list[Variant]:
        return [v for v in self.variants if arm in (None, v.arm) and shelf in (None, v.shelf)]


def repeats_before(page: Sequence[Lists], items: int) -> Array | int:
    """(items,) how often each would be on a page twice, were no shelf re-ranked.

    A shelf's candidates lack what earlier shelves serve, but not what their re-ranking dropped.
    """
    if len(page) == 1:
        return 0
    before = np.sort(np.hstack([lists.items[:, BEFORE] for lists in page]), axis=1)
    again = before[:, 1:][before[:, 1:] == before[:, :-1]]
    return np.bincount(again[again >= 0], minlength=items)


def samples_of(reranker: BatchReranker, lists: Array, ids: pa.StringArray) -> list[Sample]:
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
    dataset: Dataset,
    plans: Mapping[Variant, Plan],
    solutions: Mapping[Variant, Solution],
    totals: RunTotals,
) -> dict[str, Any]:
    """The run's figures, ready for JSON. Also adds the job's notes on where adaptation is weak."""
    config, whole, plan = dataset.job.config, totals.pooled(), next(iter(plans.values()))
    names, population, configs = list(config.attribute_sources), plan.population, config.variants
    if any("none" not in (one.rerank.method, one.rerank.adaptation) for one in plans.values()):
        dataset.job.notes += _weak_adaptation(dataset, plan, whole, names)

    def figures(arm: str | None = None, shelf: str | None = None) -> dict[str, Any]:
        own, variants = totals.pooled(arm, shelf), totals.among(arm, shelf)
        lists, places = own.outcome.lists[AFTER], own.exposure[AFTER].sum()
        return {
            "users": own.users._asdict(),
            "recommendations": int(places),
            "diversity": {
                "candidates": _diversity(own, BEFORE, dataset.in_catalogue),
                "reranked": _diversity(own, AFTER, dataset.in_catalogue),
            },
            "changed": {
                "lists": float(own.changed[0] / max(lists, 1)),
                "slots": float(own.changed[1] / max(places, 1)),
            },
            "variety_by_taste": tastes_record(own.tastes, names, [BEFORE, AFTER]),
            "budget": _budget([(solutions[one], totals.variants[one].outcome) for one in variants]),
            "rules": _rules(
                dataset, [(configs[v], plans[v], totals.variants[v]) for v in variants]
            ),
        }

    summary: dict[str, Any] = figures() | {
        "items": _items(dataset, plans.values()),
        "exclude": config.candidates.exclude_for(dataset.inputs.exclude),
        "exclude_by_default": dataset.inputs.exclude,
        "medians": {
            "length": population.lengths.median(),
            "entropy": {n: h.median() for n, h in zip(names, population.entropies, strict=True)},
        },
        "quadrants": dict(zip(names, whole.quadrants[:, 1:].tolist(), strict=True)),
    }
    summary["users"]["classed"] = population.lengths.total
    notes = list(dataset.job.notes)
    if shelves := dict.fromkeys(variant.shelf for variant in plans if variant.shelf):
        summary["shelves"] = {shelf: figures(shelf=shelf) for shelf in shelves}
    for arm, share in config.experiment.shares.items() if config.experiment else ():
        own = figures(arm)
        summary.setdefault("arms", {})[arm] = {
            "share": share,
            "users": own["users"]["served"],
            "diversity": own["diversity"]["reranked"],
            "budget": own["budget"],
            "rules": own["rules"],
        }
    dataset.job.notes[:] = notes  # those of the whole run cover its arms and shelves
    return summary


def _items(dataset: Dataset, plans: Collection[Plan]) -> dict[str, int]:
    """An item counts as eligible, or as unknown to the model, if it is so on any shelf."""
    unknown = [plan.eligible & ~model.scored for plan in plans if (model := plan.sourcing.model)]
    return {
        "catalogue": int(dataset.in_catalogue.sum()),
        "eligible": int(np.any([plan.eligible for plan in plans], axis=0).sum()),
        "outside_catalogue": int(np.sum((dataset.counts.seen > 0) & ~dataset.in_catalogue)),
        "unknown_to_model": int(np.any(unknown, axis=0).sum()),
    }


def _diversity(totals: Totals, row: int, in_catalogue: Array) -> dict[str, float | None]:
    exposure, lists = totals.exposure[row, in_catalogue], totals.lists_with_ild[row]
    return {
        "ild": float(totals.ild[row] / lists) if lists else None,
        "coverage": coverage(exposure),
        "gini_equity": gini_equity(exposure),
        "max_share": float(exposure.max() / max(totals.users.served, 1)),
    }


def _budget(variants: Sequence[tuple[Solution, Outcome]]) -> dict[str, Any]:
    """`Solution.figures` for several variants. A setting in which they differ is None."""
    figures = [solution.figures(outcome) for solution, outcome in variants]
    budget = {
        key: value if all(own[key] == value for own in figures) else None
        for key, value in figures[0].items()
    }
    costed = [pair[1] for pair, own in zip(variants, figures) if own["expected_loss"] is not None]  # noqa: B905
    if costed:
        outcome = reduce(add, costed)
        budget["expected_loss"] = outcome.row(AFTER).loss_against(outcome.row(BEFORE))
    return budget | {"narrowed": reduce(or_, (own["narrowed"] for own in figures))}


def _rules(dataset: Dataset, variants: Sequence[tuple[Config, Plan, Totals]]) -> dict[str, Any]:
    """What each rule did. Variants with the same rules are counted together."""
    groups: dict[str, tuple[Plan, dict[str, Any]]] = {}
    for config, plan, totals in variants:
        key = repr(config.rules)
        first, counts = groups.get(key, (plan, {}))
        fullest = max(first, plan, key=lambda one: len(one.rules))  # fatigue may be off in one
        groups[key] = fullest, add(counts, totals.rules)
    return reduce(add, (summary_of(*group, dataset.job.notes) for group in groups.values()))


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
