"""What a run has counted over all users, saved so that one user's list can be made again alone."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import Inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.models.interface import ItemCounts
from adaptdiv_spark.users.profiles import Histogram, Population

FILE = "counts.arrow"


def to_bytes(dataset: Dataset, populations: Iterable[Population], with_embeddings: bool) -> bytes:
    """An Arrow file with one row, whose cells are the arrays."""
    arrays: dict[str, Any] = {"item_ids": dataset.item_ids, **vars(dataset.counts)}
    if with_embeddings:
        arrays["embeddings"] = dataset.embeddings().ravel()
    for population in populations:
        shortest = population.min_profile
        for number, histogram in enumerate([population.lengths, *population.entropies]):
            arrays[f"values {shortest} {number}"] = histogram.values
            arrays[f"counts {shortest} {number}"] = histogram.counts
    cells = {name: pa.ListArray.from_arrays([0, len(one)], one) for name, one in arrays.items()}
    table, sink = pa.table(cells), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


class RecalledDataset(Dataset):
    """A few users' blocks and today's catalogue, with the item numbers and counts of a run.

    A file that is damaged raises `ValueError` or `KeyError`.
    """

    def __init__(self, job: Job, inputs: Inputs, saved: bytes) -> None:
        table = pa.ipc.open_file(saved).read_all()
        table.validate(full=True)
        arrays = {name: table[name][0].values for name in table.column_names}
        self.job, self.inputs, self.blocks, self.seed = job, inputs, inputs.blocks, job.config.seed
        self.item_ids = arrays.pop("item_ids")
        self._saved = {name: np.array(array) for name, array in arrays.items()}
        self.items, listed = len(self.item_ids), inputs.catalogue.ids
        self.counts = ItemCounts(*(self._saved[one.name] for one in fields(ItemCounts)))
        self.in_catalogue = self._among(self.item_ids if listed is None else listed)
        self.eligible = self.in_catalogue & ~self._among(inputs.catalogue.ineligible)
        vectors = self._saved.get("embeddings")
        self._embeddings = None if vectors is None else vectors.reshape(self.items, -1)

    def population(self, shortest: int, attributes: int) -> Population:
        lengths, *entropies = (
            Histogram(*(self._saved[f"{kind} {shortest} {n}"] for kind in ("values", "counts")))
            for n in range(attributes + 1)
        )
        return Population(shortest, lengths, tuple(entropies))
