"""Histories and catalogue under one numbering of items: what models learn from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import CANDIDATES, BatchReader, Block, users_of
from adaptdiv_spark.dataset.catalogue import Catalogue
from adaptdiv_spark.dataset.checks import check_dataset
from adaptdiv_spark.dataset.inputs import Inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Blocks, BlockTable
from adaptdiv_spark.hashing import hash_ids, mix, uniform
from adaptdiv_spark.io.tally import is_placeholder
from adaptdiv_spark.models.feedback import bounded
from adaptdiv_spark.models.interface import ItemCounts, Kept, Shared, Total, Value
from adaptdiv_spark.rules.eligible import eligible_items
from adaptdiv_spark.users.grouping import Part, numbers_of
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import LogStatistics
from adaptdiv_spark.users.rows import Rows

_ROWS_AN_ML_BLOCK = 2_000_000
_COUNTS = ("seen", "weighted", "positive")
_COUNTED_FIELDS = ("history", "test", "users", "segments", "lists")


@dataclass(frozen=True, slots=True)
class Held(Generic[Value]):
    value: Value


@dataclass(frozen=True)
class KeptValues(Kept[Value]):
    """What `TrainingData.keep` gives."""

    blocks: Blocks[Held[Value]]

    def sum(self, work: Callable[[Value, Shared], Total], shared: Shared) -> Total:
        return self.blocks.sum(lambda held, given: work(held.value, given), shared)

    def keep(self, work: Callable[[Value, Shared], Total], shared: Shared) -> Kept[Total]:
        return KeptValues(
            self.blocks.derive(lambda held, s: Held(work(held.value, s)), shared, Held)
        )

    def release(self) -> None:
        self.blocks.release()


@dataclass(frozen=True)
class ItemTotals:
    """Counts by item id. Adding two pools their users."""

    table: pa.Table

    @classmethod
    def of(cls, part: Part) -> "ItemTotals":
        rows, items = part.rows, len(part.item_ids)
        seen = np.bincount(rows.items, minlength=items)
        counts = [seen] + [
            seen if kept.all() else np.bincount(rows.items[kept], minlength=items)
            for kept in (rows.values > 0, rows.positive)
        ]
        return cls(pa.table([part.item_ids, *counts], ["id", *_COUNTS]).filter(seen > 0))

    def __add__(self, other: "ItemTotals") -> "ItemTotals":
        both = pa.concat_tables([self.table, other.table]).group_by("id", use_threads=False)
        # The chunks are slices of one buffer, which pickle would copy whole for each of them.
        summed = both.aggregate([(name, "sum") for name in _COUNTS]).combine_chunks()
        return ItemTotals(summed.rename_columns({f"{name}_sum": name for name in _COUNTS}))

    @property
    def ids(self) -> pa.StringArray:
        return self.table["id"].combine_chunks()

    def counts(self, item_ids: pa.StringArray) -> ItemCounts:
        places = numbers_of(item_ids, self.ids)
        return ItemCounts(*(np.r_[self.table[name].to_numpy(), 0][places] for name in _COUNTS))


class TableCounts(NamedTuple):
    """What the blocks hold of one table."""

    items: ItemTotals
    users: int
    users_with_history: int
    example_users: list[str]
    statistics: LogStatistics | None = None
    """Of `history` alone: the shape of the whole log that it comes from."""


class Counted(NamedTuple):
    """What a dataset knows of all users together."""

    item_ids: pa.StringArray
    """In text order, which is the order that breaks ties."""
    counts: ItemCounts
    users: int = 0
    """Those with a history."""
    segments: pa.StringArray | None = None
    """The values of `users.segment`, in text order."""
    tables: Mapping[str, TableCounts] = {}
    """By a block's field or its key in `tables`: `history`, and the others that the job has."""

    @classmethod
    def of(cls, blocks: Blocks[Block], catalogue: Catalogue) -> "Counted":
        counted = blocks.only("ids", "statistics", "tables", *_COUNTED_FIELDS)
        tables = counted.sum(_count_block, None)
        history, segments = tables["history"], tables.get("segments")
        files = [own.items.ids for key, own in tables.items() if key.endswith(CANDIDATES)]
        listed = [] if catalogue.ids is None else [catalogue.ids]
        item_ids = pa.concat_arrays([history.items.ids, *files, *listed]).unique().sort()
        names = segments and segments.items.ids.sort()
        return cls(item_ids, history.items.counts(item_ids), history.users, names, tables)


class Dataset:
    """The `TrainingData` of a job."""

    def __init__(
        self,
        job: Job,
        inputs: Inputs,
        blocks: Blocks[Block] | None = None,
        counted: Counted | None = None,
        embeddings: Array | None = None,
    ) -> None:
        """`blocks` stand in for those of the inputs, as the training part of a split does.

        Without `counted`, the blocks are counted now, and the tables' ids are checked to match.
        """
        self.job, self.inputs, self.blocks = job, inputs, blocks or inputs.blocks
        if counted:
            self.counted = counted
        else:
            with job.stage("count"):
                self.counted = Counted.of(self.blocks, inputs.catalogue)
        self.item_ids, self.counts, self.users, self.segment_names, self.table_counts = self.counted
        self.seed, self.items, self._embeddings = job.config.seed, len(self.item_ids), embeddings
        self.segments = len(self.segment_names or ())
        listed = inputs.catalogue.ids
        self.in_catalogue = (
            ~is_placeholder(self.item_ids) if listed is None else self._among(listed)
        )
        self.kept_totals: dict[str, dict[str, Array]] = {}
        if not counted:
            check_dataset(self)

    @cached_property
    def eligible(self) -> Array:
        """(items,) bool, under the job's own config. See `eligible_items` for an arm or a shelf."""
        return eligible_items(self, self.job.config)

    @cached_property
    def item_of_row(self) -> Array:
        """(catalogue rows,) the number of each row's item, or -1."""
        return numbers_of(self.inputs.catalogue.ids, self.item_ids)

    def batch_reader(self, config: Config) -> BatchReader:
        """`config` is the job's, or that of any of its arms and shelves."""
        candidates = config.candidates
        return BatchReader(
            self.item_ids,
            self.inputs.tables_of(config),
            candidates.exclude_for(self.inputs.exclude),
            self.segment_names,
            candidates.needs_log,
        )

    def totals(self, name: str, count: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """Sums over all users, counted once. A run saves them, so that `explain` needs no pass."""
        if name not in self.kept_totals:
            self.kept_totals[name] = count()
        return self.kept_totals[name]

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
        titled = pc.and_(pc.is_in(catalogue.ids, ids), pc.not_equal(catalogue.titles, ""))
        rows = pc.index_in(ids, catalogue.ids.filter(titled))
        return pc.coalesce(catalogue.titles.filter(titled).take(rows), ids).to_pylist()

    @cached_property
    def item_keys(self) -> Array:
        return hash_ids(self.item_ids)

    @cached_property
    def _histories(self) -> "KeptValues[Users]":
        """Numbered once, for the many passes of training."""
        histories = self.blocks.only("keys", "history")
        return KeptValues(
            histories.derive(lambda b, ids: Held(_bounded_users(b, ids)), self.item_ids, Held)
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
                self._embeddings = _learn_embeddings(self)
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


def _count_block(block: Block, _: None) -> dict[str, TableCounts]:
    has_history, found = block.history.rows.lengths > 0, {}
    fields = {name: getattr(block, name) for name in _COUNTED_FIELDS}
    for name, part in (fields | block.parts).items():
        if part:
            present = part.rows.lengths > 0
            example = block.ids.take(np.flatnonzero(present)[:1]).to_pylist()
            counts = int(present.sum()), int((present & has_history).sum())
            found[name] = TableCounts(ItemTotals.of(part), *counts, example)
    return found | {"history": found["history"]._replace(statistics=block.statistics)}


def _learn_embeddings(dataset: Dataset) -> Array:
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


def _bounded_users(block: Block, item_ids: pa.StringArray) -> Users:
    users = users_of(block, item_ids)
    return Users(users.keys, bounded(users.history))


def _first_key(users: Users) -> int:
    """Tells one block from another."""
    return int(users.keys[:1].sum())


def _weighted(users: Users) -> Array:
    return np.flatnonzero(users.history.where(users.history.values != 0).lengths)


def _ratings(held: "Held[Users]", firsts: dict[int, int]) -> pa.Table:
    history = held.value.history.take(_weighted(held.value))
    history = history.where(history.values != 0)
    users = (history.owners + firsts[_first_key(held.value)]).astype(np.int32)
    return pa.table({"user": users, "item": history.items, "rating": history.values})
