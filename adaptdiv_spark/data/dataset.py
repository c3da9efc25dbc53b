"""Histories and catalogue under one numbering of items: what models learn from."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.data.catalogue import MAX_ITEMS
from adaptdiv_spark.data.counts import count_tables
from adaptdiv_spark.data.inputs import Inputs
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.engine.spark.blocks import Block, Blocks
from adaptdiv_spark.engine.spark.ml_als import fit_item_factors
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import mix, uniform
from adaptdiv_spark.models.interface import Shared, Total
from adaptdiv_spark.users.grouping import numbers_of
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

_ROWS_AN_ML_BLOCK = 2_000_000
_YEAR_1973 = 1e8


class Dataset:
    """The `TrainingData` of a job. Building one checks that the ids of its tables match."""

    def __init__(self, job: Job, inputs: Inputs, blocks: Blocks | None = None) -> None:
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
        self.in_catalogue = np.ones(self.items, bool) if listed is None else self._among(listed)
        self.eligible = self.in_catalogue & ~self._among(inputs.catalogue.ineligible)
        self._embeddings: Array | None = None
        self._check()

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
        if catalogue.titles is None:
            return ids.to_pylist()
        rows = numbers_of(ids, catalogue.ids)
        titles = catalogue.titles.take(pa.array(rows, mask=rows < 0)).to_pylist()
        return [title or id_ for title, id_ in zip(titles, ids.to_pylist(), strict=True)]

    def sum(self, work: Callable[[Users, Shared], Total], shared: Shared) -> Total:
        def on_users(block: Block, both: tuple[pa.StringArray, Shared]) -> Total:
            return work(users_of(block, both[0]), both[1])

        return self.blocks.only("keys", "history").sum(on_users, (self.item_ids, shared))

    def collect(self) -> Users:
        parts = self.sum(lambda users, _: [users.take(np.flatnonzero(users.history.lengths))], None)
        return Users.stack(parts)

    def features(self) -> sparse.csr_matrix:
        matrices = [holds for holds, _ in self.attribute_values.values()]
        return sparse.hstack([sparse.csr_matrix((self.items, 0)), *matrices], "csr", np.float32)

    def embeddings(self) -> Array:
        if self._embeddings is None:
            item2vec = self.job.config.item2vec
            item2vec.check()
            with self.job.stage("item2vec"):
                rows = self.blocks.only("log").sum(
                    lambda block, _: len(block["log"].rows.items), None
                )
                shared = (self.item_ids, item2vec.max_rows / rows, self.seed)
                sequences = Rows.stack(self.blocks.only("keys", "log").sum(_sequences, shared))
                self._embeddings = item2vec.fit(sequences, self.items, self.seed)
        return self._embeddings

    def adopt_embeddings(self, vectors: Array, item_ids: pa.StringArray) -> None:
        """Use a saved model's vectors, and learn none."""
        padded = np.vstack([vectors, np.zeros_like(vectors[:1])])
        self._embeddings = padded[numbers_of(self.item_ids, item_ids)]

    def fit_spark_als(
        self, factors: int, iterations: int, regularization: float, alpha: float
    ) -> Array:
        histories = self.blocks.only("keys", "history")
        sizes = histories.sum(lambda block, _: {block["number"]: len(_weighted(block))}, None)
        firsts = dict(zip(sizes, starts_of(np.array(list(sizes.values()))), strict=False))
        return fit_item_factors(
            histories.to_frame(
                _ratings, (self.item_ids, firsts), "user int, item int, rating float"
            ),
            items=self.items,
            blocks=int(np.clip(self.counts.seen.sum() // _ROWS_AN_ML_BLOCK, 4, 200)),
            checkpoints=f"{self.job.config.output.path}/_checkpoints-{self.job.id}",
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

    def _check(self) -> None:
        tables, counted = self.job.tables, self.table_counts
        log, history = tables["interactions"].name, counted["history"]
        if self.items > MAX_ITEMS:
            raise InputError(
                f"{log} and the catalogue have {self.items:,} items; the limit is {MAX_ITEMS:,}. "
                "Check interactions.item, or drop rare items with interactions.query."
            )
        config, latest = self.job.config, self.job.tallies["interactions"].latest or 0
        if latest < _YEAR_1973 and (config.interactions.as_of or config.candidates.half_life_days):
            raise InputError(
                f"The times of {log} end at {latest:,.0f}, so are not epoch seconds. They "
                "can order rows, but as_of and half_life_days need dates: convert them with "
                "interactions.query."
            )
        listed = self.item_ids.filter(self.in_catalogue)
        catalogue = tables["items"].name if "items" in tables else log
        named = {log: history.items.ids}
        for name, pairs in self.inputs.catalogue.attributes.items():
            if own := tables.get(f"attributes.{name}.table"):
                named[own.name] = pairs.owners
        if offered := counted.get("candidates"):
            file = tables["candidates.file"].name
            named[file] = offered.items.ids
            if not offered.users_with_history:
                raise _no_match("user", file, offered.example_users, log, history.example_users)
        for name, ids in named.items():
            if (numbers_of(ids, listed) < 0).all():
                some = ids.unique()[:3].to_pylist()
                raise _no_match("item", name, some, catalogue, listed[:3].to_pylist())
        if not self.eligible.any():
            raise InputError(f"No item of {catalogue} meets rules.eligible. Check the condition.")
        for name, key in (("blocked", "rules.blocked"), ("users", "users")):
            if name in counted and counted[name].users and not counted[name].users_with_history:
                self.job.notes.append(f"No user of {tables[key].name} is in {log}. Check the ids.")


def users_of(block: Block, item_ids: pa.StringArray) -> Users:
    return Users(block["keys"], block["history"].numbered_as(item_ids))


def _no_match(kind: str, table: str, ids: list[str], other: str, others: list[str]) -> InputError:
    return InputError(
        f"No {kind} id of {table} is in {other}. The first has ids such as {ids[:3]}, the second "
        f"{others[:3]}. Check both {kind} columns, or make the ids alike with a query."
    )


def _sequences(block: Block, shared: tuple[pa.StringArray, float, int]) -> list[Rows]:
    """A sample of users' rows in time order. Rows of one instant get a seeded order."""
    item_ids, share, seed = shared
    log = block["log"].numbered_as(item_ids)
    users = np.flatnonzero((uniform(block["keys"], seed) < share) & (log.lengths > 0))
    log, keys = log.take(users), block["keys"][users]
    shuffled = mix(keys[log.owners], log.items)
    return [log.sorted_by(shuffled) if log.times is None else log.sorted_by(log.times, shuffled)]


def _weighted(block: Block) -> Array:
    history = block["history"].rows
    return np.flatnonzero(history.where(history.values != 0).lengths)


def _ratings(
    block: Block, shared: tuple[pa.StringArray, dict[int, int]]
) -> Iterator[pa.RecordBatch]:
    item_ids, firsts = shared
    history = users_of(block, item_ids).history.take(_weighted(block))
    history = history.where(history.values != 0)
    users = (history.owners + firsts[block["number"]]).astype(np.int32)
    yield pa.record_batch({"user": users, "item": history.items, "rating": history.values})
