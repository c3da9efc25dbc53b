"""How `ranked` learns from the log's own recent past.

The log is cut, candidates are made from the rows before the cut, and they are labelled by the rows
after it. These examples stay in their blocks. Newton's method on the logistic loss needs only sums.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.features import Features, rows_of
from adaptdiv_spark.candidates.ranker import KINDS, REPEAT, RankedSource, Ranker, starting_log_odds
from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block, users_of
from adaptdiv_spark.dataset.dataset import Dataset, Held, KeptValues
from adaptdiv_spark.dataset.splitting import Cut, TrainingPart, choose_cut, cut_block
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.hashing import mix, uniform
from adaptdiv_spark.models.blend import sampled_share
from adaptdiv_spark.models.feedback import Subset, bounded
from adaptdiv_spark.models.ranked import KNOTS, Ranked, RankedModel
from adaptdiv_spark.models.trending import FadedCounts, Pace, Trends
from adaptdiv_spark.users.grouping import Part, empty_part
from adaptdiv_spark.users.history import SECONDS_A_DAY, Users
from adaptdiv_spark.users.rows import Rows

SAMPLE_USERS = 20_000
_CANDIDATES = 100
_CUTS_IN_TIME = 3
"""A single cut would teach the fortunes of the few items that were then in the news."""
_LAST_ROW = 1e-4
"""The share of a user's rows that holds out just the last."""
_STALE_SHARE = 0.25
"""The first stage is trained again for a cut if it has hardly seen this share of what trends."""
_ALS_SHARES = {"first": 0.4, "later": 0.1, "last": 0.4}
"""Each first stage goes on from the one before, so it needs only a share of ALS's iterations."""
_NEGATIVES = 80_000
"""About so many are kept of each kind, and each stands for those that are left out."""
_MOST_NEGATIVES_A_USER = 25
_SLOPE_PENALTY, _BEND_PENALTY, _SIZE_PENALTY = 3, 70, 0.05
_MOST_STEPS = 12
_SMALLEST_GAIN = 2
"""Newton's method ends with a step that promises less log-likelihood than this."""
_USERS_AT_ONCE = 512
_IDEAL_DCG = np.cumsum(1 / np.log2(np.arange(2, 12)))


class Numbering(NamedTuple):
    """What a block needs to number its items and segments as the dataset does."""

    item_ids: pa.StringArray
    segments: pa.StringArray

    @classmethod
    def of(cls, dataset: Dataset) -> "Numbering":
        return cls(dataset.item_ids, dataset.segment_names or pa.array([], pa.string()))

    def faded_counts(self, block: Block, pace: Pace) -> FadedCounts:
        history, segments = (
            block.history.numbered_as(self.item_ids),
            block.segment_numbers(self.segments),
        )
        return FadedCounts.of(history, segments, pace, len(self.segments), len(self.item_ids))


def learn(dataset: Dataset, config: Config, trainer: Ranked, pace: Pace) -> RankedModel:
    """The blocks must hold their log."""
    logs, numbering = dataset.blocks.only("keys", "log", "segments"), Numbering.of(dataset)
    assert logs.sum(lambda block, _: len(block.log.rows.items), None), "the log was not kept"
    cuts = _cuts(dataset, config, trainer, pace)
    paces = [pace._replace(now=cut.instant) if cut.instant and pace.now else Pace() for cut in cuts]
    counted = logs.sum(_count_before, (cuts, paces, numbering))
    rankers: list[tuple[Cut, Ranker]] = []
    numbers, stage, seen = np.arange(dataset.items), None, np.zeros(dataset.items)
    for cut, own_pace, (sums, users) in zip(cuts, paces, counted, strict=True):
        if not users:
            continue
        trends = Trends.of(sums, own_pace)
        # A cut of each user's rows holds out some that the stages before it have learnt from.
        earlier = stage if cut.instant else None
        if not earlier or _is_stale(seen, trends):
            stage, seen = _first_stage(dataset, logs, trainer, cut, earlier), trends.counts[-1]
        if stage:
            items = (dataset.attribute_values, dataset.in_catalogue, config.candidates)
            rankers.append((cut, Ranker(PlacedModel(stage, numbers, numbers), trends, *items)))

    model = trainer.fit_after(stage, dataset, _ALS_SHARES["last"] if stage else 1)
    if not rankers:
        return model
    shared = (rankers, sum(users for _, users in counted), numbering, dataset.item_keys)
    examples = logs.derive(_examples_of, shared, Held)
    features, effects = _fitted(KeptValues(examples))
    examples.release()
    return replace(model, features=features, effects=effects, half_life=pace.half_life)


def _cuts(dataset: Dataset, config: Config, trainer: Ranked, pace: Pace) -> list[Cut]:
    """The earliest first. Where few users return, a cut of each user's rows joins those in time."""
    cut = choose_cut(dataset.blocks, config, trainer.horizon_days)._replace(keep_log=True)
    by_user = [] if cut.method == "time" else [cut]
    method = dataset.cut.method if isinstance(dataset, TrainingPart) else config.split.method
    # Under a split by user, rows end at no one instant, and lists are judged on a share of them.
    if cut.method == "user_time" and method != "user_time":
        by_user = [cut._replace(share=_LAST_ROW)]
        if pace.now:
            split = config.split.model_copy(update={"method": "time"})
            cut = choose_cut(dataset.blocks, config.model_copy(update={"split": split}))
    if not (cut.instant and cut.days):
        return by_user or [cut]
    horizon = cut.days * SECONDS_A_DAY
    instants = cut.instant - horizon * np.arange(_CUTS_IN_TIME)[::-1]
    return [
        cut._replace(instant=at, until=at + horizon, keep_log=True) for at in instants
    ] + by_user


def _is_stale(seen: Array, trends: Trends) -> bool:
    """Whether a first stage that saw so many users of each item has missed what is trending."""
    trending, users = trends.counts[0], trends.counts[-1]
    return bool(trending[2 * seen < users].sum() > _STALE_SHARE * trending.sum())


def _cut_of(block: Block, users: Array, cut: Cut) -> Block:
    """The block as it was at the cut, with only the rows of the users that are marked."""
    rows, nothing = block.log.rows, empty_part(len(block.keys))
    log = Part(block.log.item_ids, rows.where(users.repeat(rows.lengths)))
    unread: Any = None
    return cut_block(
        Block(unread, block.keys, log, nothing, nothing, nothing, unread, segments=block.segments),
        cut,
    )


def _labelled(block: Block) -> Array:
    """The users of a cut block who weigh an item before the cut, and like one after it."""
    history = block.history.rows
    return np.flatnonzero(history.where(history.values > 0).lengths * block.test.rows.lengths)


def _count_before(
    block: Block, shared: tuple[list[Cut], list[Pace], Numbering]
) -> tuple[tuple[FadedCounts, int], ...]:
    """For each cut, the counts before it and the number of users that it can label."""
    (cuts, paces, numbering), log = shared, block.log.rows
    likes_any = log.where(log.positive).lengths > 0
    parts = (_cut_of(block, likes_any, cut._replace(keep_log=False)) for cut in cuts)
    return tuple(
        (numbering.faded_counts(part, pace), len(_labelled(part)))
        for part, pace in zip(parts, paces, strict=True)
    )


def _first_stage(
    dataset: Dataset, logs: Blocks[Block], trainer: Ranked, cut: Cut, earlier: RankedModel | None
) -> RankedModel | None:
    """As it would have been at the cut. None where no sampled row before it weighs anything."""
    shared = (cut._replace(keep_log=False), sampled_share(dataset) / 2, dataset.item_ids)
    histories = Subset(dataset, KeptValues(logs.derive(_histories_before, shared, Held)))
    can_learn, share = histories.counts.weighted.any(), _ALS_SHARES["later" if earlier else "first"]
    stage = trainer.fit_after(earlier, histories, share) if can_learn else None
    histories.release()
    return stage


def _histories_before(block: Block, shared: tuple[Cut, float, pa.StringArray]) -> Held[Users]:
    cut, share, item_ids = shared
    users = users_of(_cut_of(block, uniform(block.keys, cut.seed) < share, cut), item_ids)
    users = users.take(np.flatnonzero(users.history.lengths))
    return Held(Users(users.keys, bounded(users.history)))


class _Examples(NamedTuple):
    """Labelled candidates of one kind."""

    kind: int
    features: Features
    starting_log_odds: Array
    labels: Array
    copies: Array
    """How many candidates each stands for."""
    weights: Array


def _examples_of(
    block: Block, shared: tuple[list[tuple[Cut, Ranker]], int, Numbering, Array]
) -> Held[list[_Examples]]:
    """`shared` has the number of users that all cuts together can label."""
    (rankers, users, numbering, item_keys), log = shared, block.log.rows
    negatives = min(_NEGATIVES / min(users, SAMPLE_USERS), _MOST_NEGATIVES_A_USER)
    item_ids, found = numbering.item_ids, list[_Examples]()
    for number, (cut, ranker) in enumerate(rankers):
        sampled = uniform(mix(block.keys, cut.seed), number) < SAMPLE_USERS / users
        if cut.instant and log.times is not None:
            sampled &= log.where(log.positive & (log.times >= cut.instant)).lengths > 0
        part = _cut_of(block, sampled, cut)
        own = _labelled(part)
        before, after = (rows.numbered_as(item_ids).take(own) for rows in (part.log, part.test))
        segments = block.segment_numbers(numbering.segments)[own]
        source = RankedSource(ranker, users_of(part, item_ids).take(own), before, segments)
        served = np.flatnonzero(source.serves)
        for first in range(0, len(served), _USERS_AT_ONCE):
            some = served[first : first + _USERS_AT_ONCE]
            keys = (block.keys[own[some]], item_keys)
            found += _labelled_candidates(source, some, after.take(some), negatives, *keys)
    return Held(found)


def _labelled_candidates(
    source: RankedSource, users: Array, taken: Rows, negatives: float, keys: Array, item_keys: Array
) -> Iterator[_Examples]:
    """All that were taken, and about so many `negatives` for each user and kind."""
    # As in nDCG, a user who takes many items counts little more than one who takes one.
    user_weights = 1 / _IDEAL_DCG.take(taken.lengths - 1, mode="clip")
    kept, columns = [], []
    for kind, rows in enumerate(
        source.candidates(users, Rows.empty(len(users)), _CANDIDATES, None)
    ):
        labels, owners = rows_of(rows, taken) >= 0, rows.owners
        # A source's first candidates teach the most, and so do those of a user who took one.
        shares = 1 / rows.lengths[owners] if kind == REPEAT else 1 / (3 * (rows.values + 8))
        shares *= np.where(rows.where(labels).lengths, 1.5, 0.1 if kind == REPEAT else 0.7)[owners]
        chances = np.where(labels, 1, np.minimum(negatives * shares, 1))
        drawn = uniform(keys[owners], item_keys[rows.items]) < chances
        kept.append(rows.where(drawn))
        columns.append((labels[drawn], 1 / chances[drawn], (user_weights[owners] / chances)[drawn]))
    for kind, described in source.describe(users, kept).items():
        features = described.features(source.ranker.facts)
        yield _Examples(kind, features, starting_log_odds(described.scores), *columns[kind])


def _fitted(examples: KeptValues[list[_Examples]]) -> tuple[list[str], Array]:
    """The features' names, and their (kinds, features, knots) effects."""
    names = sorted(
        {"", *examples.sum(_names, None)}
    )  # the first is the constant, which is always at knot 1
    penalty = _penalty(len(names))
    effects, steps, usual = np.zeros((3, len(KINDS), len(penalty)))
    effects[:, 1] = _shifts(*examples.sum(_tallies, (names, effects)))
    losses = dict.fromkeys(KINDS, np.inf)
    for _ in range(_MOST_STEPS):
        tried = {kind: effects[kind] + steps[kind] for kind in losses}
        for kind, (loss, gradient, hessian) in examples.sum(_derivatives, (names, tried)).items():
            if (loss := loss + tried[kind] @ penalty @ tried[kind] / 2) > losses[kind]:
                steps[kind] /= 3
                continue
            effects[kind], losses[kind], usual[kind] = tried[kind], loss, hessian[1]
            gradient = gradient + penalty @ effects[kind]
            steps[kind] = -np.linalg.solve(hessian + penalty, gradient)
            if -steps[kind] @ gradient / 2 < _SMALLEST_GAIN:
                effects[kind] += steps[kind]
                del losses[kind]
        if not losses:
            break
    # The users' weights leave the probabilities a little low.
    effects[:, 1] += _shifts(*examples.sum(_tallies, (names, effects)).sum(axis=1))
    # An effect is 0 for a usual candidate, so a feature that a later job lacks shifts nothing.
    effects, usual = (one.reshape(len(KINDS), len(names), KNOTS + 1) for one in (effects, usual))
    means = (effects * usual).sum(axis=2) / (usual.sum(axis=2) + 1e-30)
    means[:, 0] -= means.sum(axis=1)
    return names, (effects - means[:, :, None]).astype(np.float32)


def _names(examples: list[_Examples], _: None) -> dict[str, None]:
    return {name: None for own in examples for name in own.features}


def _tallies(examples: list[_Examples], shared: tuple[list[str], Array]) -> Array:
    """(2, kinds): how many candidates these effects expect to be taken, and how many were."""
    (names, effects), counts = shared, np.zeros((2, len(KINDS)))
    for own in examples:
        chances = _chances(own.starting_log_odds + _design(own, names) @ effects[own.kind])
        counts[:, own.kind] += [chances, own.labels] @ own.copies
    return counts


def _shifts(expected: Array, taken: Array) -> Array:
    """About what the log odds lack for the two to agree."""
    return np.log((taken + 0.5) / (expected + 0.5))


def _penalty(features: int) -> Array:
    """A Gaussian prior that effects are flat and smooth. It rules where there are few examples."""
    knots = np.eye(KNOTS + 1)
    slopes, bends = (np.diff(knots[1:], order, axis=0) for order in (1, 2))
    one = _SLOPE_PENALTY * slopes.T @ slopes + _BEND_PENALTY * bends.T @ bends
    return np.kron(np.eye(features), one + _SIZE_PENALTY * knots)


def _derivatives(
    examples: list[_Examples], shared: tuple[list[str], dict[int, Array]]
) -> dict[int, tuple[float, Array, Array]]:
    """By kind, the logistic loss under these effects, its gradient and its Hessian."""
    (names, tried), found = shared, {}
    for kind, effects in tried.items():
        loss, gradient, hessian = 0.0, np.zeros(len(effects)), np.zeros((len(effects),) * 2)
        for own in (own for own in examples if own.kind == kind):
            design = _design(own, names)
            log_odds = own.starting_log_odds + design @ effects
            chances, scaled = _chances(log_odds), design.toarray()
            loss += own.weights @ (np.logaddexp(0, log_odds) - own.labels * log_odds)
            gradient += (own.weights * (chances - own.labels)) @ design
            scaled *= np.sqrt(own.weights * chances * (1 - chances)).astype(np.float32)[:, None]
            hessian += scaled.T @ scaled
        found[kind] = (loss, gradient, hessian)
    return found


def _chances(log_odds: Array) -> Array:
    return (1 + np.tanh(log_odds / 2, dtype=np.float64)) / 2


def _design(examples: _Examples, names: list[str]) -> sparse.csr_matrix:
    """(examples, features x knots): a value is shared between the two knots around it."""
    missing = np.zeros(len(examples.labels), np.float32)
    places = np.stack([examples.features.get(name, missing) for name in names], axis=1)
    knots = np.minimum(places.astype(np.int32), KNOTS - 1)
    shares = places - knots.astype(np.float32)
    knots += np.arange(len(names), dtype=np.int32) * (KNOTS + 1)
    cells = (np.hstack([1 - shares, shares]).ravel(), np.hstack([knots, knots + 1]).ravel())
    starts = np.arange(len(places) + 1) * 2 * len(names)
    return sparse.csr_matrix((*cells, starts), (len(places), len(names) * (KNOTS + 1)))
