"""Sparse links from each item to those that users take soon after it, or together with it.

With n an item's number of users, and c the counts of `count_pairs`, the link from j to i weighs

    c[j, i] (1 + attribute_weight cos(j, i)) / ((n_j + 10)^0.8 (n_i + 10)^popularity_discount).

Paths of two strong links are added. A score is the mean of the links from the user's items, of
which the latest count most, plus `repeat_weight` for an item that the user has liked before.
Only times order a history: item ids and the input's order decide nothing.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models import links
from adaptdiv_spark.models.feedback import liked, require_feedback, seeded_keys
from adaptdiv_spark.models.interface import Grid, Model, Trainer, TrainingData
from adaptdiv_spark.models.links import Links, RowSum, SparseWeightsModel, add_link, close_row
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

WINDOW = 12
"""A row is paired with this many rows before it, and as many after it."""
TIED_WINDOW = 32
"""The same among rows of one instant, which are taken in an order that hashes decide."""
LONGEST_FULL_HISTORY = 500
"""The pairs of a longer history count for so much less that together they weigh no more."""
_RECENCIES = (0.5, 2)
_PRIOR_ECHOES = 20
MAX_LINKS = 2**24
"""In the model, at 8 bytes each. Twice as many are kept while counts are summed."""
LATEST_ROWS = 64
"""Links are followed from the rows that fewer than this many are later than."""
_DECAY = 0.8
_SOURCE_DISCOUNT = 0.8
_PRIOR_USERS = 10
_PATH_LINKS = 20
_PATH_WEIGHT = 0.3
_RECENT_ROWS = 3
_REPEAT_RECENCY = 0.2


class Timeline(NamedTuple):
    """Each user's rows in order of time: (rows,) int32 each. No times make one instant."""

    order: Array
    """The rows, with each user's latest first."""
    later: Array
    """For each row, how many of the user's rows are later."""
    tied: Array
    """For each row, how many of the user's rows have its time, itself included."""

    @classmethod
    def of(cls, history: Rows, tie_breaks: Array | None = None) -> "Timeline":
        """`tie_breaks` are uint64, and order the rows of one instant."""
        rows = len(history.items)
        timeline = cls(np.arange(rows, dtype=np.int32), *np.empty((2, rows), np.int32))
        times = np.zeros(rows) if history.times is None else np.array(history.times, np.float64)
        ties = np.zeros(rows, np.uint64) if tie_breaks is None else tie_breaks.copy()
        _order(np.array(history.starts), times, ties, timeline)
        return timeline

    @property
    def ages(self) -> Array:
        """float32: the mean number of later rows, over all orders of the rows of an instant."""
        return self.later.astype(np.float32) + (self.tied.astype(np.float32) - 1) / 2


@kernel
def _order(starts: Array, times: Array, ties: Array, timeline: Timeline) -> None:
    """Shell's sort on each user's rows: most have a handful, and NumPy's would sort all as one."""
    order = timeline.order
    for user in range(len(starts) - 1):
        first, last = starts[user], starts[user + 1]
        gap = last - first
        while gap > 1:
            gap = 1 if gap < 16 else gap // 3 | 1
            for row in range(first + gap, last):
                time, tie, moved, place = times[row], ties[row], order[row], row
                while place - gap >= first:
                    up = place - gap
                    if (times[up], ties[up]) >= (time, tie):
                        break
                    times[place], ties[place], order[place] = times[up], ties[up], order[up]
                    place = up
                times[place], ties[place], order[place] = time, tie, moved
        opens = first
        for end in range(first + 1, last + 1):
            if end == last or times[end] != times[opens]:
                for row in order[opens:end]:
                    timeline.later[row], timeline.tied[row] = opens - first, end - opens
                opens = end


class Pairing(NamedTuple):
    item_keys: Array
    """(items,) uint64, mixed with the seed."""
    target_scales: Array
    """(items,) float32: every count towards an item is multiplied by this."""
    caps: Array
    """(items,) int32: how many targets each item keeps, in each block and in each sum."""
    decay: float
    backward_weight: float
    window: int = TIED_WINDOW
    """No row is paired with one that is more places away."""


@dataclass(frozen=True)
class PairCounts:
    counts: Links
    caps: Array
    columns: int

    def __add__(self, other: "PairCounts") -> "PairCounts":
        counts = links.added(self.counts, other.counts, self.caps, self.columns)
        return PairCounts(counts, self.caps, self.columns)

    # A cluster sums large results by ranges of items: see `engine.interface.ByItem`.
    @property
    def end(self) -> int:
        return len(self.caps)

    def between(self, first: int, end: int) -> "PairCounts":
        starts = self.counts.starts[first : end + 1]
        kept = slice(starts[0], starts[-1])
        counts = Links(starts - starts[0], self.counts.targets[kept], self.counts.weights[kept])
        return PairCounts(counts, self.caps[first:end], self.columns)

    @staticmethod
    def joined(parts: list["PairCounts"]) -> "PairCounts":
        columns = zip(*((p.counts.lengths, *p.counts[1:], p.caps) for p in parts), strict=True)
        lengths, targets, weights, caps = map(np.concatenate, columns)
        return PairCounts(Links(starts_of(lengths), targets, weights), caps, parts[0].columns)


class _Ordered(NamedTuple):
    """A block's rows, with each user's latest first."""

    starts: Array
    owners: Array
    items: Array
    half_ages: Array
    """Twice the age, which is whole."""
    tie_weights: Array
    user_weights: Array


def count_pairs(users: Users, pairing: Pairing) -> PairCounts:
    """A pair that is g places apart counts decay^(g - 1), and backwards `backward_weight` of that.

    A pair among n rows of one instant counts the mean of both directions, times √(2 / n).
    """
    likes, items = liked(users.history), len(pairing.caps)
    owners = likes.owners
    timeline = Timeline.of(likes, hashing.mix(users.keys[owners] ^ pairing.item_keys[likes.items]))
    order, either_way = timeline.order, (1 + pairing.backward_weight) / 2
    rows = _Ordered(
        np.array(likes.starts),
        owners,
        likes.items.view(np.uint32)[order],
        (2 * timeline.later + timeline.tied - 1)[order],
        (either_way * np.sqrt(2 / timeline.tied[order])).astype(np.float32),
        (LONGEST_FULL_HISTORY / np.maximum(likes.lengths, LONGEST_FULL_HISTORY)).astype(np.float32),
    )
    cells = (np.arange(len(order)), likes.items[order], likes.starts)
    by_item = sparse.csr_matrix(cells, (likes.users, items)).tocsc()
    firsts = by_item.indptr.astype(np.int64)
    forwards = pairing.decay ** np.maximum(np.arange(8 * WINDOW) / 2 - 1, 0)
    by_gap = np.stack([forwards, pairing.backward_weight * forwards]).astype(np.float32)
    counts = Links.room_for(np.minimum(2 * pairing.window * np.diff(firsts), pairing.caps))
    scales, caps = np.array(pairing.target_scales), np.array(pairing.caps)
    _count(
        rows,
        firsts,
        by_item.data,
        by_gap,
        pairing.window,
        scales,
        caps,
        RowSum.allocate(items),
        counts,
    )
    return PairCounts(counts.trimmed(), caps, items)


@kernel
def _count(
    rows: _Ordered,
    firsts: Array,
    by_item: Array,
    by_gap: Array,
    window: int,
    scales: Array,
    caps: Array,
    sums: RowSum,
    counts: Links,
) -> None:
    for item, cap in enumerate(caps):
        count = np.uint64(0)
        for row in by_item[firsts[item] : firsts[item + 1]]:
            user, age = rows.owners[row], rows.half_ages[row]
            for backwards in range(2):
                room = rows.starts[user + 1] - 1 - row if backwards else row - rows.starts[user]
                for places in range(1, 1 + min(room, window)):
                    other = np.uint64(row + places if backwards else row - places)
                    gap = abs(rows.half_ages[other] - age)
                    if gap and (places > WINDOW or gap >= by_gap.shape[1]):
                        break
                    weight = by_gap[backwards, np.uint64(gap)] if gap else rows.tie_weights[row]
                    target = rows.items[other]
                    weight *= rows.user_weights[user] * scales[target]
                    count = add_link(sums, count, target, weight)
        close_row(sums, count, cap, counts, item)


class LogShape(NamedTuple):
    """The figures by which `graph` and `blend` set themselves, over rows that weigh above 0."""

    rows: int
    users: int
    log_weights: float
    ordered_users: int
    """Those whose rows have more than one time."""
    echoes: int
    """How often two users of a block step from the same item to the same item."""
    shuffled_echoes: int
    """The same with every history shuffled."""

    @classmethod
    def of(cls, data: TrainingData) -> "LogShape":
        return data.sum(_shape_of, seeded_keys(data))

    @property
    def typical_weight(self) -> float:
        return float(np.exp(self.log_weights / self.rows))

    @property
    def recency(self) -> float:
        """The more the order of a history tells, the more its latest rows should count."""
        ratio = (self.echoes + _PRIOR_ECHOES) / (self.shuffled_echoes + _PRIOR_ECHOES)
        return float(np.clip(np.log2(ratio), *_RECENCIES))


def _shape_of(users: Users, item_keys: Array) -> LogShape:
    likes, ordered, echoes = liked(users.history), 0, [0, 0]
    if likes.times is not None:
        owners = likes.owners
        differs = likes.times != likes.times[likes.starts[owners]]
        ordered = int(np.count_nonzero(np.bincount(owners, differs)))
        draws = hashing.mix(users.keys[owners] ^ item_keys[likes.items])
        untimed = Rows(likes.starts, likes.items, likes.values, likes.positive)
        orders = (Timeline.of(rows, draws).order for rows in (likes, untimed))
        echoes = [_echoes(likes.items[order], owners) for order in orders]
    learners, logs = np.count_nonzero(likes.lengths), np.log(likes.values).sum(dtype=np.float64)
    return LogShape(len(likes.items), int(learners), float(logs), ordered, *echoes)


def _echoes(items: Array, owners: Array) -> int:
    steps = (items[1:].astype(np.int64) << 32 | items[:-1])[owners[1:] == owners[:-1]]
    counts = np.unique(steps, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


@dataclass(frozen=True)
class GraphModel(SparseWeightsModel):
    """W has a row of links for each item, and then for each item a row that links it to itself."""

    typical_weight: float
    recency: float
    repeat_weight: float

    @property
    def sources(self) -> int:
        return 2 * len(self.known)

    def encode(self, users: Users) -> sparse.csr_matrix:
        history = self.counted(users.history)
        return self.shares(history, Timeline.of(history))

    def counted(self, history: Rows) -> Rows:
        """The rows of known items that weigh something, with their weights `softened`."""
        history = history.where((history.values != 0) & self.known.take(history.items))
        return softened(history, self.typical_weight)

    def following(self, history: Rows, timeline: Timeline) -> Array:
        """(rows,): how much the links from each row count."""
        follows = history.values * (1 + timeline.ages / _RECENT_ROWS) ** np.float32(-self.recency)
        return follows * (timeline.later < LATEST_ROWS) if self.recency else follows

    def shares(self, history: Rows, timeline: Timeline) -> sparse.csr_matrix:
        """(users, sources): how much of each row of W the users' scores have."""
        follows, owners = self.following(history, timeline), history.owners
        follows /= np.bincount(owners, np.abs(follows))[owners] + 1e-30
        again = self.repeat_weight * history.values * history.positive
        again *= (1 + timeline.later.astype(np.float32)) ** (
            -_REPEAT_RECENCY * min(self.recency, 1)
        )
        sources = np.stack([history.items, history.items + len(self.known)], axis=1)
        cells = (np.stack([follows, again], axis=1).ravel(), sources.ravel(), 2 * history.starts)
        shares = sparse.csr_matrix(cells, (history.users, self.sources))
        shares.eliminate_zeros()
        return shares

    def items_of(self, sources: Array) -> Array:
        return sources % len(self.known)


class Graph(Trainer):
    """Links from each item to those that users take soon after it, or together with it."""

    model_type: ClassVar[type[Model]] = GraphModel
    scores_from_history: ClassVar[bool] = True
    grid: ClassVar[list[Grid]] = [{"recency": [0.5, 2]}]

    neighbours: int = Field(200, ge=1, le=2000)
    """The most links that an item keeps. In a large catalogue, rare items keep fewer."""
    recency: float | None = Field(None, ge=0, le=8)
    """A row with n later rows counts (1 + n / 3) to the power of minus this. 0 ignores age. By
    default it is from 0.5 to 2, by how much the order of the log's histories tells."""
    backward_weight: float = Field(0.25, ge=0)
    """What a link back to an earlier item counts, where a link to a later one counts 1."""
    popularity_discount: float = Field(0.3, ge=0, le=1)
    """Links to an item are divided by its number of users, to this power."""
    attribute_weight: float = Field(1.5, ge=0, le=100)
    """A link between items with the same attribute values counts this much more."""
    repeat_weight: float = Field(0.4, ge=0, le=100)
    """What an item scores for the user's own positive rows, where `exclude` lets it be served."""

    def model_bytes(self, data: TrainingData) -> int:
        users = data.counts.weighted
        return 8 * int(np.minimum(link_caps(users, self.neighbours, MAX_LINKS), users).sum())

    def fit(self, data: TrainingData) -> GraphModel:
        require_feedback(data, "graph")
        return self.model_of(self.fit_links(data), data, LogShape.of(data))

    def fit_links(self, data: TrainingData) -> Links:
        """(items, items), with a mean of 1 for the best link of a row of the log."""
        users, keys = data.counts.weighted, seeded_keys(data)
        caps = link_caps(users, self.neighbours, MAX_LINKS)
        scales = (users + _PRIOR_USERS) ** -self.popularity_discount
        scales *= tie_breaking_scales(keys)
        summed_caps = link_caps(users, 4 * self.neighbours, 2 * MAX_LINKS)
        pairing = Pairing(
            keys, scales.astype(np.float32), summed_caps, _DECAY, self.backward_weight
        )
        direct = data.sum(count_pairs, pairing).counts
        direct = direct.scaled((users + _PRIOR_USERS) ** -_SOURCE_DISCOUNT)
        if self.attribute_weight:
            direct.weights[:] *= 1 + self.attribute_weight * _cosines(direct, data.features())

        strong = links.strongest(direct, np.minimum(caps, _PATH_LINKS))
        paths = links.product(strong, strong, data.items, caps)
        paths = paths.scaled(_PATH_WEIGHT * direct.highest() / np.maximum(paths.highest(), 1e-20))
        return normalised(links.added(direct, paths, caps), users)

    def model_of(self, found: Links, data: TrainingData, shape: LogShape) -> GraphModel:
        return GraphModel(
            data.counts.weighted > 0,
            starts_of(np.concatenate([found.lengths, np.ones(data.items, np.int64)])),
            np.concatenate([found.targets, np.arange(data.items, dtype=np.uint32)]),
            np.concatenate([found.weights, np.ones(data.items, np.float32)]),
            shape.typical_weight,
            shape.recency if self.recency is None else self.recency,
            self.repeat_weight,
        )


def softened(history: Rows, typical_weight: float) -> Rows:
    """Weights on a logarithmic scale where the typical one is 1, so that no row rules a history."""
    sizes = np.log1p(np.abs(history.values) / typical_weight) / np.float32(np.log(2))
    return history.with_values(np.copysign(sizes, history.values))


def tie_breaking_scales(keys: Array) -> Array:
    """Just above 1, so that hashes and not ids decide which of equal links an item keeps."""
    return 1 + 1e-4 * hashing.uniform(keys, 0)


def link_caps(users: Array, most: int, budget: int) -> Array:
    """(items,) int32: `most` for every item, or past the budget fewer for those with few users."""
    a_user = float(most)
    while (caps := np.minimum(np.ceil(a_user * users), most)).sum() > budget and caps.max() > 1:
        a_user *= 0.75
    return caps.astype(np.int32)


def normalised(found: Links, users: Array) -> Links:
    """Scaled so that the best link of an item is 1, on average over the rows of the log."""
    return found.scaled(users.sum() / max(users @ found.highest(), 1e-20))


def rarity_vectors(holds: sparse.csr_matrix) -> Links:
    """Each item's attribute values as a unit vector, in which a rare value weighs more."""
    values = Links.of(holds)
    rarity = np.log1p(holds.shape[0] / np.maximum(holds.getnnz(axis=0), 1))
    lengths = np.sqrt(holds.sign() @ rarity**2)
    values = values._replace(weights=rarity.astype(np.float32)[values.targets])
    return values.scaled(1 / np.maximum(lengths, 1e-20))


def _cosines(found: Links, features: sparse.csr_matrix) -> Array:
    """For each link, the cosine of its items' attribute values."""
    cosines = np.zeros(len(found.targets), np.float32)
    if features.nnz:
        _products(found, rarity_vectors(features), np.zeros(features.shape[1], np.float32), cosines)
    return cosines


@kernel
def _products(found: Links, values: Links, held: Array, products: Array) -> None:
    for item in range(len(found.starts) - 1):
        for entry in range(values.starts[item], values.starts[item + 1]):
            held[values.targets[entry]] = values.weights[entry]
        for link in range(found.starts[item], found.starts[item + 1]):
            target, total = np.intp(found.targets[link]), np.float32(0)
            for other in range(
                np.uint64(values.starts[target]), np.uint64(values.starts[target + 1])
            ):
                total += held[values.targets[other]] * values.weights[other]
            products[link] = total
        for entry in range(values.starts[item], values.starts[item + 1]):
            held[values.targets[entry]] = 0
