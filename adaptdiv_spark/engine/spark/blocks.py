"""Blocks on the executors, and the passes that run over them.

Consecutive blocks form a group, which one task works through. The number of groups depends on the
cores, so no result may depend on it: a sum always follows the binary tree of the block numbers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pyspark.sql import functions as F

from adaptdiv_spark.engine.interface import (
    Batches,
    Blocks,
    BlockType,
    ByItem,
    Derived,
    Feed,
    Shared,
    tree_sum,
    with_fields,
)
from adaptdiv_spark.engine.spark.tasks import Keyed, from_chunks

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark import SparkEngine
    from adaptdiv_spark.engine.spark.frames import Frame

Numbered = Iterator[tuple[int, Any]]

_FAN_IN = 32
"""How many partial sums of a range one task adds."""
_ITEMS_A_RANGE = 2**15
_BYTES_A_RANGE = 2**23


@dataclass(frozen=True)
class SparkBlocks(Blocks[BlockType]):
    engine: "SparkEngine"
    kind: type[BlockType]
    names: tuple[str, ...]
    count: int
    groups: int
    """Both are powers of two."""
    source: "int | Frame"
    """Cached rows of `CHUNKS` or, where the blocks are in files, the number of groups."""
    load: Callable[[Batches, tuple[str, ...]], Keyed]
    """Gives the named fields of a task's blocks, from its rows of `source`."""
    free: Callable[[], Any]

    def only(self, *names: str) -> Self:
        return replace(self, names=tuple(dict.fromkeys(names or self.names[:1])))

    def sum_numbered(self, work: Callable[[int, BlockType, Shared], Any], shared: Shared) -> Any:
        (source, blocks), span = self._numbered(), self.count // self.groups
        with self.engine.sharing((work, shared)) as fetch:

            def group_sums(batches: Batches) -> Numbered:
                work, shared = fetch()
                results = ((n, work(n, block, shared)) for n, block in blocks(batches))
                return (tree_sum(group) for _, group in groupby(results, lambda r: r[0] // span))

            if self.engine.temporary or self.groups == 1:
                return tree_sum(self.engine.gather(Feed(source, group_sums)))[1]
            return self._sum_by_ranges(Feed(source, group_sums), span)

    def derive(
        self, work: Callable[[BlockType, Shared], Derived], shared: Shared, kind: type[Derived]
    ) -> Blocks[Derived]:
        derived = self.map(lambda n, block, value: [(n, work(block, value))], shared)
        return self.engine.keep(derived, kind, self.count, self.groups)

    def feed(self, work: Callable[[BlockType], Iterable[Any]]) -> Feed:
        return self.map(lambda _, block, __: work(block), None)

    def map(self, work: Callable[[int, BlockType, Shared], Iterable[Any]], shared: Shared) -> Feed:
        """All that `work` yields for each numbered block. Nothing is computed yet."""
        (source, blocks), fetch = self._numbered(), self.engine.share((work, shared))

        def results(batches: Batches) -> Iterator[Any]:
            work, shared = fetch()
            for number, block in blocks(batches):
                yield from work(number, block, shared)

        return Feed(source, results)

    def release(self) -> None:
        self.free()

    def _numbered(self) -> Feed:
        """The blocks with their numbers. Fields that are not wanted never leave the JVM."""
        kind, load, names, source = self.kind, self.load, self.names, self.source
        if not isinstance(source, int):
            source = source._replace(rows=source.rows.where(F.col("key").isin(*names)))

        def blocks(batches: Batches) -> Numbered:
            for number, fields in groupby(load(batches, names), lambda field: field[0]):
                yield number, with_fields(kind, {name: value for _, name, value in fields})

        return Feed(source, blocks)

    def _sum_by_ranges(self, group_sums: Feed, span: int) -> Any:
        """Cut the sums into ranges of items, and let the executors add each range by itself."""
        work = group_sums.work
        ranges = Feed(
            group_sums.source,
            lambda rows: ((n, key, part) for n, total in work(rows) for key, part in _cut(total)),
        )
        while span < self.count:
            span *= _FAN_IN
            chunks = self.engine.chunks_of(ranges).repartition(
                "key", F.floor(F.col("number") / span)
            )
            ordered = chunks.sortWithinPartitions("key", "number", "place")
            ranges = Feed(self.engine.frames("").given(ordered, "Spark"), _adder(span))
        return _joined({key: part for _, key, part in self.engine.gather(ranges)})


def _adder(span: int) -> Callable[[Batches], Keyed]:
    def add_ranges(batches: Batches) -> Keyed:
        for (key, _), parts in groupby(from_chunks(batches), lambda p: (p[1], p[0] // span)):
            number, total = tree_sum((number, part) for number, _, part in parts)
            yield number, key, total

    return add_ranges


@dataclass(frozen=True)
class _Gap:
    """Stands in a sum where a value was cut into ranges."""

    path: str

    def __add__(self, other: "_Gap") -> "_Gap":
        assert self == other, "One block gave a large array where another gave something else."
        return self


def _cut(total: Any) -> Iterable[tuple[str, Any]]:
    """The sum's ranges, each under the key `first item:path`, and all the rest under ""."""
    ranges: dict[str, Any] = {}

    def without_ranges(value: Any, path: str) -> Any:
        if isinstance(value, ByItem):
            for first in range(0, max(value.end, 1), _ITEMS_A_RANGE):
                ranges[f"{first}:{path}"] = value.between(first, first + _ITEMS_A_RANGE)
        elif isinstance(value, np.ndarray) and value.nbytes > _BYTES_A_RANGE:
            step = max(_BYTES_A_RANGE * len(value) // value.nbytes, 1)
            for first in range(0, len(value), step):
                ranges[f"{first}:{path}"] = value[first : first + step]
        else:
            return _each_member(value, lambda one, key: without_ranges(one, f"{path}/{key!r}"))
        return _Gap(path)

    return [("", without_ranges(total, "")), *ranges.items()]


def _joined(parts: dict[str, Any]) -> Any:
    """The reverse of `_cut`."""
    rest, by_path = parts.pop("", None), defaultdict(list)
    for key in sorted(parts, key=lambda key: int(key.partition(":")[0])):
        by_path[key.partition(":")[2]].append(parts.pop(key))

    def filled(value: Any, _: Any = None) -> Any:
        if not isinstance(value, _Gap):
            return _each_member(value, filled)
        ranges = by_path.pop(value.path)
        return ranges[0].joined(ranges) if isinstance(ranges[0], ByItem) else np.concatenate(ranges)

    return filled(rest)


def _each_member(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Goes through dicts and tuples, as `add` does. `change` is given a member and its key."""
    if isinstance(value, dict):
        return {key: change(member, key) for key, member in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([change(one, n) for n, one in enumerate(value)])
    return value
