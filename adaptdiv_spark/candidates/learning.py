"""How `ranked` learns from the log's own recent past.

The log is cut, candidates are made from the rows before the cut, and they are labelled by the rows
after it. These examples stay in their blocks. Newton's method on the logistic loss needs only sums.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import linalg, sparse
from scipy.special import expit

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.features import Features
from adaptdiv_spark.candidates.ranker import RankedSource, Ranker, starting_log_odds
from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block, users_of
from adaptdiv_spark.dataset.dataset import Dataset, KeptValues
from adaptdiv_spark.dataset.splitting import Cut, TrainingPart, choose_cut, cut_block
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.hashing import mix, uniform
from adaptdiv_spark.models.blend import Blend, BlendModel, sampled_share
from adaptdiv_spark.models.feedback import Subset, bounded
from adaptdiv_spark.models.interface import TrainingData
from adaptdiv_spark.models.ranked import KNOTS, Ranked, RankedModel
from adaptdiv_spark.models.trending import FadedCounts, Pace, Trends
from adaptdiv_spark.users.grouping import Part, empty_part
from adaptdiv_spark.users.history import SECONDS_A_DAY, Users
from adaptdiv_spark.users.rows import Rows

Names = pa.StringArray | None

SAMPLE_USERS = 20_000
CANDIDATES = 100
_CUTS_IN_TIME = 4
"""A single cut would teach the fortunes of the few items that were then in the news."""
_STALE_SHARE = 0.2
"""The first stage is trained again for a cut if it has hardly seen this share of what trends."""
_NEGATIVES = 150_000
"""About so many are kept of each kind, and each stands for those that are left out."""
_SLOPE_PENALTY = 3.0
_BEND_PENALTY = 100.0
_MOST_STEPS = 10
_SMALLEST_GAIN = 0.5
"""Newton's method stops when a step promises less log-likelihood than this."""
_ROWS_AT_ONCE = 2**11


def learn(dataset: Dataset, config: Config, trainer: Ranked, pace: Pace) -> RankedModel:
    """The blocks must hold their log."""
    logs = dataset.blocks.only("keys", "log", "segments")
    cuts = _cuts(dataset, config, trainer, pace)
    paces = [pace._replace(now=cut.instant) if cut.instant and pace.now else Pace() for cut in cuts]
    counted = logs.sum(_count_before, (cuts, paces, dataset.item_ids, dataset.segment_names))
    numbers = np.arange(dataset.items, dtype=np.int32)
    stages, lessons = _FirstStages(dataset, logs, trainer.first_stage), []
    for cut, own_pace, (sums, users) in zip(cuts, paces, counted, strict=True):
        trends = Trends.of(sums, own_pace)
        if users and (stage := stages.before(cut, trends)):
            placed, attributes = PlacedModel(stage, numbers, numbers), dataset.attribute_values
            ranker = Ranker.of(placed, trends, attributes, dataset.in_catalogue, trainer.sources)
            lessons.append((cut, ranker))

    model = RankedModel.untrained(stages.going_on(stages.latest, dataset, 3))
    if not lessons:
        return model
    users = sum(users for _, users in counted)
    sample = _Sample(min(SAMPLE_USERS / users, 1), _NEGATIVES / min(users, SAMPLE_USERS))
    examples = logs.derive(
        _examples_of,
        (lessons, sample, dataset.item_ids, dataset.item_keys, dataset.segment_names),
        _Examples,
    )
    features, effects = _fitted(examples)
    examples.release()
    return replace(model, features=features, effects=effects, half_life=pace.half_life)


def _cuts(dataset: Dataset, config: Config, trainer: Ranked, pace: Pace) -> list[Cut]:
    """The earliest first. Where few users return, a cut of each user's rows joins those in time."""
    cut, days = choose_cut(dataset.blocks, config, trainer.horizon_days), None
    cut = cut._replace(keep_log=True)
    by_user = [] if cut.method == "time" else [cut]
    if by_user and config.split.method in (None, "file"):
        by_user = [cut._replace(share=SHARE or cut.share)]
        # The training part of a split by user ends at no one instant, so it has no trends.
        if pace.now and not (
            isinstance(dataset, TrainingPart) and dataset.cut.method == "user_time"
        ):
            split = config.split.model_copy(update={"method": "time"})
            cut = choose_cut(dataset.blocks, config.model_copy(update={"split": split}))
    if not (cut.instant and (days := cut.days)):
        return by_user or [cut]
    instants = cut.instant - days * SECONDS_A_DAY * np.arange(_CUTS_IN_TIME)[::-1]
    return [
        cut._replace(instant=at, until=at + days * SECONDS_A_DAY, keep_log=True) for at in instants
    ] + by_user


SHARE = 0.0


def _part(block: Block, rows: Array, cut: Cut) -> Block:
    """Some rows of the block's log, cut."""
    log, nothing = Part(block.log.item_ids, block.log.rows.where(rows)), empty_part(len(block.keys))
    return cut_block(Block(None, block.keys, log, nothing, nothing, nothing, None), cut)


def _labelled_part(block: Block, cut: Cut, share: float) -> tuple[Block, Array]:
    """The cut rows of a sample of users, and those of the users who have rows on both sides."""
    log, wanted = block.log.rows, uniform(mix(block.keys, cut.seed), int(cut.instant or 0)) < share
    if cut.instant:
        wanted &= log.where(log.positive & (log.times >= cut.instant)).lengths > 0
    part = _part(block, wanted.repeat(log.lengths), cut)
    return part, np.flatnonzero(part.history.rows.lengths * part.test.rows.lengths)


def faded_counts(
    history: Part, block: Block, item_ids: pa.StringArray, pace: Pace, segments: Names
) -> FadedCounts:
    """Of histories of the block's users."""
    numbers, shape = (
        segments and block.segment_numbers(segments),
        (len(segments or ()), len(item_ids)),
    )
    return FadedCounts.of(history.numbered_as(item_ids), numbers if segments else None, pace, shape)


def _count_before(
    block: Block, shared: tuple[list[Cut], list[Pace], pa.StringArray, Names]
) -> tuple[tuple[FadedCounts, int], ...]:
    """For each cut, the counts before it and the number of users that it can label."""
    (cuts, paces, item_ids, names), found = shared, []
    for cut, pace in zip(cuts, paces, strict=True):
        part, users = _labelled_part(block, cut, 1)
        if cut.instant:
            part = _part(block, block.log.rows.positive, cut)
        found.append((faded_counts(part.history, block, item_ids, pace, names), len(users)))
    return tuple(found)


@dataclass(frozen=True, slots=True)
class _Before:
    value: Users


class _FirstStages:
    """The first stage as it would have been at each cut. Each goes on from the one before."""

    def __init__(self, dataset: Dataset, logs: Blocks[Block], trainer: Blend) -> None:
        self._dataset, self._logs, self._trainer = dataset, logs, trainer
        self._seen = np.zeros(dataset.items)
        self.latest: BlendModel | None = None

    def before(self, cut: Cut, trends: Trends) -> BlendModel | None:
        """None where no row before the cut weighs anything."""
        dataset, trending, seen = self._dataset, trends.counts[0], trends.counts[-1]
        is_stale = trending[2 * self._seen < seen].sum() > _STALE_SHARE * trending.sum()
        if self.latest and cut.instant and not is_stale:
            return self.latest
        shared = (cut, sampled_share(dataset), dataset.item_ids)
        histories = Subset(dataset, KeptValues(self._logs.derive(_before, shared, _Before)))
        # A cut of each user's rows holds out rows that the stages before it have learnt from.
        earlier = self.latest if cut.instant else None
        stage = None
        if histories.counts.weighted.any():
            self.latest = stage = self.going_on(earlier, histories, 5)
            self._seen = seen
        histories.release()
        return stage

    def going_on(self, earlier: BlendModel | None, data: TrainingData, fewer: int) -> BlendModel:
        """From an earlier stage, ALS needs `fewer` times fewer iterations."""
        iterations = -(-self._trainer.iterations // (fewer if earlier else 2))
        return self._trainer.fit_after(earlier, data, iterations)


def _before(block: Block, shared: tuple[Cut, float, pa.StringArray]) -> _Before:
    cut, share, item_ids = shared
    rows = (uniform(block.keys, cut.seed) < share).repeat(block.log.rows.lengths)
    users = users_of(_part(block, rows, cut), item_ids)
    return _Before(Users(users.keys, bounded(users.history)))


class _Sample(NamedTuple):
    share: float
    """Of the users that can be labelled."""
    negatives: float
    """How many to keep for a user."""


class _Batch(NamedTuple):
    """Labelled candidates of one kind."""

    features: Features
    starting_log_odds: Array
    labels: Array
    weights: Array


@dataclass(frozen=True, slots=True)
class _Examples:
    kinds: tuple[list[_Batch], list[_Batch]]
    """Of new items, and of repeats."""


def _examples_of(
    block: Block, shared: tuple[list[tuple[Cut, Ranker]], _Sample, pa.StringArray, Array, Names]
) -> _Examples:
    (lessons, sample, item_ids, item_keys, names), examples = shared, _Examples(([], []))
    for cut, ranker in lessons:
        part, users = _labelled_part(block, cut, sample.share)
        log, later = (rows.numbered_as(item_ids).take(users) for rows in (part.log, part.test))
        segments = block.segment_numbers(names)[users] if names else None
        source = RankedSource(ranker, users_of(part, item_ids).take(users), log, segments)
        served = np.flatnonzero(source.serves)
        for some in np.array_split(served, len(served) // 512 + 1) if len(served) else []:
            profiles, taken = source.profiles(some), later.take(some)
            # As in nDCG, a user who takes many items counts little more than one who takes one.
            weights = (
                np.cumsum(1 / np.log2(np.arange(2, 12)))[np.minimum(taken.lengths, 10) - 1]
                ** -POWER
            )
            keys = block.keys[users[some]]
            candidates = source.candidates(some, Rows.empty(len(some)), CANDIDATES, None)
            for repeats, rows in enumerate(candidates):
                labels = _holds(taken, rows, len(item_ids))
                chances = np.where(labels, 1, _chances(rows, bool(repeats), sample.negatives))
                kept = uniform(keys[rows.owners], item_keys[rows.items]) < chances
                if kept.any():
                    described = profiles.describe(rows.where(kept), bool(repeats))
                    columns = (labels[kept], (weights[rows.owners] / chances)[kept])
                    features, start = (
                        described.features(ranker.facts),
                        starting_log_odds(described.scores),
                    )
                    examples.kinds[repeats].append(_Batch(features, start, *columns))
    return examples


POWER = 1.0


def _holds(taken: Rows, rows: Rows, items: int) -> Array:
    """(rows,) bool: whether the row's user has its item in `taken`."""
    cells, wanted = (one.owners.astype(np.int64) * items + one.items for one in (taken, rows))
    return cells.take(np.searchsorted(cells, wanted), mode="clip") == wanted


def _chances(rows: Rows, repeats: bool, negatives: float) -> Array:
    """Of keeping each candidate that was not taken. A source's first ones teach the most."""
    if repeats:
        return np.minimum(negatives / 2 / rows.lengths[rows.owners], 1)
    return np.minimum(negatives / 4 / (rows.values + 8), 1)


def _fitted(examples: Blocks[_Examples]) -> tuple[list[str], Array]:
    """The features' names, and their (kinds, features, knots) effects."""
    names = sorted(examples.sum(_names, None))
    penalty = _penalty(names)
    effects = np.zeros((2, len(penalty)))
    steps, losses, moving = np.zeros_like(effects), [np.inf] * 2, [0, 1]
    usual = np.zeros_like(effects)
    for _ in range(_MOST_STEPS if names else 0):
        tried = {kind: effects[kind] + steps[kind] for kind in moving}
        sums = examples.sum(_derivatives, (names, tried))
        for kind, (loss, gradient, hessian) in sums.items():
            if (loss := loss + tried[kind] @ penalty @ tried[kind] / 2) > losses[kind]:
                steps[kind] /= 3
                continue
            effects[kind], losses[kind], usual[kind] = tried[kind], loss, hessian[1]
            gradient = gradient + penalty @ effects[kind]
            steps[kind] = -linalg.solve(hessian + penalty, gradient, assume_a="pos")
            if -steps[kind] @ gradient / 2 < _SMALLEST_GAIN:
                effects[kind] += steps[kind]
                moving.remove(kind)
        if not moving:
            break
    print("passes", _ + 1, losses) if DEBUG else None
    effects, usual = (one.reshape(2, len(names), KNOTS + 1) for one in (effects, usual))
    # Effects are told from a usual candidate's, so one that is missing later moves no probability.
    means = (effects * usual).sum(axis=2) / (usual.sum(axis=2) + 1e-30)
    means[:, :1] -= means.sum(axis=1, keepdims=True)
    return names, (effects - means[:, :, None]).astype(np.float32)


DEBUG = False
DROP = ()


def _names(examples: _Examples, _: None) -> dict[str, None]:
    return {
        name: None
        for kind in examples.kinds
        for batch in kind
        for name in batch.features
        if not any(d in name for d in DROP)
    }


def _penalty(names: list[str]) -> Array:
    """A Gaussian prior that effects are flat and smooth. It rules where there are few examples."""
    knots = np.eye(KNOTS + 1)[1:]
    slopes, bends = np.diff(knots, 1, axis=0), np.diff(knots, 2, axis=0)
    one = _SLOPE_PENALTY * slopes.T @ slopes + _BEND_PENALTY * bends.T @ bends
    return np.kron(np.eye(len(names)), one + 0.05 * np.eye(KNOTS + 1))


def _derivatives(
    examples: _Examples, shared: tuple[list[str], dict[int, Array]]
) -> dict[int, tuple[float, Array, Array]]:
    """By kind, the logistic loss under these effects, its gradient and its Hessian."""
    (names, tried), found = shared, {}
    for kind, effects in tried.items():
        loss, gradient, hessian = 0.0, np.zeros(len(effects)), np.zeros((len(effects),) * 2)
        for batch in examples.kinds[kind]:
            design = _design(batch, names)
            log_odds = batch.starting_log_odds + design @ effects
            chances = expit(log_odds)
            loss += batch.weights @ (np.logaddexp(0, log_odds) - batch.labels * log_odds)
            gradient += (batch.weights * (chances - batch.labels)) @ design
            scaled = design.toarray()
            scaled *= np.sqrt(batch.weights * chances * (1 - chances), dtype=np.float32)[:, None]
            hessian += scaled.T @ scaled
        found[kind] = (loss, gradient, hessian)
    return found


def _design(batch: _Batch, names: list[str]) -> sparse.csr_matrix:
    """(examples, features x knots): a value is shared between the two knots around it."""
    missing = np.zeros(len(batch.labels), np.float32)
    places = np.stack([batch.features.get(name, missing) for name in names], axis=1)
    knots = np.minimum(places.astype(np.int32), KNOTS - 1)
    shares = places - knots.astype(np.float32)
    knots += np.arange(len(names), dtype=np.int32) * (KNOTS + 1)
    cells = (np.hstack([1 - shares, shares]).ravel(), np.hstack([knots, knots + 1]).ravel())
    starts = np.arange(len(places) + 1) * 2 * len(names)
    return sparse.csr_matrix((*cells, starts), (len(places), len(names) * (KNOTS + 1)))
