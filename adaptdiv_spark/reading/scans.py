"""Scans: a table whose columns are known, and the ways to get its rows to tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pyarrow as pa

from adaptdiv_spark.engine.interface import Batches, Engine, Feed
from adaptdiv_spark.reading.tally import Tally

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark.frames import Frame

ROWS_AT_ONCE = 2**17


class Reading(NamedTuple):
    """Some of a table's rows: what spreads them over tasks, and how a task makes tables of it."""

    source: "int | Frame"
    """As in `Feed`."""
    tables: Callable[[Batches, Tally], Iterator[pa.Table]]

    def feed(self, work: Callable[[Iterator[pa.Table], Tally], Iterable[Any]]) -> Feed:
        """`work` runs in the task that reads, and has that task's tally."""
        return Feed(self.source, partial(_work_on, self.tables, work))


class Scan(ABC):
    schema: pa.Schema
    rows: int
    """Exact or estimated."""

    @abstractmethod
    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        """Together they give every row once, in tables with just these columns."""

    def unsplit(self) -> Self:
        """The same scan, reading each file in one piece."""
        return self


@dataclass
class FrameScan(Scan):
    """A Spark DataFrame."""

    frame: "Frame"
    schema: pa.Schema
    rows: int

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        return [Reading(self.frame.select(columns), _of_batches)]


class TableScan(Scan):
    """An Arrow table on the driver."""

    def __init__(self, table: pa.Table) -> None:
        plain = [(column.name, decoded(column.type)) for column in table.schema]
        self._table, self.schema, self.rows = table, pa.schema(plain), len(table)

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        table, step = self._table.select(list(columns)), 8 * ROWS_AT_ONCE

        def tables(batches: Batches, _: Tally) -> Iterator[pa.Table]:
            for number in task_numbers(batches):
                some = table.slice(number * step, step).to_batches(ROWS_AT_ONCE)
                yield from gathered(pa.table(batch).cast(schema) for batch in some)

        return [Reading(self.rows // step + 1, tables)]


def decoded(kind: pa.DataType) -> pa.DataType:
    """The type of a column's values, whether or not it is dictionary-encoded."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def task_numbers(batches: Batches) -> Iterator[int]:
    """What a task gets of a source that is a count."""
    return (number for batch in batches for number in batch["id"].to_pylist())


def gathered(tables: Iterable[pa.Table], rows: int = ROWS_AT_ONCE) -> Iterator[pa.Table]:
    """The same rows in tables of at least so many, but for the last."""
    waiting, count = [], 0
    for table in tables:
        waiting.append(table)
        count += len(table)
        if count >= rows:
            whole, waiting, count = pa.concat_tables(waiting), [], 0
            yield whole
    if count:
        yield pa.concat_tables(waiting)


def _of_batches(batches: Batches, _: Tally) -> Iterator[pa.Table]:
    return gathered(map(pa.table, batches))


def _work_on(
    tables: Callable[[Batches, Tally], Iterator[pa.Table]],
    work: Callable[[Iterator[pa.Table], Tally], Iterable[Any]],
    batches: Batches,
) -> Iterable[Any]:
    tally = Tally()
    return work(tables(batches, tally), tally)
