"""Blocks of users, kept on the executors, and the passes that run over them.

A block is one row of a persisted DataFrame: its number, and a binary cell for each named part.
Which users share a block depends on the data alone. Which blocks share a partition depends on the
cores, so no result may depend on that: sums follow a binary tree over the block numbers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import Broadcast
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from adaptdiv_spark.engine.spark.tasks import from_cell, task, to_cells

Block = Mapping[str, Any]
Shared = TypeVar("Shared")

_DRIVER_FAN_IN = 4
_EXECUTOR_FAN_IN = 16


@dataclass(frozen=True)
class Blocks:
    frame: DataFrame
    count: int
    """A power of two. Blocks without users have no row."""
    partitions: int
    """A power of two. Each partition holds `count // partitions` consecutive blocks."""
    resources: ExitStack
    """Frees what is persisted and broadcast, when the job closes it."""

    @property
    def parts(self) -> list[str]:
        return self.frame.columns[1:]

    def only(self, *parts: str) -> "Blocks":
        """The same blocks with just these parts, where present. The rest never leave the JVM."""
        present = [part for part in self.parts if part in parts]
        return replace(self, frame=self.frame.select("number", *present))

    def sum(
        self,
        work: Callable[[Block, Shared], Any],
        shared: Shared,
        then: Callable[[Any, Shared], Any] | None = None,
    ) -> Any:
        """Add up `work` of every block, as `add` does: lists join in block order.

        With `then`, the sum stays on an executor, and what `then` makes of it is returned.
        """
        broadcast = self._broadcast(shared)

        def results(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
            return ((block["number"], work(block, broadcast.value)) for block in _blocks(batches))

        def finished(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
            assert then
            return ((number, then(total, broadcast.value)) for number, total in _totals(batches))

        try:
            fan_in = 1 if then else _DRIVER_FAN_IN
            totals, partitions = _sum_each_partition(self.frame, results), self.partitions
            while partitions > fan_in:
                partitions = max(partitions // _EXECUTOR_FAN_IN, fan_in)
                home = (F.col("number") / (self.count // partitions)).cast("int")
                gathered = totals.repartitionById(partitions, home).sortWithinPartitions("number")
                totals = _sum_each_partition(gathered, _totals)
            rows = (
                (_sum_each_partition(totals, finished) if then else totals).toArrow().to_batches()
            )
        finally:
            broadcast.destroy()
        return tree_sum(sorted(_totals(rows), key=lambda total: total[0]))[1]

    def derive(
        self, work: Callable[[Block, Shared], Block], shared: Shared, parts: Sequence[str]
    ) -> "Blocks":
        """New blocks with the given parts, computed on first use and then kept."""

        def row(block: Block, value: Shared) -> Iterator[pa.RecordBatch]:
            yield to_row(block["number"], work(block, value), parts)

        return replace(self, frame=self.to_frame(row, shared, row_schema(parts))).persisted()

    def to_frame(
        self,
        work: Callable[[Block, Shared], Iterable[pa.RecordBatch]],
        shared: Shared,
        schema: StructType | str,
    ) -> DataFrame:
        """The rows that `work` makes of each block."""
        broadcast = self._broadcast(shared)
        self.resources.callback(broadcast.destroy)

        @task
        def rows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for block in _blocks(batches):
                yield from work(block, broadcast.value)

        return self.frame.mapInArrow(rows, schema)

    def persisted(self) -> "Blocks":
        self.resources.callback(self.frame.persist().unpersist)
        return self

    def _broadcast(self, shared: Shared) -> Broadcast[Shared]:
        return self.frame.sparkSession.sparkContext.broadcast(shared)


def add(left: Any, right: Any) -> Any:
    """`+`, taken through dicts and tuples. None adds nothing."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, dict):
        return {key: add(left.get(key), right.get(key)) for key in left | right}
    if isinstance(left, tuple):
        sums = [add(a, b) for a, b in zip(left, right, strict=True)]
        return getattr(left, "_make", tuple)(sums)
    return left + right


def tree_sum(numbered: Iterable[tuple[int, Any]]) -> tuple[int, Any]:
    """Add values, given by ascending number, along the binary tree of those numbers.

    Any aligned stretch of numbers is a subtree, so summing stretches first changes no rounding.
    The sum comes with the first number.
    """
    stack: list[tuple[int, Any]] = []

    def join() -> None:
        right = stack.pop()[1]
        stack[-1] = (stack[-1][0], add(stack[-1][1], right))

    for number, value in numbered:
        while len(stack) > 1 and stack[-2][0] ^ stack[-1][0] < stack[-1][0] ^ number:
            join()
        stack.append((number, value))
    while len(stack) > 1:
        join()
    return stack[0] if stack else (-1, None)


def row_schema(parts: Sequence[str]) -> str:
    return ", ".join(["number int", *(f"`{part}` binary" for part in parts)])


def to_row(number: int, block: Block, parts: Sequence[str]) -> pa.RecordBatch:
    cells = {part: to_cells([block[part]]) for part in parts}
    return pa.record_batch({"number": pa.array([number], pa.int32()), **cells})


def _blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    for batch in batches:
        for row, number in enumerate(batch["number"].to_pylist()):
            parts = {name: from_cell(batch[name][row]) for name in batch.schema.names[1:]}
            yield {"number": number, **parts}


def _totals(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    return ((block["number"], block["total"]) for block in _blocks(batches))


def _sum_each_partition(
    frame: DataFrame, values: Callable[[Iterable[pa.RecordBatch]], Iterator[tuple[int, Any]]]
) -> DataFrame:
    @task
    def total(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        number, value = tree_sum(values(batches))
        if number >= 0:
            yield to_row(number, {"total": value}, ["total"])

    return frame.mapInArrow(total, row_schema(["total"]))
