"""Blocks on the executors, and the passes that run over them.

A block is one row of a DataFrame: its number, and a blob for each field. Consecutive blocks share
a *home*, and a home's blocks share a partition. The number of homes depends on the cores, so no
result may depend on it: sums follow a binary tree over the block numbers, a home at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
from pyspark.sql import DataFrame

from adaptdiv_spark.engine.interface import (
    Batches,
    Blocks,
    BlockType,
    Derived,
    Shared,
    tree_sum,
    with_fields,
)
from adaptdiv_spark.engine.spark.tasks import blob_row, blob_rows, blob_schema, task

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark.engine import SparkEngine

Numbered = Iterator[tuple[int, Any]]

_DRIVER_FAN_IN = 4
_EXECUTOR_FAN_IN = 16


@dataclass(frozen=True)
class SparkBlocks(Blocks[BlockType]):
    engine: "SparkEngine"
    kind: type[BlockType]
    frame: DataFrame
    load: Callable[[Batches, tuple[str, ...]], Iterator[tuple[int, dict[str, Any]]]]
    """Gives each block's number and the named fields, from a task's rows of `frame`."""
    free: Callable[[], Any]
    count: int
    homes: int
    """Both are powers of two."""
    names: tuple[str, ...]
    columns: tuple[str, ...]
    """Those of `frame` that `load` needs."""

    def only(self, *names: str) -> Self:
        dropped = set(self.names).difference(names)
        columns = tuple(column for column in self.columns if column not in dropped)
        return replace(self, names=tuple(dict.fromkeys(names)), columns=columns)

    def sum_numbered(self, work: Callable[[int, BlockType, Shared], Any], shared: Shared) -> Any:
        engine, blocks, homes = self.engine, self._reader(), self.homes
        with engine.sharing((work, shared)) as fetch:

            def results(batches: Batches) -> Numbered:
                work, shared = fetch()
                return ((number, work(number, block, shared)) for number, block in blocks(batches))

            rows, totals = self._rows, _by_home(results, self.count // homes)
            while homes > _DRIVER_FAN_IN:
                homes = max(homes // _EXECUTOR_FAN_IN, _DRIVER_FAN_IN)
                partial_sums = rows.mapInArrow(_as_rows(totals), blob_schema(["total"]))
                rows = engine.sent_home(partial_sums, self.count, homes)
                totals = _by_home(_totals, self.count // homes)
            found = engine.gather(rows, totals)
        return tree_sum(sorted(found, key=lambda total: total[0]))[1]

    def derive(
        self, work: Callable[[BlockType, Shared], Derived], shared: Shared, kind: type[Derived]
    ) -> Blocks[Derived]:
        fetch, blocks = self.engine.share((work, shared)), self._reader()

        def derived(batches: Batches) -> Numbered:
            work, shared = fetch()
            return ((number, work(block, shared)) for number, block in blocks(batches))

        return self.engine.keep(self._rows, derived, kind, self.count, self.homes)

    def to_frame(
        self, work: Callable[[int, BlockType, Shared], Batches], shared: Shared, schema: Any
    ) -> DataFrame:
        """The rows that `work` makes of each numbered block."""
        fetch, blocks = self.engine.share(shared), self._reader()

        def rows(batches: Batches) -> Iterator[pa.RecordBatch]:
            shared = fetch()
            for number, block in blocks(batches):
                yield from work(number, block, shared)

        return self._rows.mapInArrow(task(rows), schema)

    def release(self) -> None:
        self.free()

    @property
    def _rows(self) -> DataFrame:
        """The fields that are not wanted never leave the JVM."""
        return self.frame.select(*self.columns)

    def _reader(self) -> Callable[[Batches], Numbered]:
        kind, load, names = self.kind, self.load, self.names
        return lambda rows: ((n, with_fields(kind, values)) for n, values in load(rows, names))


def field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def _by_home(values: Callable[[Batches], Numbered], span: int) -> Callable[[Batches], Numbered]:
    return lambda batches: (
        tree_sum(home) for _, home in groupby(values(batches), lambda value: value[0] // span)
    )


def _as_rows(totals: Callable[[Batches], Numbered]) -> Callable[[Batches], Any]:
    return task(lambda rows: (blob_row(number, {"total": total}) for number, total in totals(rows)))


def _totals(batches: Iterable[pa.RecordBatch]) -> Numbered:
    return ((number, values["total"]) for number, values in blob_rows(batches))
