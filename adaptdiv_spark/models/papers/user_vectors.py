"""The papers' models that learn a vector for each user and each item.

BPR (Rendle et al. 2009) and soft-margin ranking train on pairs. For a user u, an item i that they
like and another item j, the margin is m = p_u · (q_i - q_j) + b_i - b_j, and one step lowers

    loss(m) + regularization (|p_u|² + |q_i|² + |q_j|² + b_i² + b_j²) / 2.

The libraries that have these two draw their pairs by position, so one more row in the log gives
quite another model. Here the draws follow the ids.

The factorisation machine (Rendle 2010) and LightFM (Kula 2015) come from `lightfm`. Where a row's
only features are its user and its item, as in the PANDOR paper, a factorisation machine is
bias(u) + bias(i) + vector(u) · vector(i). That is LightFM without attributes.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError, require_extra
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.feedback import (
    OneMachineTrainer,
    draw_pairs,
    liked,
    likes_matrix,
    noise_of,
    renumbering,
    seeded_keys,
)
from adaptdiv_spark.models.interface import ALL, Items, Model, Parts, TrainingData
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

DIVERGED = "Training diverged. Lower the model's learning_rate under [candidates]."
_LARGEST_FACTOR = 1e6
"""Far above any sound fit, and low enough that no float32 score overflows."""
_FOLD_IN_USERS = 100_000
"""The regression has a few dozen unknowns a factor, so more users would add nothing."""


@dataclass(frozen=True)
class UserVectorModel(Model):
    """A score is the product of a user's vector and an item's."""

    shapes: ClassVar[dict[str, str]] = {
        "keys": "uint64 users",
        "user_vectors": "float32 users width",
        "item_vectors": "float32 items width",
        "fold_in": "float32 items width",
    }

    keys: Array
    """(users,) the sorted keys of the users that training saw."""
    user_vectors: Array
    """(users, width) float32."""
    item_vectors: Array
    """(items, width) float32."""
    fold_in: Array
    """(items, width) float32. Any other user's vector is the mean of these over their items."""

    @classmethod
    def of(
        cls, known: Array, users: Users, user_vectors: Array, item_vectors: Array, **more: Array
    ) -> Self:
        """From the training users and their vectors. Known items are numbered from 0 here."""
        if not all(np.abs(side).max() < _LARGEST_FACTOR for side in (user_vectors, item_vectors)):
            raise InputError(DIVERGED)
        inputs = np.c_[item_vectors, np.ones(len(item_vectors))].astype(np.float64)
        sample = np.arange(0, len(users.keys), 1 + len(users.keys) // _FOLD_IN_USERS)
        # The linear map that best gives the training users' vectors from their items' vectors.
        means = _mean_over_likes(users.history.take(sample), inputs)
        gram = means.T @ means
        gram += 1e-4 * np.trace(gram) / len(gram) * np.eye(len(gram))
        mapping = np.linalg.solve(gram, means.T @ user_vectors[sample])

        def for_all_items(vectors: Array) -> Array:
            table = np.zeros((len(known), vectors.shape[1]), np.float32)
            table[known] = vectors
            return table

        stored = user_vectors.astype(np.float32)
        fold_in = for_all_items(inputs @ mapping)
        return cls(known, users.keys, stored, for_all_items(item_vectors), fold_in, **more)

    @classmethod
    def with_biases(
        cls, known: Array, users: Users, user_vectors: Array, item_vectors: Array, biases: Array
    ) -> Self:
        """Item biases become one more factor, so that scoring stays one matrix product."""
        ones = np.ones(len(user_vectors), np.float32)
        return cls.of(known, users, np.c_[user_vectors, ones], np.c_[item_vectors, biases])

    @staticmethod
    def size(data: TrainingData, factors: int) -> int:
        """The most bytes that the model can take."""
        users = min(data.users, int(data.counts.weighted.sum()))
        return 8 * users + 4 * (factors + 1) * (users + 2 * data.items)

    def encode(self, users: Users) -> Array:
        places = np.searchsorted(self.keys, users.keys)
        trained = places < np.searchsorted(self.keys, users.keys, "right")
        vectors = np.empty((len(places), self.fold_in.shape[1]), np.float32)
        vectors[trained], new = self.user_vectors[places[trained]], np.flatnonzero(~trained)
        history = users.history.take(new)
        history = history.where(self.known.take(history.items))
        vectors[new] = _mean_over_likes(history, self.fold_in)
        return vectors

    def score(self, encoded: Array, items: Items = ALL) -> Array:
        return encoded @ self.item_vectors[items].T

    def parts(self, encoded: Array) -> Parts | None:
        return Parts(encoded, None)

    def vectors(self) -> Array:
        return self.item_vectors


def _mean_over_likes(history: Rows, vectors: Array) -> Array:
    likes = liked(history)
    return likes.matrix(len(vectors)).sign() @ vectors / np.maximum(likes.lengths, 1)[:, None]


class _Pairwise(OneMachineTrainer):
    model_type: ClassVar[type[Model]] = UserVectorModel
    hinge: ClassVar[bool]

    factors: int = Field(32, ge=1, le=512)
    """The length of each factor vector."""
    epochs: int = Field(50, ge=1)
    """Passes over the liked rows."""
    learning_rate: float = Field(0.05, gt=0, le=1)
    """The size of a gradient step in the first pass. It falls evenly towards 0."""
    regularization: float = Field(0.025, ge=0, le=1)
    """The L2 penalty on the factors that a step touches."""

    def model_bytes(self, data: TrainingData) -> int:
        return UserVectorModel.size(data, self.factors)

    def fit(self, data: TrainingData) -> UserVectorModel:
        known = data.counts.weighted > 0
        users, keys = self.collect(data, known), seeded_keys(data, known)
        user_vectors = noise_of(hashing.mix(users.keys, data.seed + 1), self.factors) / 100
        item_vectors, biases = noise_of(keys, self.factors) / 100, np.zeros(len(keys), np.float32)
        for epoch in range(self.epochs):
            pairs = draw_pairs(users, keys, 0, epoch)
            rate = np.float32(self.learning_rate * (1 - epoch / self.epochs))
            penalty = np.float32(self.regularization)
            descend(user_vectors, item_vectors, biases, pairs, rate, penalty, self.hinge)
            data.progress(epoch + 1, self.epochs)
        return UserVectorModel.with_biases(known, users, user_vectors, item_vectors, biases)


class Bpr(_Pairwise):
    """Matrix factorisation that ranks a user's items above the others, with a logistic loss."""

    name: ClassVar[str] = "bpr"
    hinge: ClassVar[bool] = False

    learning_rate: float = Field(0.08, gt=0, le=1)
    """The size of a gradient step in the first pass. It falls evenly towards 0."""
    regularization: float = Field(0.015, ge=0, le=1)
    """The L2 penalty on the factors that a step touches."""


class SoftMargin(_Pairwise):
    """Matrix factorisation that ranks a user's items above the others, with a hinge loss."""

    name: ClassVar[str] = "soft_margin"
    hinge: ClassVar[bool] = True


@kernel
def descend(
    user_vectors: Array,
    item_vectors: Array,
    biases: Array,
    pairs: Array,
    rate: np.float32,
    regularization: np.float32,
    hinge: bool,
) -> None:
    """One step for each of `draw_pairs`, in place.

    The loss is -ln sigmoid(m), or the hinge max(0, 1 - m) of Weimer et al. 2008 with its corner
    rounded from 0 to 1 (Rennie and Srebro 2005): a sharp one magnifies any change in the log.
    """
    shrink = np.float32(1) - rate * regularization
    for pair in pairs:
        user, better, worse = user_vectors[pair[0]], item_vectors[pair[1]], item_vectors[pair[2]]
        margin = biases[pair[1]] - biases[pair[2]]
        for k in range(len(user)):
            margin += user[k] * (better[k] - worse[k])
        slope = min(max(1 - margin, 0), 1) if hinge else 1 / (1 + np.exp(margin))
        push = rate * np.float32(slope)
        biases[pair[1]] = shrink * biases[pair[1]] + push
        biases[pair[2]] = shrink * biases[pair[2]] - push
        for k in range(len(user)):
            change = push * user[k]
            user[k] = shrink * user[k] + push * (better[k] - worse[k])
            better[k] = shrink * better[k] + change
            worse[k] = shrink * worse[k] - change


class _Unshuffled(np.random.RandomState):
    """Has LightFM take the examples in the order given. Its own order would go by position."""

    def shuffle(self, x: object) -> None:
        pass


class _Machine(OneMachineTrainer):
    model_type: ClassVar[type[Model]] = UserVectorModel

    factors: int = Field(32, ge=1, le=512)
    """The length of each factor vector."""
    epochs: int = Field(15, ge=1)
    """Passes over the liked rows."""
    learning_rate: float = Field(0.05, gt=0, le=1)
    """The size of the first Adagrad steps."""
    regularization: float = Field(0, ge=0, le=0.01)
    """The L2 penalty on all factors at every step, so useful values are near 1e-6."""
    shown_share: float = Field(0.5, ge=0, le=1)
    """For the logistic loss, the share of negatives drawn from the items that the user was shown
    and did not like. The rest are drawn from all items."""

    def check(self) -> None:
        require_extra("lightfm", ["lightfm"], self.name)

    def model_bytes(self, data: TrainingData) -> int:
        return UserVectorModel.size(data, self.factors)

    def fit_with(
        self, data: TrainingData, loss: str, attributes: sparse.csr_matrix
    ) -> UserVectorModel:
        """`attributes` is (items, values): how much of each value's vector an item's includes."""
        from lightfm import LightFM

        # Items outside the log stay out of training, where they could only serve as negatives.
        seen = data.counts.seen > 0
        attributes = attributes[:, attributes[seen].getnnz(axis=0) > 0]
        known = seen | (attributes.getnnz(axis=1) > 0)
        users = self.collect(data, seen)
        identities = sparse.identity(data.items, format="csr")[:, seen]
        features = sparse.hstack([identities, attributes], format="csr", dtype=np.float32)

        machine = LightFM(
            self.factors,
            loss=loss,
            learning_rate=self.learning_rate,
            item_alpha=self.regularization,
            user_alpha=self.regularization,
            random_state=_Unshuffled(data.seed % 2**32),
        )
        keys, trained = seeded_keys(data, seen), features[seen]
        # A fit of no epochs allocates the vectors. Users' and items' then start by their ids, and
        # those of attribute values at 0.
        machine.fit_partial(likes_matrix(users.history, len(keys)), None, trained, epochs=0)
        spread = 0.3 / self.factors
        machine.user_embeddings[:] = spread * noise_of(
            hashing.mix(users.keys, data.seed + 1), self.factors
        )
        machine.item_embeddings[:] = 0
        machine.item_embeddings[: len(keys)] = spread * noise_of(keys, self.factors)
        for epoch in range(self.epochs):
            examples = self._examples(users, keys, loss, epoch)
            try:
                # More threads would race, and no two runs would agree.
                machine.fit_partial(examples, item_features=trained, num_threads=1)
            except ValueError as error:  # lightfm's answer to factors that are not finite
                raise InputError(DIVERGED) from error
            data.progress(epoch + 1, self.epochs)

        biases, item_vectors = machine.get_item_representations(features[known])
        users = Users(users.keys, users.history.renumbered(renumbering(known)[seen]))
        return UserVectorModel.with_biases(
            known, users, machine.user_embeddings, item_vectors, biases
        )

    def _examples(self, users: Users, keys: Array, loss: str, epoch: int) -> sparse.coo_matrix:
        """1 for a liked item and -1 for a negative. The ranking losses draw their own negatives."""
        likes = likes_matrix(users.history, len(keys)).tocoo()
        owners, items, labels = likes.row, likes.col, likes.data
        if loss == "logistic":
            drawn, _, worse = draw_pairs(users, keys, self.shown_share, epoch).T
            owners, items = np.r_[owners, drawn], np.r_[items, worse]
            labels = np.r_[labels, np.full(len(drawn), -1, np.float32)]
        order = np.argsort(hashing.mix(users.keys[owners] ^ keys[items], epoch))
        return sparse.coo_matrix((labels[order], (owners[order], items[order])), likes.shape)


class Fm(_Machine):
    """A factorisation machine over users and items that tells liked items from the others."""

    name: ClassVar[str] = "fm"

    def fit(self, data: TrainingData) -> UserVectorModel:
        return self.fit_with(data, "logistic", sparse.csr_matrix((data.items, 0)))


class LightFm(_Machine):
    """An item's vector includes those of its attribute values, so it needs no history."""

    name: ClassVar[str] = "lightfm"

    loss: Literal["warp", "bpr", "logistic"] = "warp"
    """`warp` and `bpr` rank liked items above all others; `logistic` also uses impressions."""
    attribute_weight: float = Field(0.5, gt=0)
    """What an item's attribute values weigh together, where the item's own vector weighs 1."""

    def fit(self, data: TrainingData) -> UserVectorModel:
        holds = data.features()
        shares = self.attribute_weight / np.maximum(holds.getnnz(axis=1), 1)
        return self.fit_with(data, self.loss, (sparse.diags(shares) @ holds).tocsr())
