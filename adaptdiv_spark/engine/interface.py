"""What the steps of a job may ask of an engine: storage, one shuffle, and passes over blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import pyarrow as pa

from adaptdiv_spark.engine import machine
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import Storage

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark.frames import Frame, Frames

Batches = Iterable[pa.RecordBatch]
BlockType = TypeVar("BlockType")
Derived = TypeVar("Derived")
Shared = TypeVar("Shared")


class Feed(NamedTuple):
    """The map side of a job: rows that are spread over tasks, and what a task makes of them."""

    source: "int | Frame"
    """A Spark DataFrame, or a count that stands for the rows `id` = 0, 1 and so on."""
    work: Callable[[Batches], Iterable[Any]]
    """Is called in each task with some of the source's rows."""


class ByItem(ABC):
    """A sum that grows with the catalogue, and can be added up one range of items at a time.

    A class need not inherit from this: any that has `between` counts. Arrays are cut by rows.
    """

    end: int
    """One more than the highest item that it holds."""

    @abstractmethod
    def between(self, first: int, end: int) -> Self: ...

    @staticmethod
    @abstractmethod
    def joined(ranges: list[Any]) -> Any: ...

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "between") and hasattr(other, "joined")


class Blocks(ABC, Generic[BlockType]):
    """Numbered blocks, kept where the engine works on them. A block is a dataclass with slots.

    Which users share a block depends on the data alone, and no result depends on the cores. Work
    may run on several threads at once, so it must change neither its block nor the shared value.
    """

    @abstractmethod
    def only(self, *fields: str) -> Self:
        """The same blocks, of which a pass moves just these fields. Reading another one raises."""

    @abstractmethod
    def sum_numbered(self, work: Callable[[int, BlockType, Shared], Any], shared: Shared) -> Any:
        """As `sum`, for work that needs the block's number."""

    @abstractmethod
    def derive(
        self, work: Callable[[BlockType, Shared], Derived], shared: Shared, kind: type[Derived]
    ) -> "Blocks[Derived]":
        """New blocks of the dataclass `kind`, computed now and kept."""

    @abstractmethod
    def feed(self, work: Callable[[BlockType], Iterable[Any]]) -> Feed:
        """The blocks as the input of another shuffle: `work` yields (number, part) for each."""

    @abstractmethod
    def release(self) -> None:
        """Free the blocks' memory. Closing the engine does so too."""

    def sum(self, work: Callable[[BlockType, Shared], Any], shared: Shared) -> Any:
        """The total of `work` over all blocks, as `tree_sum` adds them."""
        return self.sum_numbered(lambda _, block, value: work(block, value), shared)


class BlockTable(NamedTuple):
    """A table that is made block by block, when it is asked for."""

    blocks: Blocks[Any]
    rows: Callable[[Any, Any], pa.Table]
    """Gives a block's rows from the block and `shared`. A column may be dictionary-encoded."""
    shared: Any
    schema: pa.Schema

    def collect(self) -> pa.Table:
        """All rows, on the driver."""
        rows, schema = self.rows, self.schema
        parts = self.blocks.sum(lambda block, value: [rows(block, value).cast(schema)], self.shared)
        return pa.concat_tables(parts or [schema.empty_table()])


class Engine(ABC):
    """Leaving its `with` block frees all that it holds."""

    name: ClassVar[str]
    storage: Storage
    cores: int
    has_scratch_files = False
    """If so, a DataFrame of its blocks cannot be computed once the engine is closed."""

    def __init__(self) -> None:
        self.resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.resources.__exit__(*error)

    @abstractmethod
    def collect(self, feed: Feed) -> list[Any]:
        """All that the feed's work yields, on the driver and in the order of the source."""

    @abstractmethod
    def shuffle(
        self,
        feeds: Sequence[Feed],
        count: int,
        build: Callable[[list[Any]], BlockType],
        kind: type[BlockType],
    ) -> Blocks[BlockType]:
        """Make each block from the parts that the feeds yield for it, as (number, part).

        `count` is a power of two above every number. A number without a part gets no block.
        """

    def write(self, table: BlockTable, folder: str) -> None:
        """Write Parquet files, and `_SUCCESS` after them."""
        self._write_parts(table, self.storage.absolute(folder))
        self.storage.write(f"{folder}/_SUCCESS", b"")

    def frames(self, needed_by: str) -> "Frames":
        """What only Spark has: SQL, catalog tables, Hadoop's file systems and `pyspark.ml`."""
        raise InputError(f'{needed_by} needs Spark. Set engine = "spark".')

    def sql_on(self, table: pa.Table, expression: str, key: str = "The expression") -> pa.Array:
        """The value of a Spark SQL expression for each row. `key` names it in messages."""
        return self.frames(key).evaluate(table, expression, key)

    def check_memory(self, model_bytes: int) -> None:
        """Raise if a model of this size cannot be trained. It is called before training starts."""
        # This process holds the model, the sums of a pass, and the next model that they give.
        if 3 * model_bytes > (memory := machine.memory()):
            raise InputError(
                f"Training needs more than {3 * model_bytes / 2**30:.1f} GB, and this machine or "
                f"container has {memory / 2**30:.1f} GB. Give it more (on a cluster, with "
                "spark.driver.memoryOverhead), or lower the model's `factors`."
            )

    def tasks_see(self, path: str) -> bool:
        """Whether every task finds this file. On a cluster, a local path needs a shared disk."""
        return True

    def status(self) -> str:
        """How far the present pass has come."""
        return "working"

    def versions(self) -> dict[str, str]:
        """Of the software that the engine runs on, for the record."""
        return {}

    def _write_parts(self, table: BlockTable, folder: str) -> None:
        rows = table.rows

        def write_part(number: int, block: Any, shared: Any) -> None:
            from adaptdiv_spark.io.storage import ArrowStorage

            # Replaced in one step, so that a task that is tried again leaves no half file.
            part = _parquet(rows(block, shared))
            ArrowStorage().replace(f"{folder}/part-{number:05}.parquet", part)

        table.blocks.sum_numbered(write_part, table.shared)


def with_fields(kind: type[BlockType], values: dict[str, Any]) -> BlockType:
    """A block that has only some of its fields."""
    block = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(block, name, value)
    return block


def _parquet(table: pa.Table) -> memoryview:
    import pyarrow.parquet as pq

    repeating = [column.name for column in table.schema if not pa.types.is_floating(column.type)]
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=repeating, store_schema=False)
    return memoryview(sink.getvalue())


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

    Any aligned range of numbers is a subtree, so summing such ranges first changes no rounding.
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
