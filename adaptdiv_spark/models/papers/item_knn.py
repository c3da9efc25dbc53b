"""Item-based nearest neighbours (Deshpande and Karypis 2004), through `implicit`."""

from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark.errors import require_extra
from adaptdiv_spark.models.feedback import likes_matrix
from adaptdiv_spark.models.interface import Grid, Model, TrainingData
from adaptdiv_spark.models.item_weights import SparseWeightsModel
from adaptdiv_spark.models.one_machine import OneMachineTrainer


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
