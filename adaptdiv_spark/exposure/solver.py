"""The one solver: on a sample of users, it finds λ for `rerank.max_loss`, and exposure penalties.

Each round makes the sample's lists under the present setting, and moves whatever is still off. The
sample stays in its blocks, and only sums by item reach the driver. Callers then make everybody's
lists once, and again only if `Solution.corrected` finds a broken cap.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import BATCH_FIELDS, Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.exposure import (
    AIM,
    TOLERANCE,
    CapPenalty,
    Exposure,
    GiniPenalty,
    SpreadPenalty,
)
from adaptdiv_spark.lists.planning import (
    Shelf,
    batch_after,
    fill_shelves,
    served_users,
)
from adaptdiv_spark.metrics.formulas import coverage, gini_equity
from adaptdiv_spark.rerank.lists import Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.rules.eligible import eligible_items
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.grouping import numbers_of

BEFORE, AFTER = 0, 1
"""The rows of `Solution.settings`. Both obey the config's rules and its cap."""
OWN_ORDER = Rerank(method="none")
DEFAULT_PENALTY = {False: 0.1, True: 0.25}
"""What the most popular item pays in units of variety, by whether scores are probabilities."""

_SAMPLE_USERS = 10_000
_LISTS_AT_THE_CAP = 1_600  # an item's share is then known to 2.5%
_MOST_CANDIDATES = 2**24  # of the sample, which then take 200 MB
_STRENGTH_NOISE = 0.01
_CAP_NOISE = np.geomspace(0.15, 0.02, 14)
"""By round. It starts wide, so that penalties travel fast, and narrows to where it costs little."""
_LEARNING_ROUNDS = 18
_MOST_ROUNDS = 30
"""After any of learning."""
_MOST_PASSES = 15
_LEAST_WEIGHT, _MOST_WEIGHT = 0.02, 0.999
_SAVED = ("relevance_weight", "mean_score", "noise")


class Outcome(NamedTuple):
    """Sums over users' lists, with a row for each setting. Adding two pools their users."""

    exposure: Array
    """(settings, items)."""
    lists: Array
    """(settings,) those that hold any item."""
    expected: Array
    """(settings,) the summed scores, discounted by rank: for probabilities, the expected DCG."""

    @classmethod
    def of(cls, lists: Lists, items: int) -> Self:
        made = np.count_nonzero(lists.sizes, axis=0)
        discounts = 1 / np.log2(np.arange(lists.scores.shape[2]) + 2)
        return cls(lists.exposure(items), made, lists.scores.sum(axis=0) @ discounts)

    def row(self, setting: int) -> "Outcome":
        return Outcome(*(column[setting] for column in self))

    @property
    def shares(self) -> Array:
        """Of one row: (items,) the share of the lists that hold each item."""
        return self.exposure / max(self.lists, 1)

    def loss_against(self, before: "Outcome") -> float:
        """Of one row: the share of the other's expected DCG that these lists give up."""
        kept = float(self.expected / before.expected) if before.expected > 0 else 1.0
        return 1 - round(kept, 12)  # equal lists lose 0, whatever the order of the sums

    def spread(self, in_catalogue: Array) -> Array:
        """Of one row: coverage, equity and the top item's exposure, which counts the other way."""
        shown = self.exposure[in_catalogue]
        return np.array([coverage(shown), gini_equity(shown), shown.max()])


class Solution:
    """What one variant's lists are made with."""

    def __init__(self, before: "_Search", after: "_Search", passes: int = 1) -> None:
        self._searches, self._passes = (before, after), passes
        self.settings = SettingArrays.stack([before.setting(), after.setting()])
        self.relevance_weight, self.max_loss = after.weight, after.budget

    def figures(self, everybody: Outcome) -> dict[str, Any]:
        """For `run.json`, from the lists that `settings` gave.

        `narrowed` holds after / before for each measure of spread that re-ranking made worse.
        """
        search, before, after = self._searches[AFTER], everybody.row(BEFORE), everybody.row(AFTER)
        ratios = search.spread_ratios(after, before)
        names = ("coverage", "gini_equity", "max_share")
        return {
            "relevance_weight": self.relevance_weight,
            "max_loss": self.max_loss,
            "expected_loss": after.loss_against(before) if search.plan.probabilities else None,
            "narrowed": {
                name: float(ratio)
                for name, ratio, worse in zip(names, ratios, _shortfalls(ratios), strict=True)
                if worse > 0
            },
        }

    def corrected(self, everybody: Outcome, dataset: Dataset) -> "Solution | None":
        """None if everybody's lists keep the cap. Otherwise make them again with the result."""
        cap, shares = self._searches[AFTER].wanted.max_share, everybody.row(AFTER).shares
        if not cap or shares.max() <= cap * (1 + TOLERANCE):
            return None
        if self._passes == _MOST_PASSES:
            [title] = dataset.titles(np.argsort(shares)[-1:])
            raise InputError(
                f"exposure.max_share = {cap:g} cannot be met: {title!r} stays in "
                f"{shares.max():.3g} of the lists, as users have too few other items. Raise "
                "exposure.max_share or candidates.count, or loosen the rules."
            )
        before, after = (search.copy() for search in self._searches)
        before.press_cap(everybody.row(BEFORE))
        after.press_cap(everybody.row(AFTER))
        return Solution(before, after, self._passes + 1)

    def saved(self, item_ids: pa.StringArray) -> dict[str, Any]:
        """For `prices.json`: what `restored_settings` needs besides the config."""
        after = self.settings.take([AFTER])
        paying = np.flatnonzero(after.penalties)
        ids, penalties = item_ids.take(paying).to_pylist(), after.penalties[0, paying].tolist()
        by_item = zip(ids, penalties, strict=True)
        return {key: float(getattr(after, key)[0]) for key in _SAVED} | {"prices": dict(by_item)}


def restored_settings(
    config: Config, saved: dict[str, Any] | None, item_ids: pa.StringArray
) -> SettingArrays:
    """The one setting that a run's lists were made with. Older runs saved less, or nothing."""
    saved = saved or {}
    setting = SettingArrays.of([OWN_ORDER if "own_order" in saved else config.rerank])
    if by_item := saved.get("prices"):
        places = numbers_of(item_ids, pa.array(list(by_item), pa.string()))
        setting = setting._replace(penalties=np.array([*by_item.values(), 0.0])[places][None])
    numbers = {key: np.array([saved[key]], float) for key in _SAVED if key in saved}
    return setting._replace(**numbers)


def check_solvable(dataset: Dataset, config: Config, share: float = 1) -> None:
    """Refuse, before any training, a budget without effect, or a cap that this share of the users
    cannot meet."""
    config.rerank.check_budget(config.candidates.gives_probabilities)
    cap, length = config.exposure.max_share, config.rerank.count
    items = int(eligible_items(dataset, config).sum())
    users = max(round(share * _users_to_serve(dataset)), 1)
    least = max(min(length, items) / max(items, 1), 1 / users)
    if cap and cap < least:
        raise InputError(
            f"exposure.max_share = {cap:g} cannot be met: with lists of {length} from {items:,} "
            f"items for {users:,} users, some item is in {least:.3g} of the "
            "lists. Raise it above that."
        )


def solve(dataset: Dataset, plan: Plan, config: Config, earlier: Sequence[Shelf] = ()) -> Solution:
    """The settings for one variant of a run, whose users get the `earlier` shelves first."""
    config.rerank.check_budget(plan.probabilities)
    check_solvable(dataset, config, plan.share)
    cap = config.exposure.max_share
    with dataset.job.stage("solve"), Solver(dataset, plan, cap, earlier) as solver:
        return solver.solve([(config.rerank, config.exposure)])[0]


class Solver:
    """Solves any number of settings on one plan. The sample is scored when first needed, and kept
    until the `with` block ends. A cap needs a larger one."""

    def __init__(
        self, dataset: Dataset, plan: Plan, cap: float | None = None, earlier: Sequence[Shelf] = ()
    ) -> None:
        self._dataset, self._plan, self._earlier = dataset, plan, earlier
        everybody = max(round(_users_to_serve(dataset) * plan.share), 1)
        wanted = max(_SAMPLE_USERS, min(_LISTS_AT_THE_CAP / cap, everybody / 4) if cap else 0)
        self._users = min(everybody, wanted, _MOST_CANDIDATES // plan.depth)
        self._share = self._users / everybody

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if sample := vars(self).pop("_sample", None):
            sample.release()

    def solve(self, wanted: Sequence[tuple[Rerank, Exposure]]) -> list[Solution]:
        """The settings share their rounds, so many take few more than one."""
        caps = {exposure.max_share for _, exposure in wanted}
        before = {cap: self._search(OWN_ORDER, Exposure(max_share=cap, strength=0)) for cap in caps}
        after = [self._search(*pair) for pair in wanted]
        moving = [search for search in after if not search.is_own_order]
        needed = {one.wanted.max_share for one in moving if not one.is_done} | (caps - {None})
        for cap in needed:
            before[cap].is_done = False
        self._run(list(before.values()))
        for search in moving:
            search.before = before[search.wanted.max_share].outcome
        self._run(moving)
        pairs = ((before[one.wanted.max_share], one) for one in after)
        return [Solution(base, base if one.is_own_order else one) for base, one in pairs]

    def quick_settings(self, wanted: Sequence[tuple[Rerank, Exposure]]) -> SettingArrays:
        """For a search over many values of λ. Only a cap or a strength takes rounds, and lists may
        narrow the catalogue."""
        searches = [self._search(*pair) for pair in wanted]
        self._run([search for search in searches if search.wanted.is_learnt])
        return SettingArrays.stack([search.setting() for search in searches])

    def _search(self, rerank: Rerank, exposure: Exposure) -> "_Search":
        plan, how = self._plan, self._plan.rerank.scaling_for(self._plan.probabilities)
        is_measured = how == "mean" or (how == "none" and exposure.is_learnt)
        mean_score, span = self._scores if is_measured else (1.0, 1.0)
        mean_score = mean_score if how == "mean" else 1.0
        error = np.sqrt((1 - self._share) / self._users)
        facts = _Facts(plan, self._popularity, mean_score, span / mean_score, error)
        return _Search(rerank, exposure, facts)

    def _run(self, searches: Sequence["_Search"]) -> None:
        while searches := [search for search in searches if not search.is_done]:
            settings = SettingArrays.stack([search.setting() for search in searches])
            outcome = self._sample.sum(_outcome, (self._plan, settings))
            for number, search in enumerate(searches):
                if outcome:
                    search.learn(outcome.row(number))
                else:  # an arm without users
                    search.is_done = True

    @cached_property
    def _sample(self) -> Blocks["_Sampled"]:
        shared = (self._plan, self._share, self._earlier)
        return self._dataset.blocks.only(*BATCH_FIELDS).derive(_sampled, shared, _Sampled)

    @cached_property
    def _scores(self) -> tuple[float, float]:
        """The mean score of users' best candidates, and the typical fall from best to last."""
        sums = self._sample.only("pools").sum(_score_sums, self._plan.rerank.count)
        mean_score, log_span = sums[:2] / np.maximum(sums[2:], 1)
        return _rounded(abs(mean_score) or 1), _rounded(np.exp(log_span))

    @cached_property
    def _popularity(self) -> Array:
        """(items,) in [0, 1]: the log of the number of users who have each item, in the log or
        among their given candidates."""
        dataset, read = self._dataset, self._plan.read
        given = dataset.table_counts.get(read.tables.get("candidates", "")) if read else None
        counts = given.items.counts(dataset.item_ids).seen if given else dataset.counts.weighted
        counts = counts * self._plan.eligible
        return np.log1p(counts) / np.log1p(max(counts.max(), 1))


class _Facts(NamedTuple):
    """What is the same for every setting on one plan."""

    plan: Plan
    popularity: Array
    mean_score: float
    span: float
    """How far a typical user's relevance falls over their candidates."""
    error: float
    """The relative error of a sum over the sample. 0 if the sample is everybody."""


class _Search:
    """One setting, while its weight and penalties are being found."""

    def __init__(self, rerank: Rerank, wanted: Exposure, facts: _Facts) -> None:
        self._rerank, self.wanted, self._facts, self.plan = rerank, wanted, facts, facts.plan
        self.budget = rerank.budget(self.plan.probabilities)
        self.weight = 0.5 if self.budget else rerank.fixed_weight
        self.before: Outcome | None = None
        self.outcome: Outcome | None = None
        self._round, self._pace, self._last_move, self._last_miss = 0, 0.6, 0.0, 0.0
        self._learning_rounds = _LEARNING_ROUNDS * wanted.is_learnt
        self._spread = SpreadPenalty(self.plan.eligible)
        self._gini = GiniPenalty(self.plan.in_catalogue)
        # Shares in a sample are off by chance, so the aim leaves room for that.
        cap = wanted.max_share or np.inf
        aim = cap * np.clip(1 / (1 + 2.5 * facts.error / np.sqrt(cap)), 0.85, AIM)
        self._cap = CapPenalty(len(self.plan.eligible), aim)
        self.is_own_order = not (self._pull or wanted.strength or rerank.length_discount)
        self.is_done = not (self.budget or wanted.is_learnt or wanted.keeps_spread)

    def copy(self) -> "_Search":
        return deepcopy(self, {id(shared): shared for shared in (self._facts, self.plan)})

    @property
    def _pull(self) -> float:
        """The weight of the terms that draw lists away from the candidates' order."""
        return 1 - self.weight + self._rerank.novelty_weight

    @property
    def _noise(self) -> float:
        """In units of relevance."""
        if self.wanted.max_share:
            return _CAP_NOISE[min(self._round, len(_CAP_NOISE) - 1)]
        return _STRENGTH_NOISE * self.wanted.is_learnt

    def setting(self) -> SettingArrays:
        """A cap and a strength work against relevance, so they are in its units. The other
        penalties work against variety, and so vanish with it."""
        facts, strength = self._facts, self.wanted.strength
        unit = facts.span * max(self.weight, 0.2)
        default = DEFAULT_PENALTY[self.plan.probabilities] * (strength is None)
        penalties = (
            (1 - self.weight) * default * facts.popularity
            + self._pull * self._spread.values
            + unit * (self._cap.values + (strength or 0) * self._gini.values)
        )
        return SettingArrays.of([self._rerank])._replace(
            relevance_weight=np.array([self.weight], float),
            mean_score=np.array([facts.mean_score]),
            noise=np.array([max(unit * self._noise, self._pull * self._spread.noise)]),
            penalties=penalties[None] if penalties.any() else np.empty((1, 0)),
        )

    def learn(self, outcome: Outcome) -> None:
        """Take one step, from the sample's lists under `setting`."""
        self.outcome, left = outcome, self._learning_rounds + _MOST_ROUNDS - self._round
        miss = self._budget_miss(outcome)
        if self._round < self._learning_rounds:
            self._cap.learn(outcome.shares, self._noise, only_up=False)
            self._gini.learn(outcome.shares)
        elif left > 0 and outcome.shares.max() > self._cap.aim * (1 + TOLERANCE):
            self.press_cap(outcome)
        elif left > 0 and abs(miss) < 0.2 and (shortfalls := self._narrowing(outcome)).max() > 0:
            assert self.before
            self._spread.learn(outcome.exposure, self.before.exposure, shortfalls[:2].max())
        elif left <= 0:
            # Few users' loss jumps as λ moves, and may never come close. It must not end above.
            self.is_done, self._pace = miss >= -0.01, 0.1 * 2.0**-left
            miss = min(miss, -0.1)
        else:
            self.is_done = abs(miss) <= 0.01
        if self.budget and not self.is_done:
            self._move_weight(miss)
        self._round += 1

    def press_cap(self, outcome: Outcome) -> None:
        self._cap.learn(outcome.shares, self._noise, only_up=True)

    def spread_ratios(self, after: Outcome, before: Outcome) -> Array:
        """Coverage, equity and top share, after over before. A cap alone limits the top share."""
        own, others = (one.spread(self.plan.in_catalogue) for one in (after, before))
        ratios = np.divide(own, others, out=np.ones(3), where=others > 0)
        return np.r_[ratios[:2], 1] if self.wanted.max_share else ratios

    def _narrowing(self, outcome: Outcome) -> Array:
        """The shortfalls, with room for the sample's error.

        There is none for a figure that re-ranking leaves as it is, such as a pinned item's share.
        The room may be out of reach, so later steps give it up.
        """
        if not (self.before and self.wanted.keeps_spread):
            return np.zeros(3)
        top, ratios = self.before.shares.max(), self.spread_ratios(outcome, self.before)
        room = self._facts.error * np.array([0, 2, 1.5 * np.sqrt((1 - top) / max(top, 1e-9))])
        return _shortfalls(ratios) + room * (ratios != 1) * np.clip(
            3 - self._spread.steps / 4, 0, 1
        )

    def _budget_miss(self, outcome: Outcome) -> float:
        """log(aim / loss): above 0 there is more to spend. 0 where λ can go no further."""
        if not (self.budget and self.before):
            return 0.0
        miss = np.log(0.99 * self.budget / max(outcome.loss_against(self.before), 1e-9))
        return 0.0 if self.weight == (_LEAST_WEIGHT if miss > 0 else _MOST_WEIGHT) else miss

    def _move_weight(self, miss: float) -> None:
        """Loss is roughly a power of (1 - λ) / λ, so this is Newton's method on their logs."""
        if self._last_move:
            slope = (self._last_miss - miss) / self._last_move
            self._pace = np.clip(1 / max(slope, 1e-9), self._pace / 4, min(2 * self._pace, 4))
        move = np.clip(self._pace * miss, -2, 2)
        odds = (1 - self.weight) / self.weight * np.exp(move)
        self.weight = _rounded(np.clip(1 / (1 + odds), _LEAST_WEIGHT, _MOST_WEIGHT))
        self._last_move, self._last_miss = move, miss


def _shortfalls(ratios: Array) -> Array:
    """Above 0 where `spread_ratios` are worse than 1 by more than rounding."""
    return (1 - ratios) * [1, 1, -1] - 1e-12


def _rounded(value: float) -> float:
    """To five digits, so that the order in which an engine adds up blocks changes no list."""
    return float(f"{value:.5g}")


def _users_to_serve(dataset: Dataset) -> int:
    tables = dataset.table_counts
    files = [tables[one.key] for one in dataset.inputs.sources if one.name == "candidates"]
    everyone = dataset.users + max((one.users - one.users_with_history for one in files), default=0)
    return tables["users"].users if "users" in tables else everyone


@dataclass(frozen=True, slots=True)
class _Sampled:
    """One block's users of the sample, with their candidates."""

    batch: UserBatch | None
    pools: list[Pool]


def _sampled(block: Block, shared: tuple[Plan, float, Sequence[Shelf]]) -> _Sampled:
    plan, share, earlier = shared
    users = served_users(block, plan)
    # A key's top bits choose its block. Without the first three, a small sample lies in eight
    # stretches of keys, and so in few blocks.
    users = users[(block.keys[users] << np.uint64(3)) / 2.0**64 <= share]
    if not len(users):
        return _Sampled(None, [])
    batch = batch_after(fill_shelves(block, users, earlier), block, plan, users)
    return _Sampled(batch, list(BatchReranker(plan, batch).first_pools()))


def _score_sums(sampled: _Sampled, count: int) -> Array:
    """The sums of the best scores and of the logs of the falls, and then how many each has."""
    sums = np.zeros(4)
    for pool in sampled.pools:
        if not pool.scaled:
            scores, rows = pool.scores, np.arange(len(pool.users))
            best = scores[np.arange(scores.shape[1]) < np.minimum(pool.sizes, count)[:, None]]
            falls = scores[:, 0] - scores[rows, np.maximum(pool.sizes - 1, 0)]
            sums += best.sum(), np.log(falls[falls > 0]).sum(), len(best), np.sum(falls > 0)
    return sums


def _outcome(sampled: _Sampled, shared: tuple[Plan, SettingArrays]) -> Outcome | None:
    plan, settings = shared
    if not sampled.batch:
        return None
    lists = BatchReranker(plan, sampled.batch).lists(settings, sampled.pools)
    return Outcome.of(lists, len(plan.eligible))
