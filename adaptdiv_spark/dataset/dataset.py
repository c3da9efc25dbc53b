"""Histories and catalogue under one numbering of items: what models learn from.

Learns item vectors from the log alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Generic

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.checks import check_dataset
from adaptdiv_spark.dataset.counts import count_tables
from adaptdiv_spark.dataset.inputs import Inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Blocks, BlockTable
from adaptdiv_spark.hashing import hash_ids, mix, uniform
from adaptdiv_spark.io.tally import is_placeholder
from adaptdiv_spark.models.feedback import bounded
from adaptdiv_spark.models.interface import Kept, Shared, Total, Value
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

if TYPE_CHECKING:
    pass


def learn_embeddings(dataset: "Dataset") -> Array:
    """(items, dimensions) unit vectors, 0 for an item that has none. It needs the blocks' `log`."""
    item2vec, logs = dataset.job.config.item2vec, dataset.blocks.only("keys", "log")
    rows = logs.sum(lambda block, _: len(block.log.rows.items), None)
    shared = (dataset.item_ids, dataset.item_keys, item2vec.max_rows / rows, dataset.seed)
    sequences = Rows.stack(logs.sum(_sequences, shared))
    return item2vec.fit(sequences, dataset.item_keys, dataset.seed)


def _sequences(block: Block, shared: tuple[pa.StringArray, Array, float, int]) -> list[Rows]:
    """A sample of users' rows in time order. Those of one instant are ordered by hashes."""
    item_ids, item_keys, share, seed = shared
    log = block.log.numbered_as(item_ids)
    users = np.flatnonzero((uniform(block.keys, seed) < share) & (log.lengths > 0))
    log, keys = log.take(users), block.keys[users]
    shuffled = mix(keys[log.owners], item_keys[log.items])
    return [log.sorted_by(shuffled) if log.times is None else log.sorted_by(log.times, shuffled)]


_ROWS_AN_ML_BLOCK = 2_000_000


@dataclass(frozen=True, slots=True)
class _Held(Generic[Value]):
    value: Value


@dataclass(frozen=True)
class KeptValues(Kept[Value]):
    """What `TrainingData.keep` gives."""

    blocks: Blocks[_Held[Value]]

    def sum(self, work: Callable[[Value, Shared], Total], shared: Shared) -> Total:
        return self.blocks.sum(lambda held, given: work(held.value, given), shared)

    def keep(self, work: Callable[[Value, Shared], Total], shared: Shared) -> Kept[Total]:
        return KeptValues(
            self.blocks.derive(lambda held, s: _Held(work(held.value, s)), shared, _Held)
        )

    def release(self) -> None:
        self.blocks.release()


class Dataset:
    """The `TrainingData` of a job. Building one checks that the ids of its tables match."""

    def __init__(self, job: Job, inputs: Inputs, blocks: Blocks[Block] | None = None) -> None:
        """`blocks`, where given, stand in for those of the inputs: the training part of a split."""
        self.job, self.inputs, self.blocks = job, inputs, blocks or inputs.blocks
        self.seed = job.config.seed
        with job.stage("count"):
            self.table_counts = count_tables(self.blocks)
        met = [
            self.table_counts[name].items.ids
            for name in ("history", "candidates")
            if name in self.table_counts
        ]
        listed = inputs.catalogue.ids
        self.item_ids = pa.concat_arrays(met if listed is None else [*met, listed]).unique().sort()
        """In text order, which is the order that breaks ties."""
        self.items = len(self.item_ids)
        self.users = self.table_counts["history"].users
        self.counts = self.table_counts["history"].items.counts(self.item_ids)
        self.in_catalogue = (
            ~is_placeholder(self.item_ids) if listed is None else self._among(listed)
        )
        self.eligible = self.in_catalogue & ~self._among(inputs.catalogue.ineligible)
        self._embeddings: Array | None = None
        check_dataset(self)

    @cached_property
    def attribute_values(self) -> dict[str, tuple[sparse.csr_matrix, pa.StringArray]]:
        """For each attribute from a column, (items, values) and the values' names."""
        listed = self.item_ids.filter(self.in_catalogue)
        spread = sparse.identity(self.items, format="csr")[:, self.in_catalogue]
        found = {
            name: pairs.matrix(listed) for name, pairs in self.inputs.catalogue.attributes.items()
        }
        return {name: (spread @ holds, values) for name, (holds, values) in found.items()}

    def titles(self, items: Array) -> list[str]:
        """Each item's title, or its id where it has none."""
        catalogue, ids = self.inputs.catalogue, self.item_ids.take(items)
        if catalogue.titles is None or catalogue.ids is None:
            return ids.to_pylist()
        rows = np.flatnonzero(numbers_of(catalogue.ids, ids.unique()) >= 0)
        listed = (catalogue.ids.take(rows).to_pylist(), catalogue.titles.take(rows).to_pylist())
        titles = dict(zip(*listed, strict=True))
        return [titles.get(id_) or id_ for id_ in ids.to_pylist()]

    @cached_property
    def item_keys(self) -> Array:
        return hash_ids(self.item_ids)

    @cached_property
    def _histories(self) -> "KeptValues[Users]":
        """Numbered once, for the many passes of training."""
        histories = self.blocks.only("keys", "history")
        return KeptValues(
            histories.derive(lambda b, ids: _Held(_bounded_users(b, ids)), self.item_ids, _Held)
        )

    def sum(self, work: Callable[[Users, Shared], Total], shared: Shared) -> Total:
        return self._histories.sum(work, shared)

    def keep(self, work: Callable[[Users, Shared], Value], shared: Shared) -> Kept[Value]:
        return self._histories.keep(work, shared)

    def collect(self) -> Users:
        parts = self.sum(lambda users, _: [users.take(np.flatnonzero(users.history.lengths))], None)
        return Users.stack(parts)

    def features(self) -> sparse.csr_matrix:
        matrices = [holds for holds, _ in self.attribute_values.values()]
        return sparse.hstack([sparse.csr_matrix((self.items, 0)), *matrices], "csr", np.float32)

    def embeddings(self) -> Array:
        if self._embeddings is None:
            with self.job.stage("item2vec"):
                self._embeddings = learn_embeddings(self)
        return self._embeddings

    def adopt_embeddings(self, vectors: Array, item_ids: pa.StringArray) -> None:
        """Use a saved model's vectors, and learn none."""
        padded = np.vstack([vectors, np.zeros_like(vectors[:1])])
        self._embeddings = padded[numbers_of(self.item_ids, item_ids)]

    def fit_spark_als(
        self, factors: int, iterations: int, regularization: float, alpha: float
    ) -> Array:
        frames, blocks = self.job.engine.frames("candidates.als.trainer"), self._histories.blocks
        sizes = blocks.sum(
            lambda held, _: {_first_key(held.value): len(_weighted(held.value))}, None
        )
        firsts = dict(zip(sizes, starts_of(np.array(list(sizes.values()))), strict=False))
        schema = pa.schema({"user": pa.int32(), "item": pa.int32(), "rating": pa.float32()})
        return frames.fit_als(
            BlockTable(blocks, _ratings, firsts, schema),
            items=self.items,
            blocks=int(np.clip(self.counts.seen.sum() // _ROWS_AN_ML_BLOCK, 4, 200)),
            rank=factors,
            maxIter=iterations,
            regParam=regularization,
            alpha=alpha,
            seed=self.seed,
        )

    def progress(self, done: int, total: int) -> None:
        self.job.progress.detail = f"{done} of {total} iterations"

    def _among(self, ids: pa.StringArray) -> Array:
        return numbers_of(self.item_ids, ids) >= 0


def users_of(block: Block, item_ids: pa.StringArray) -> Users:
    return Users(block.keys, block.history.numbered_as(item_ids))


def _bounded_users(block: Block, item_ids: pa.StringArray) -> Users:
    users = users_of(block, item_ids)
    return Users(users.keys, bounded(users.history))


def _first_key(users: Users) -> int:
    """Tells one block from another."""
    return int(users.keys[:1].sum())


def _weighted(users: Users) -> Array:
    return np.flatnonzero(users.history.where(users.history.values != 0).lengths)


def _ratings(held: "_Held[Users]", firsts: dict[int, int]) -> pa.Table:
    history = held.value.history.take(_weighted(held.value))
    history = history.where(history.values != 0)
    users = (history.owners + firsts[_first_key(held.value)]).astype(np.int32)
    return pa.table({"user": users, "item": history.items, "rating": history.values})
