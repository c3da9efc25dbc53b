"""Sparse links from each item to those that users take soon after it, or together with it.

With n an item's number of users, and c the counts of `pair_counts`, the link from j to i weighs

    c[j, i] (1 + attribute_weight cos(j, i)) / ((n_j + 10)^0.8 (n_i + 10)^popularity_discount).

Paths of two strong links are added. A score is the mean of the links from the user's items, of
which the latest count most, plus `repeat_weight` for an item that the user has liked before.

The few figures of a log by which `graph` and `blend` set themselves.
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
from adaptdiv_spark.models.item_weights import SparseWeightsModel
from adaptdiv_spark.models.links import Links
from adaptdiv_spark.models.pair_counts import Pairing, count_pairs
from adaptdiv_spark.models.recency import Timeline
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

_RECENCIES = (0.5, 2)
_PRIOR_ECHOES = 20


class LogShape(NamedTuple):
    """Sums over the rows that weigh above 0."""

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

    def shares(self, history: Rows, timeline: Timeline) -> sparse.csr_matrix:
        """(users, sources): how much of each row of W the users' scores have."""
        follows = history.values * (1 + timeline.ages / _RECENT_ROWS) ** np.float32(-self.recency)
        if self.recency:
            follows *= timeline.later < LATEST_ROWS
        owners = history.owners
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

    def fit(self, data: TrainingData) -> GraphModel:
        require_feedback(data, "graph")
        return self.model_of(self.fit_links(data), data, LogShape.of(data))

    def fit_links(self, data: TrainingData) -> Links:
        """(items, items), with a mean of 1 for the best link of a row of the log."""
        users, keys = data.counts.weighted, seeded_keys(data)
        caps = link_caps(users, self.neighbours, MAX_LINKS)
        scales = (users + _PRIOR_USERS) ** -self.popularity_discount
        scales *= 1 + 1e-4 * hashing.uniform(keys, 0)  # so that ids do not break ties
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


def link_caps(users: Array, most: int, budget: int) -> Array:
    """(items,) int32: `most` for every item, or past the budget fewer for those with few users."""
    a_user = float(most)
    while (caps := np.minimum(np.ceil(a_user * users), most)).sum() > budget and caps.max() > 1:
        a_user *= 0.75
    return caps.astype(np.int32)


def normalised(found: Links, users: Array) -> Links:
    """Scaled so that the best link of an item is 1, on average over the rows of the log."""
    return found.scaled(users.sum() / max(users @ found.highest(), 1e-20))


def _cosines(found: Links, features: sparse.csr_matrix) -> Array:
    """For each link, the cosine of its items' attribute values, where a rare value weighs more."""
    values = Links.of(features)
    rarity = np.log1p(len(found.lengths) / np.maximum(features.getnnz(axis=0), 1))
    lengths = np.sqrt(features.sign() @ rarity**2)
    values = values._replace(weights=rarity.astype(np.float32)[values.targets])
    cosines = np.zeros(len(found.targets), np.float32)
    if len(values.targets):
        held = np.zeros(features.shape[1], np.float32)
        _products(found, values.scaled(1 / np.maximum(lengths, 1e-20)), held, cosines)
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
