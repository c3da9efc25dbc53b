"""The engine for one machine: blocks in memory, and a pool of threads. It needs no Java."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from adaptdiv_spark.engine import machine
from adaptdiv_spark.engine.interface import (
    Batches,
    Blocks,
    BlockType,
    Derived,
    Engine,
    Feed,
    Shared,
    tree_sum,
    with_fields,
)
from adaptdiv_spark.io.storage import ArrowStorage


class ProcessEngine(Engine):
    name = "process"

    def __init__(self, cores: int | None = None) -> None:
        super().__init__()
        self.storage, self.cores = ArrowStorage(), cores or machine.cores()
        self._done = self._tasks = 0

    def collect(self, feed: Feed) -> list[Any]:
        with self.running(_tasks_of(feed)) as results:
            return [value for values in results for value in values]

    def shuffle(
        self,
        feeds: Sequence[Feed],
        count: int,
        build: Callable[[list[Any]], BlockType],
        kind: type[BlockType],
    ) -> Blocks[BlockType]:
        parts = defaultdict(list)
        with self.running([task for feed in feeds for task in _tasks_of(feed)]) as results:
            for dealt in results:
                for number, part in dealt:
                    parts[number].append(part)
        # Each block's parts are freed as it is built, so that the log is never held twice.
        return self.blocks(sorted(parts), lambda number: build(parts.pop(number)))

    def blocks(self, numbers: Sequence[int], make: Callable[[int], BlockType]) -> Blocks[BlockType]:
        with self.running([partial(make, number) for number in numbers]) as results:
            blocks = ProcessBlocks(self, dict(zip(numbers, results, strict=True)))
        self.resources.callback(blocks.release)
        return blocks

    @contextmanager
    def running(
        self, tasks: Sequence[Callable[[], Any]], most_held: int = sys.maxsize
    ) -> Iterator[Iterator[Any]]:
        """The tasks' results in order. At most `most_held` are running, or wait with a result.

        No task is still running when the `with` block has ended, even after an interrupt.
        """

        def results() -> Iterator[Any]:
            ahead, unsent = deque[Future[Any]](), deque(tasks)
            for self._done in range(len(tasks)):
                while unsent:
                    room = min(most_held - sum(map(_holds_memory, ahead)), len(unsent))
                    ahead.extend(pool.submit(unsent.popleft()) for _ in range(room))
                    if ahead[0].done():
                        break
                    wait([one for one in ahead if not one.done()], return_when=FIRST_COMPLETED)
                yield ahead.popleft().result()

        self._tasks, pool = len(tasks), ThreadPoolExecutor(self.cores, "adaptdiv")
        # One thread each, as in a task of Spark, so that the rounding is the same.
        with machine.one_blas_thread():
            try:
                yield results()
            finally:
                pool.shutdown(cancel_futures=True)
                self._tasks = 0

    def status(self) -> str:
        return f"{self._done} of {self._tasks} tasks" if self._tasks else super().status()


@dataclass(frozen=True)
class ProcessBlocks(Blocks[BlockType]):
    engine: ProcessEngine
    by_number: dict[int, BlockType]
    fields: tuple[str, ...] | None = None

    def only(self, *fields: str) -> Self:
        return replace(self, fields=fields)

    def sum_numbered(self, work: Callable[[int, BlockType, Shared], Any], shared: Shared) -> Any:
        tasks = [partial(work, number, self._block(number), shared) for number in self.by_number]
        with self.engine.running(tasks, most_held=2 * self.engine.cores) as results:
            return tree_sum(zip(self.by_number, results, strict=True))[1]

    def derive(
        self, work: Callable[[BlockType, Shared], Derived], shared: Shared, kind: type[Derived]
    ) -> Blocks[Derived]:
        return self.engine.blocks(list(self.by_number), lambda n: work(self._block(n), shared))

    def feed(self, work: Callable[[BlockType], Iterable[Any]]) -> Feed:
        numbers = list(self.by_number)

        def parts(batches: Batches) -> Iterator[Any]:
            for place in (place for batch in batches for place in batch["id"].to_pylist()):
                yield from work(self._block(numbers[place]))

        return Feed(len(numbers), parts)

    def release(self) -> None:
        self.by_number.clear()

    def _block(self, number: int) -> BlockType:
        """Without the other fields, so that work which would fail on Spark fails here too."""
        block = self.by_number[number]
        if self.fields is None:
            return block
        return with_fields(type(block), {name: getattr(block, name) for name in self.fields})


def _holds_memory(task: Future[Any]) -> bool:
    """A pass over a sample gives None for most blocks, and those must not hold up the others."""
    return not task.done() or task.result() is not None


def _tasks_of(feed: Feed) -> list[Callable[[], list[Any]]]:
    def task(number: int) -> list[Any]:
        return list(feed.work([pa.record_batch({"id": [number]})]))

    assert isinstance(feed.source, int)
    return [partial(task, number) for number in range(feed.source)]
