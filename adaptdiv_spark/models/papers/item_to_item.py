"""Two of the papers' models that are a table of weights between items.

Item-based nearest neighbours (Deshpande and Karypis 2004) come from `implicit`.

SLIM's weights (Ning and Karypis 2011) are learnt with BPR's loss. For a user who likes the n items
H, among them i, and an item j outside H, one step raises

    ln sigmoid(Σ_{k in H} (W[k, i] - W[k, j]) / √n),  with W[i, i] = 0.

The √n changes no user's ranking, and lets one learning rate suit short and long histories.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import require_extra
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.feedback import (
    OneMachineTrainer,
    draw_pairs,
    liked,
    likes_matrix,
    seeded_keys,
)
from adaptdiv_spark.models.interface import Grid, Model, TrainingData
from adaptdiv_spark.models.links import DenseWeightsModel, SparseWeightsModel
from adaptdiv_spark.users.rows import Rows


class ItemKnn(OneMachineTrainer):
    """Each item of a history votes for its nearest items, by the cosine of their sets of users."""

    name: ClassVar[str] = "item_knn"
    model_type: ClassVar[type[Model]] = SparseWeightsModel
    scores_from_history: ClassVar[bool] = True
    grid: ClassVar[list[Grid]] = [{"neighbours": [30, 100, 300]}]

    neighbours: int = Field(100, ge=1)
    """How many items each item votes for."""

    def check(self) -> None:
        require_extra("implicit", ["implicit"], self.name)

    def model_bytes(self, data: TrainingData) -> int:
        items = int(np.count_nonzero(data.counts.weighted))
        return 8 * items * min(self.neighbours + 1, items)

    def fit(self, data: TrainingData) -> SparseWeightsModel:
        from implicit.nearest_neighbours import ItemItemRecommender

        known = data.counts.weighted > 0
        items = int(known.sum())
        nearest = min(self.neighbours + 1, items)  # an item is its own nearest
        history = self.collect(data, known).history
        unit_columns = likes_matrix(history, items) @ sparse.diags(
            data.counts.weighted[known] ** -0.5
        )
        search = ItemItemRecommender(nearest)
        search.fit(unit_columns.sorted_indices(), show_progress=False)
        cosines = search.similarity - sparse.diags(search.similarity.diagonal())
        return SparseWeightsModel(
            known,
            cosines.indptr.astype(np.int64),
            np.flatnonzero(known)[cosines.indices].astype(np.uint32),
            cosines.data.astype(np.float32),
        )


class BprSlim(OneMachineTrainer):
    """A weight for each pair of items, learnt so that a user's items outrank the others."""

    name: ClassVar[str] = "bpr_slim"
    model_type: ClassVar[type[Model]] = DenseWeightsModel
    scores_from_history: ClassVar[bool] = True

    epochs: int = Field(10, ge=1)
    """Passes over the liked rows."""
    learning_rate: float = Field(0.05, gt=0, le=1)
    """The size of a gradient step."""
    regularization: float = Field(0.01, ge=0, le=1)
    """The L2 penalty on the weights that a step touches."""

    def model_bytes(self, data: TrainingData) -> int:
        return DenseWeightsModel.size(data)

    def fit(self, data: TrainingData) -> DenseWeightsModel:
        known = data.counts.weighted > 0
        users, keys = self.collect(data, known), seeded_keys(data, known)
        likes, items = liked(users.history), len(keys)
        weights_into = np.zeros((items, items), np.float32)
        for epoch in range(self.epochs):
            self.descend(weights_into, likes, draw_pairs(users, keys, 0, epoch))
            data.progress(epoch + 1, self.epochs)
        return DenseWeightsModel.of(known, weights_into.T)

    def descend(self, weights_into: Array, likes: Rows, pairs: Array) -> None:
        """One step for each pair, in place on Wᵀ, where a step reads just two rows."""
        history = (likes.starts, likes.items.view(np.uint32))
        shrink = np.float32(1 - self.learning_rate * self.regularization)
        _descend(weights_into, *history, pairs, self.learning_rate, shrink)


@kernel
def _descend(
    weights_into: Array,
    starts: Array,
    items: Array,
    pairs: Array,
    learning_rate: float,
    shrink: np.float32,
) -> None:
    for pair in pairs:
        user, better, worse = pair[0], pair[1], pair[2]
        history = items[starts[user] : starts[user + 1]]
        into_better, into_worse = weights_into[better], weights_into[worse]
        margin = np.float32(0)
        for place in range(len(history)):
            margin += into_better[history[place]] - into_worse[history[place]]
        scale = 1 / np.sqrt(len(history))
        change = np.float32(learning_rate * scale / (1 + np.exp(scale * margin)))
        for item in history:
            into_better[item] = shrink * into_better[item] + change
            into_worse[item] = shrink * into_worse[item] - change
        into_better[better] = 0
