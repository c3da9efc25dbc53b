"""The default model: the score of `graph`, plus that of ALS.

The graph knows what follows what, and ALS the broad tastes that few pairs show. A user's ALS scores
are scaled to a fixed length over the catalogue, so that both terms weigh alike for every user.
Where the log has no order in time, EASE on the commonest items joins the graph's links.
"""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.hashing import uniform
from adaptdiv_spark.models import ease, links
from adaptdiv_spark.models.als import Als, AlsModel, ItemFactorsModel
from adaptdiv_spark.models.feedback import Subset, renumbering, require_feedback
from adaptdiv_spark.models.graph import Graph, GraphModel, LogShape, Timeline, normalised, softened
from adaptdiv_spark.models.interface import ALL, Grid, Items, Model, Parts, TrainingData
from adaptdiv_spark.models.links import Links
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

MAX_FACTORS = 2**27
"""Over all items, at 4 bytes each."""
_CONFIDENCE_A_USER = 200
_PRIOR_USERS = 20
_ALPHAS = (2, 20)
_PENALTIES = (0.08, 0.22)
"""`regularization` over `alpha`, at each end of those."""
_ROWS_AN_ITEM = 500
_FEWEST_ROWS = 2_000_000
_EASE_REGULARIZATION = 300
_EASE_SHARE = 0.85


@dataclass(frozen=True)
class Encoded:
    vectors: Array
    shares: sparse.csr_matrix
    linked: Array
    """(users,) bool: whether the history links to any other item."""

    def __getitem__(self, rows: Array | slice) -> "Encoded":
        return Encoded(self.vectors[rows], self.shares[rows], self.linked[rows])


@dataclass(frozen=True)
class BlendModel(GraphModel):
    shapes: ClassVar[dict[str, str]] = ItemFactorsModel.shapes

    item_factors: Array
    strengths: Array
    regularization: float
    alpha: float
    als_weight: float

    @property
    def als(self) -> AlsModel:
        return AlsModel(*(getattr(self, field.name) for field in fields(AlsModel)))

    def encode(self, users: Users) -> Encoded:
        history = self.counted(users.history)
        timeline = Timeline.of(history)
        vectors = self.als.encode(Users(users.keys, self._faded(history, timeline)))
        # The factors of items that link to no others are what is left of a random start.
        linked = self._links_out(history)
        vectors = vectors * (self._scales(vectors) * linked[:, None])
        return Encoded(vectors, self.shares(history, timeline), linked)

    def offers_only_links(self, encoded: Encoded) -> Array:
        return ~encoded.linked

    def score(self, encoded: Encoded, items: Items = ALL) -> Array:
        scores = self.als.score(encoded.vectors, items)
        self.add_links(scores, encoded.shares, items)
        return scores

    def parts(self, encoded: Encoded) -> Parts:
        return Parts(encoded.vectors, super().parts(encoded.shares).extras)

    def vectors(self) -> Array:
        return self.item_factors

    def contributions(self, user: Users, items: Array) -> Array:
        history = self.counted(user.history)
        timeline = Timeline.of(history)
        faded = Users(user.keys, self._faded(history, timeline))
        shares = self.link_contributions(self.shares(history, timeline), user.history, items)
        by_factors = self.als.contributions(faded, items) * self._scales(self.als.encode(faded))
        shares[:, np.searchsorted(user.history.items, history.items)] += by_factors
        return shares

    def _links_out(self, history: Rows) -> Array:
        """(users,) bool: whether any of their items links to an item that they do not have."""
        reach = self.starts[1:].take(history.items) - self.starts.take(history.items)
        found = history.where(reach >= history.lengths.repeat(history.lengths)).lengths > 0
        unsure, items = np.flatnonzero(~found), len(self.known)
        own = history.take(unsure).pattern(items)
        starts, targets, _ = links.product(Links.of(own), self.links, items)
        reached = sparse.csr_matrix((np.ones(len(targets)), targets, starts), own.shape)
        found[unsure] = (reached + own).getnnz(axis=1) > own.getnnz(axis=1)
        return found

    def _faded(self, history: Rows, timeline: Timeline) -> Rows:
        """Tastes last longer than the next step does, so weights fade more slowly for ALS."""
        fading = (1 + timeline.later.astype(np.float32)) ** (-self.recency / 2)
        return history.with_values(history.values * fading)

    def _scales(self, vectors: Array) -> Array:
        return self.als_weight / np.sqrt(vectors**2 @ self.strengths + 1e-30)[:, None]


class Blend(Graph):
    """`graph` and ALS together, with EASE where the log has no times."""

    model_type: ClassVar[type[Model]] = BlendModel
    grid: ClassVar[list[Grid]] = [{"als_weight": [2, 3.5, 7]}, {"recency": [0.5, 2]}]

    als_weight: float = Field(3.5, ge=0, le=1000)
    """The length of a user's ALS scores over all items, where an item's best link is about 1."""
    factors: int = Field(64, ge=1, le=512)
    """The most factors of ALS. A catalogue gets no more than fit in 512 MB."""
    iterations: int = Field(10, ge=1)
    """The passes of ALS over the log."""
    ease_items: int = Field(1500, ge=0, le=5000)
    """Where no history has two times, EASE links this many of the commonest items."""

    def model_bytes(self, data: TrainingData) -> int:
        return super().model_bytes(data) + 4 * data.items * self._factors(data)

    def fit(self, data: TrainingData) -> BlendModel:
        return self.fit_after(None, data, self.iterations)

    def fit_after(
        self, earlier: BlendModel | None, data: TrainingData, iterations: int
    ) -> BlendModel:
        """ALS goes on from the factors of a model that was trained on some of these rows."""
        require_feedback(data, "blend")
        shape, found = LogShape.of(data), self.fit_links(data)
        if self.ease_items and not shape.ordered_users:
            found = self._with_ease(found, data)
        graph = self.model_of(found, data, shape)

        # A short history says little unless each of its rows counts for much, and then a strong
        # penalty must keep the factors from learning it by heart.
        alpha = float(np.clip(_CONFIDENCE_A_USER * shape.users / shape.rows, *_ALPHAS))
        als = Als(
            factors=self._factors(data),
            iterations=iterations,
            alpha=alpha,
            regularization=alpha * float(np.interp(alpha, _ALPHAS, _PENALTIES)),
        )
        shared = (shape.typical_weight, sampled_share(data), data.seed)
        sample = Subset(data, data.keep(_softened_sample, shared))
        tastes = als.fit_after(earlier.item_factors if earlier else None, sample, _PRIOR_USERS)
        sample.release()
        return BlendModel(**vars(tastes) | vars(graph), als_weight=self.als_weight)

    def _factors(self, data: TrainingData) -> int:
        return min(self.factors, max(MAX_FACTORS // data.items // 8 * 8, 8))

    def _with_ease(self, found: Links, data: TrainingData) -> Links:
        users = data.counts.weighted
        commonest = np.zeros(data.items, bool)
        commonest[np.lexsort((data.item_keys, -users))[: self.ease_items]] = True
        commonest &= users > 0
        gram = data.sum(ease.gram_of, renumbering(commonest))
        weights = ease.weights_of(gram, _EASE_REGULARIZATION)
        lengths = (commonest * len(gram)).astype(np.int32)
        targets = np.tile(np.flatnonzero(commonest).astype(np.uint32), len(gram))
        whole = Links(starts_of(lengths), targets, weights.ravel())
        regressed = links.strongest(whole, np.minimum(lengths, self.neighbours))
        # EASE speaks only for pairs of the commonest items, so it counts by their share of pairs.
        share = _EASE_SHARE * (users[commonest].sum() / users.sum()) ** 2
        regressed = normalised(regressed, users).scaled(share)
        caps = (found.lengths + regressed.lengths).astype(np.int32)
        return normalised(links.added(found.scaled(1 - share), regressed, caps), users)


def sampled_share(data: TrainingData) -> float:
    """The share of the users that is enough to learn the items' factors from."""
    users = data.counts.weighted
    return max(_ROWS_AN_ITEM * int(np.count_nonzero(users)), _FEWEST_ROWS) / max(
        int(users.sum()), 1
    )


def _softened_sample(users: Users, shared: tuple[float, float, int]) -> Users:
    typical_weight, share, seed = shared
    users = users.take(np.flatnonzero(uniform(users.keys, seed) < share))
    return Users(users.keys, softened(users.history, typical_weight))
