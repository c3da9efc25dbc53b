"""Scans: a table whose columns are known, and the ways to get its rows to tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.engine.interface import Batches, Engine, Feed
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.tables import CandidateTable
from adaptdiv_spark.io.tally import Tally

if TYPE_CHECKING:
    import pandas as pd

    from adaptdiv_spark.engine.spark.frames import Frame

ROWS_AT_ONCE = 2**17
_CELLS_LOOKED_AT = 1000
_CANDIDATES_A_ROW = 10  # a first guess: the shuffle counts them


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
        """The same scan, with each file read whole by one task."""
        return self


@dataclass
class FrameScan(Scan):
    """A Spark DataFrame."""

    frame: "Frame"
    schema: pa.Schema
    rows: int

    @classmethod
    def of(cls, engine: Engine, frame: "Frame") -> Self:
        return cls(frame, frame.schema, engine.frames(frame.name).count(frame))

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        return [Reading(self.frame.select(columns), _of_batches)]


class TableScan(Scan):
    """An Arrow table on the driver."""

    def __init__(self, table: pa.Table) -> None:
        plain = [(column.name, cells.plain_type(column.type)) for column in table.schema]
        self._table, self.schema, self.rows = table, pa.schema(plain), len(table)

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        table, step = self.with_columns(columns), 8 * ROWS_AT_ONCE

        def tables(batches: Batches, _: Tally) -> Iterator[pa.Table]:
            for number in task_numbers(batches):
                some = table(number * step, step)
                some = pa.table([cells.plain(own) for own in some.columns], some.column_names)
                yield from gathered(map(pa.table, some.to_batches(ROWS_AT_ONCE)))

        return [Reading(self.rows // step + 1, tables)]

    def with_columns(self, columns: Sequence[str]) -> Callable[[int, int], pa.Table]:
        """What gives a task so many rows from a first one."""
        return self._table.select(list(columns)).slice


class PandasScan(TableScan):
    """A pandas DataFrame. Tasks convert their own rows, of the columns in use."""

    def __init__(self, frame: "pd.DataFrame", name: str) -> None:
        named = [one for one in frame.index.names if one is not None and one not in frame.columns]
        frame = frame.reset_index(named) if named else frame
        columns = [(str(key), _for_arrow(own)) for key, own in frame.items()]
        self._columns, self._name = dict(columns), name
        kinds = [(key, cells.plain_type(_arrow_type(own))) for key, own in columns]
        self.schema, self.rows = pa.schema(kinds), len(frame)

    def with_columns(self, columns: Sequence[str]) -> Callable[[int, int], pa.Table]:
        used = {name: (self._columns[name], self.schema.field(name).type) for name in columns}
        return partial(_from_pandas, used, self._name)


@dataclass
class UnnestedScan(Scan):
    """One row for each element of an array of structs, as `recommendForAllUsers` gives them."""

    inner: Scan
    column: str
    fields: list[str]
    """The names under which the structs' fields appear as columns."""
    schema: pa.Schema
    rows: int

    @classmethod
    def if_nested(cls, scan: Scan, table: CandidateTable) -> Scan:
        arrays = [
            column
            for column in scan.schema
            if pa.types.is_struct(getattr(column.type, "value_type", column.type))
            and hasattr(column.type, "value_field")
        ]
        if len(arrays) != 1 or folded(table.item) in map(folded, scan.schema.names):
            return scan
        inner = list(arrays[0].type.value_type)
        names = [field.name for field in inner]
        if table.score == "score" and "score" not in map(folded, names):
            names = ["score" if name == "rating" else name for name in names]
        outer = [one for one in scan.schema if one.name not in (arrays[0].name, *names)]
        schema = pa.schema([*outer, *map(pa.Field.with_name, inner, names)])
        return cls(scan, arrays[0].name, names, schema, scan.rows * _CANDIDATES_A_ROW)

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        outer = [name for name in columns if name not in self.fields]
        return [
            Reading(source, partial(_unnested, tables, self.column, self.fields, list(columns)))
            for source, tables in self.inner.start(engine, [*outer, self.column])
        ]

    def unsplit(self) -> Self:
        return replace(self, inner=self.inner.unsplit())


def _unnested(
    tables: Any, column: str, fields: list[str], columns: list[str], batches: Batches, tally: Tally
) -> Iterator[pa.Table]:
    for rows in tables(batches, tally):
        arrays = rows[column].combine_chunks()
        lengths = pc.list_value_length(arrays).fill_null(0).to_numpy()
        tally.leave_out("no candidates", np.sum(lengths == 0))
        owners = np.repeat(np.arange(len(rows)), lengths)
        inner = dict(zip(fields, arrays.flatten().flatten(), strict=True))
        yield pa.table(
            {name: inner[name] if name in inner else rows[name].take(owners) for name in columns}
        )


def _for_arrow(column: "pd.Series") -> "pd.Series":
    """Spark's `Row`s as dicts, which keep their fields' names; UUIDs and intervals as text."""
    if column.dtype.name == "category" and column.cat.categories.dtype.name == "interval":
        return column.cat.rename_categories(str)
    if column.dtype != object:
        return column
    some = column.iloc[:_CELLS_LOOKED_AT].tolist()
    inner = [one for cell in some if isinstance(cell, list | np.ndarray) for one in cell[:1]]
    if any(hasattr(one, "asDict") for one in inner):
        return column.map(lambda rows: [row.asDict(True) for row in rows], na_action="ignore")
    if any(isinstance(cell, UUID) for cell in some):
        return column.map(str, na_action="ignore")
    return column


def _arrow_type(column: "pd.Series") -> pa.DataType:
    """Text for an empty column, and for one of mixed types, which fails if it is ever used."""
    some = column.iloc[:_CELLS_LOOKED_AT]
    try:
        kind = pa.array(some, from_pandas=True).type
        if column.dtype == object and kind != pa.string():
            kind = pa.array(column, from_pandas=True).type
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return pa.string()
    return pa.string() if kind == pa.null() else kind


def _from_pandas(
    columns: dict[str, tuple["pd.Series", pa.DataType]], table: str, first: int, count: int
) -> pa.Table:
    arrays = {}
    for name, (column, kind) in columns.items():
        try:
            some = column.iloc[first : first + count]
            is_object = some.dtype == object
            arrays[name] = _of_objects(some.to_numpy(), kind) if is_object else pa.array(some)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"{table} cannot be read: column {name!r}: {error}. Give each column one type."
            ) from None
    return pa.table(arrays)


def _of_objects(objects: Array, kind: pa.DataType) -> pa.Array:
    """Where cells repeat the same Python objects, as ids do, each object is converted once."""
    addresses = pa.array(np.frombuffer(objects.tobytes(), np.uintp))
    sample = addresses[: 10 * _CELLS_LOOKED_AT]
    if 2 * len(sample.unique()) > len(sample):
        return pa.array(objects, kind, from_pandas=True)
    codes = addresses.dictionary_encode()
    rows = np.empty(len(codes.dictionary), np.intp)
    rows[codes.indices.to_numpy()] = np.arange(len(objects))
    return pa.array(objects[rows], kind, from_pandas=True).take(codes.indices)


def read_all(
    engine: Engine, scan: Scan, columns: Sequence[str], keep: bool
) -> tuple[list[pa.Table], Tally]:
    """The count of all rows and, with `keep`, the rows themselves, on the driver."""

    def work(tables: Iterator[pa.Table], tally: Tally) -> Iterator[pa.Table | Tally]:
        for rows in tables:
            tally.kept += len(rows)
            if keep:
                yield rows
        yield tally

    found = [
        one for reading in scan.start(engine, columns) for one in engine.collect(reading.feed(work))
    ]
    tallies = (one for one in found if isinstance(one, Tally))
    return [one for one in found if isinstance(one, pa.Table)], sum(tallies, Tally())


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
