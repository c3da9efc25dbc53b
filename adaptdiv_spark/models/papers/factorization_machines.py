"""The factorisation machine (Rendle 2010) and LightFM (Kula 2015), both through `lightfm`.

Where a row's only features are its user and its item, as in the PANDOR paper, a factorisation
machine is bias(u) + bias(i) + vector(u) · vector(i). That is LightFM without attributes.
"""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError, require_extra
from adaptdiv_spark.models.feedback import (
    draw_pairs,
    likes_matrix,
    noise_of,
    renumbering,
    seeded_keys,
)
from adaptdiv_spark.models.interface import Model, TrainingData
from adaptdiv_spark.models.one_machine import OneMachineTrainer
from adaptdiv_spark.models.papers.user_vectors import DIVERGED, UserVectorModel
from adaptdiv_spark.users.history import Users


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
