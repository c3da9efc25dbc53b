"""The one shuffle: from tables of records to blocks of users.

Records cross the JVM as a few large binary cells, never as rows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from adaptdiv_spark.engine.spark.blocks import Block, Blocks, add, row_schema, to_row
from adaptdiv_spark.engine.spark.scans import Batches
from adaptdiv_spark.engine.spark.session import on_one_machine
from adaptdiv_spark.engine.spark.tables import OpenTable, data_errors
from adaptdiv_spark.engine.spark.tasks import from_cell, task, to_cells
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading.tally import Tally
from adaptdiv_spark.users import grouping

_MOST_BLOCKS_A_TASK = 16


class Input(NamedTuple):
    """A table that has a user column, and how its cells become records."""

    table: OpenTable
    read: Callable[[pa.Table, Tally], pa.Table]


def shuffle(
    spark: SparkSession,
    inputs: Mapping[str, Input],
    finish: Callable[[Block], Block],
    parts: Sequence[str],
    resources: ExitStack,
) -> tuple[Blocks, dict[str, Tally]]:
    """Read the inputs into persisted blocks, and raise if any of them is bad.

    `finish` gets a block with `ids`, `keys` and a `Part` for each input, and returns the `parts`.
    """
    rows = sum(table.scan.rows for table, _ in inputs.values())
    while True:
        with ExitStack() as attempt, data_errors(", ".join(t.name for t, _ in inputs.values())):
            count = grouping.block_count(rows)
            blocks = _blocks(spark, inputs, finish, parts, count, attempt)
            tallies = blocks.only("tallies").sum(lambda block, _: block["tallies"], None) or {}
            tallies = {name: tallies.get(name, Tally()) for name in inputs}
            torn = [inputs[name].table for name, tally in tallies.items() if tally.torn]
            for table in torn:
                table.scan = table.scan.unsplit()
            if torn:
                continue
            for name, tally in tallies.items():
                inputs[name].table.check(tally)
            # The rows of text were estimated. Blocks must follow from the data, not from its form,
            # so an estimate that gave another number of blocks means reading again.
            rows = sum(tally.rows for tally in tallies.values())
            if grouping.block_count(rows) == count:
                resources.enter_context(attempt.pop_all())
                return Blocks(
                    blocks.only(*parts).frame, count, blocks.partitions, resources
                ), tallies


def _blocks(
    spark: SparkSession,
    inputs: Mapping[str, Input],
    finish: Callable[[Block], Block],
    parts: Sequence[str],
    count: int,
    resources: ExitStack,
) -> Blocks:
    names, columns = list(inputs), [*parts, "tallies"]

    @task
    def build(pieces: pa.Table) -> pa.Table:
        records = defaultdict(list)
        tallies: dict[str, Tally] = {}
        for name, piece in map(from_cell, pieces["piece"]):
            if isinstance(piece, Tally):
                tallies = add(tallies, {name: piece})
            else:
                records[name].append(piece)
        ids, keys, found = grouping.group({n: pa.concat_tables(r) for n, r in records.items()})
        absent = {name: grouping.empty_part(len(ids)) for name in names}
        block = finish({"ids": ids, "keys": keys, **absent, **found})
        number = pieces["number"][0].as_py()
        return pa.table(to_row(number, {**block, "tallies": tallies}, columns))

    partitions = _partitions(spark, count)
    pieces = reduce(DataFrame.union, (_pieces(spark, *item, count) for item in inputs.items()))
    homed = pieces.withColumn("home", (F.col("number") / (count // partitions)).cast("int"))
    groups = homed.repartitionById(partitions, "home").groupBy("home", "number")
    frame = groups.applyInArrow(build, row_schema(columns))
    return Blocks(frame, count, partitions, resources).persisted()


def _pieces(spark: SparkSession, name: str, source: Input, count: int) -> DataFrame:
    """Each task's records for each block. Its tally travels with them, to block 0."""
    roles, read = source.table.roles(), source.read
    columns = list(dict.fromkeys(roles.values()))
    carrier, decoder = source.table.scan.start(spark, columns)

    def row(number: int, piece: pa.Table | Tally) -> pa.RecordBatch:
        return pa.record_batch(
            {"number": pa.array([number], pa.int32()), "piece": to_cells([(name, piece)])}
        )

    @task
    def deal(batches: Batches) -> Iterator[pa.RecordBatch]:
        tally = Tally()
        try:
            cells = decoder.decode(batches, columns, tally)
            by_role = (
                pa.table({role: raw[column] for role, column in roles.items()}) for raw in cells
            )
            records = (read(raw, tally) for raw in by_role)
            yield from (row(number, piece) for number, piece in grouping.deal(records, count))
        except InputError as error:
            tally.error = str(error)
        yield row(0, tally)

    return carrier.mapInArrow(deal, row_schema(["piece"]))


def _partitions(spark: SparkSession, blocks: int) -> int:
    """A Python task costs tens of milliseconds, so on one machine a task takes several blocks."""
    if not on_one_machine(spark):
        return blocks
    cores = spark.sparkContext.defaultParallelism
    even = cores if cores.bit_count() == 1 else 2 ** (cores.bit_length() + 1)
    return min(blocks, max(even, blocks // _MOST_BLOCKS_A_TASK))
