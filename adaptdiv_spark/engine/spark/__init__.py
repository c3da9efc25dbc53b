"""The engine on a SparkSession, which it never stops and leaves as it found it.

How data moves depends on the session:

- In local mode, blocks, shared values and results are temporary files, which tasks map into
  memory. Spark schedules the tasks, and its JVM carries none of their data.
- On a cluster, they pass through the JVMs in chunks, which Spark spills to disk as it needs to.
- Connect has no broadcasts, and may refuse to cache. Scratch files stand in for both.
"""

import pickle
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from functools import cache, cached_property, partial, reduce
from itertools import groupby, starmap
from typing import Any

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from adaptdiv_spark.engine.interface import Batches, Blocks, BlockTable, BlockType, Engine, Feed
from adaptdiv_spark.engine.spark.blocks import Numbered, SparkBlocks
from adaptdiv_spark.engine.spark.frames import Frame, Frames
from adaptdiv_spark.engine.spark.session import (
    check_executors,
    check_memory,
    check_version,
    is_connect,
    setting,
)
from adaptdiv_spark.engine.spark.storage import HadoopStorage, RemoteStorage
from adaptdiv_spark.engine.spark.tasks import (
    CHUNKS,
    SPARK_ERRORS,
    Keyed,
    Stored,
    from_chunks,
    quietly,
    size_of,
    spark_errors,
    task,
    to_chunks,
)
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.io.storage import ArrowStorage

_MOST_BLOCKS_A_TASK = 16
_SMALL_PARTITIONS = {"spark.sql.adaptive.advisoryPartitionSizeInBytes": "16m"}
_BYTES_A_BROADCAST = 2**24
_MOST_BYTES_IN_A_REQUEST = 2**25 + 2**20
"""For one pass's shared value, and again for all that the job keeps. Connect allows 128 MB."""


class SparkEngine(Engine):
    name = "spark"

    def __init__(self, spark: SparkSession, scratch: str) -> None:
        super().__init__()
        self.spark, self.connect = spark, is_connect(spark)
        self.temporary = ""
        """In local mode, the folder that only this user's processes can open."""
        with spark_errors():
            check_version(spark)
            master = setting(spark, "spark.master") if self.connect else spark.sparkContext.master
            self.one_machine = str(master).split("[")[0] == "local"
            if self.connect or not self.one_machine:
                check_executors(spark)
            else:
                folder = tempfile.TemporaryDirectory(prefix="adaptdiv-", ignore_cleanup_errors=True)
                self.temporary, self.has_scratch_files = self.resources.enter_context(folder), True
            if self.connect:
                spread = spark.range(2**16).select(F.spark_partition_id()).tail(1)
                self.storage, self.cores = RemoteStorage(self.collect), spread[0][0] + 1
            else:
                self.storage = HadoopStorage(spark)
                self.cores = spark.sparkContext.defaultParallelism
        self._scratch_path, self._frames = scratch, Frames(self)
        self._partition_keys = cache(self._find_partition_keys)
        self._bytes_in_plans = 0

    def frames(self, needed_by: str) -> Frames:
        return self._frames

    def collect(self, feed: Feed) -> list[Any]:
        with self.sharing(feed.work) as fetch:
            return list(self.gather(Feed(feed.source, lambda batches: fetch()(batches))))

    def shuffle(
        self,
        feeds: Sequence[Feed],
        count: int,
        build: Callable[[list[Any]], BlockType],
        kind: type[BlockType],
    ) -> Blocks[BlockType]:
        groups = self._groups_for(count)
        if self.temporary:
            return self._shuffle_by_files(feeds, build, kind, count, groups)

        def sent(place: int, feed: Feed) -> DataFrame:
            fetch = self.share(feed.work)
            parts = Feed(feed.source, lambda rows: ((n, str(place), v) for n, v in fetch()(rows)))
            return self.chunks_of(parts).withColumn("sender", F.spark_partition_id())

        def built(batches: Batches) -> Numbered:
            for number, parts in groupby(from_chunks(batches), lambda part: part[0]):
                yield number, build([part for _, _, part in parts])

        with self._frames.query_settings():
            chunks = reduce(lambda left, right: left.union(right), starmap(sent, enumerate(feeds)))
            keys = F.array(*(F.lit(key).cast("long") for key in self._partition_keys(groups)))
            key = F.get(keys, (F.col("number") / (count // groups)).cast("int"))
            by_group = chunks.repartition(groups, key)
            ordered = Frame(by_group.sortWithinPartitions("number", "key", "sender", "place"))
            return self.keep(Feed(ordered, built), kind, count, groups)

    def keep(
        self, blocks: Feed, kind: type[BlockType], count: int, groups: int
    ) -> Blocks[BlockType]:
        """Compute the numbered blocks that the feed yields, and keep them."""
        names, make = tuple(field.name for field in fields(kind)), blocks.work  # type: ignore[arg-type]
        kept = partial(SparkBlocks, self, kind, names, count, groups)

        def by_field(batches: Batches) -> Keyed:
            return ((n, name, getattr(block, name)) for n, block in make(batches) for name in names)

        if not self.temporary and self._persist(
            cached := self.chunks_of(Feed(blocks.source, by_field))
        ):
            free = cache(partial(quietly, cached.unpersist))
            self.resources.callback(free)
            with spark_errors():
                cached.count()
            return kept(Frame(cached), lambda batches, _: from_chunks(batches), free)

        store, span = self._store(), count // groups
        to_files = Feed(blocks.source, lambda b: (((n, k), store(v)) for n, k, v in by_field(b)))
        stored = dict(self.gather(to_files))
        fetch = self.share(stored)

        def load(batches: Batches, wanted: tuple[str, ...]) -> Keyed:
            stored = fetch()
            for key in ((n, name) for n in _numbers_in(batches, span) for name in wanted):
                if key in stored:
                    yield *key, stored[key].load()

        return kept(groups, load, cache(partial(self._delete, *stored.values())))

    def gather(self, feed: Feed) -> Iterator[Any]:
        """What the feed yields, in order. Our own errors leave no trace in Spark's logs."""
        work = feed.work

        def results(batches: Batches) -> Iterator[Any]:
            try:
                yield list(work(batches))
            except AdaptdivError as error:
                yield error

        carry = self._by_files if self.temporary else self._by_chunks
        for values in carry(Feed(feed.source, results)):
            if isinstance(values, AdaptdivError):
                raise values
            yield from values

    def rows_of(self, feed: Feed) -> DataFrame:
        if isinstance(feed.source, int):
            return self.spark.range(0, feed.source, 1, self._tasks(feed.source))
        return feed.source.rows

    def chunks_of(self, feed: Feed) -> DataFrame:
        """The `Keyed` values that the feed yields, as rows of `CHUNKS`."""
        work = feed.work
        return self.rows_of(feed).mapInArrow(task(lambda rows: to_chunks(work(rows))), CHUNKS)

    @contextmanager
    def sharing(self, value: Any) -> Iterator[Callable[[], Any]]:
        """Gives a function by which tasks get the value, until the `with` block ends."""
        with ExitStack() as held:
            yield self.share(value, held)

    def share(self, value: Any, held: ExitStack | None = None) -> Callable[[], Any]:
        """As `sharing`, until the engine is closed."""
        if self.connect:
            # What the job keeps stays in its DataFrames' plans, and is sent with every request.
            size = size_of(value) + (0 if held else self._bytes_in_plans)
            if size <= _MOST_BYTES_IN_A_REQUEST:
                self._bytes_in_plans = self._bytes_in_plans if held else size
                return partial(pickle.loads, cloudpickle.dumps(value, protocol=5))
        elif not self.temporary:
            return self._broadcast(value, held)
        stored = Stored.of(value, self._files, self.temporary or self.scratch, not self.connect)
        if held:
            held.callback(self._delete, stored)
        return stored.load

    def check_memory(self, model_bytes: int) -> None:
        super().check_memory(model_bytes)
        if not self.temporary:
            check_memory(self.spark, model_bytes)

    def tasks_see(self, path: str) -> bool:
        if self.one_machine or not self.storage.opens_in_tasks(path):
            return True
        path = self.storage.absolute(path)
        return all(self.collect(Feed(self.cores, lambda _: [ArrowStorage().exists(path)])))

    def status(self) -> str:
        with suppress(*SPARK_ERRORS):
            tracker = None if self.connect else self.spark.sparkContext.statusTracker()
            for number in tracker.getActiveStageIds() if tracker else []:
                if tracker and (stage := tracker.getStageInfo(number)):
                    return f"{stage.numCompletedTasks} of {stage.numTasks} tasks"
        return super().status()

    def versions(self) -> dict[str, str]:
        return {"spark": self.spark.version}

    @cached_property
    def scratch(self) -> str:
        """A folder that all executors see, and that is removed when the engine is closed."""
        folder, self.has_scratch_files = self.storage.absolute(self._scratch_path), True
        self.resources.callback(quietly, partial(self.storage.delete, folder))
        return folder

    def _write_parts(self, table: BlockTable, folder: str) -> None:
        if self.storage.opens_in_tasks(folder):
            super()._write_parts(table, folder)
            return
        with spark_errors(f"Writing {folder}"):
            self._frames.of_blocks(table).write.parquet(folder)

    def _shuffle_by_files(
        self, feeds: Sequence[Feed], build: Any, kind: type[BlockType], count: int, groups: int
    ) -> Blocks[BlockType]:
        store, parts = self._store(), defaultdict(list)
        for source, work in feeds:
            to_files = Feed(source, lambda b, w=work: ((n, store(v)) for n, v in w(b)))  # type: ignore[misc]
            for number, part in self.collect(to_files):
                parts[number].append(part)
        listed, span = {number: store(own) for number, own in parts.items()}, count // groups

        def built(batches: Batches) -> Numbered:
            for number in filter(listed.__contains__, _numbers_in(batches, span)):
                yield number, build([part.load() for part in listed[number].load()])

        with self.sharing(built) as fetch:
            blocks = self.keep(Feed(groups, lambda batches: fetch()(batches)), kind, count, groups)
        self._delete(*listed.values(), *(part for own in parts.values() for part in own))
        return blocks

    def _by_files(self, feed: Feed) -> Iterator[Any]:
        """Each task's one result. It is loaded only when its turn comes."""
        store, (source, work) = self._store(), feed
        with spark_errors(), self._frames.query_settings():
            if isinstance(source, int):  # an RDD, as starting and planning SQL costs seconds
                numbers = self.spark.sparkContext.parallelize(range(source), self._tasks(source))
                run = task(lambda ids: map(store, work([pa.record_batch({"id": list(ids)})])))
                results = numbers.mapPartitions(run).collect()
            else:
                results = list(self._by_chunks(Feed(source, lambda rows: map(store, work(rows)))))
        for stored in results:
            yield stored.load()
            self._delete(stored)

    def _by_chunks(self, feed: Feed) -> Iterator[Any]:
        """Each task's one result, fetched by several jobs if the results are large."""
        work, by_task = feed.work, defaultdict(list)

        def checked(batches: Batches) -> Keyed:
            for data in (pickle.dumps(result, protocol=5) for result in work(batches)):
                yield 0, "", (zlib.crc32(data), data)

        chunks = self.chunks_of(Feed(feed.source, checked))
        chunks = chunks.select(F.spark_partition_id(), "place", "chunk")
        with spark_errors(), self._frames.query_settings():
            if self.connect or self.temporary:
                rows = iter(chunks.collect())
            else:  # Spark evens the rows out into small partitions, and sends one at a time
                with self._frames.settings(_SMALL_PARTITIONS):
                    # With a DataFrame's own iterator, Spark 4.3's driver keeps every partition.
                    rows = chunks.hint("rebalance").rdd.toLocalIterator()
            for sender, place, chunk in rows:
                by_task[sender].append((place, chunk))
        for sender in sorted(by_task):
            checksum, data = pickle.loads(b"".join(row[1] for row in sorted(by_task.pop(sender))))
            if zlib.crc32(data) != checksum:  # a task ran again between two of the jobs
                raise AdaptdivError("An executor was lost while it sent its results. Run again.")
            yield pickle.loads(data)

    def _broadcast(self, value: Any, held: ExitStack | None) -> Callable[[], Any]:
        """In several parts, as a JVM holds a broadcast whole before it can spill it."""
        data, parts = memoryview(cloudpickle.dumps(value, protocol=5)), []
        for first in range(0, len(data), _BYTES_A_BROADCAST):
            with spark_errors():
                part: list[Any] = [data[first : first + _BYTES_A_BROADCAST].tobytes()]
                parts.append(self.spark.sparkContext.broadcast(part))
            # A caller's DataFrame may outlive the job, and must then still be computable.
            (held or self.resources).callback(
                quietly, parts[-1].destroy if held else parts[-1].unpersist
            )

        def fetch() -> Any:
            """A worker keeps each part's list between tasks. The first then holds the value."""
            if isinstance(parts[0].value[0], bytes):
                whole = b"".join([part.value.pop() for part in parts])
                parts[0].value.append((pickle.loads(whole),))
            return parts[0].value[0][0]

        return fetch

    @property
    def _files(self) -> Any:
        return ArrowStorage() if self.temporary else self.storage

    def _store(self) -> Callable[[Any], Stored]:
        """A function by which a task puts a value into files."""
        folder, private = self.temporary or self.scratch, bool(self.temporary)
        return partial(Stored.of, storage=ArrowStorage(), folder=folder, private=private)

    def _delete(self, *values: Stored) -> None:
        paths = [file.path for stored in values for file in stored.files]
        if paths:
            quietly(partial(self._files.nearby, lambda files: list(map(files.delete, paths))))

    def _persist(self, frame: DataFrame) -> bool:
        """Serverless compute refuses. And Connect finds a cache by planning the frame again, which
        under other settings than a query's would compute it anew, to another result."""
        with suppress(*SPARK_ERRORS):
            return not (self.connect and self._frames.changes_settings) and bool(frame.persist())
        return False

    def _tasks(self, rows: int) -> int:
        """A Python task costs tens of milliseconds, so on one machine it takes several rows."""
        rounds = -(-rows // (self.cores * _MOST_BLOCKS_A_TASK))
        return max(min(rows, self.cores * rounds) if self.one_machine else rows, 1)

    def _groups_for(self, blocks: int) -> int:
        if not self.one_machine:
            return blocks
        even = self.cores if self.cores.bit_count() == 1 else 2 ** (self.cores.bit_length() + 1)
        return min(blocks, max(even, blocks // _MOST_BLOCKS_A_TASK))

    def _find_partition_keys(self, partitions: int) -> list[int]:
        """For each partition, a key that Spark hashes to it. A clash would cost time, no more."""
        if partitions == 1:
            return [0]
        keys = self.spark.range(0, 32 * partitions, 1, 1)
        with spark_errors():
            rows = keys.select(F.pmod(F.hash("id"), F.lit(partitions)), "id").collect()
        found = {row[0]: row[1] for row in rows}
        return [found.get(partition, partition) for partition in range(partitions)]


def _numbers_in(batches: Batches, span: int) -> Iterator[int]:
    """The block numbers of the groups whose own numbers the rows hold."""
    groups = (group for batch in batches for group in batch["id"].to_pylist())
    return (number for group in groups for number in range(group * span, (group + 1) * span))
