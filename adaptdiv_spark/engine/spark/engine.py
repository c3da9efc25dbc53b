"""The engine on a SparkSession, which it never stops and leaves as it found it.

Two things differ by session. A value is *shared* by a broadcast, or else in the request or a
scratch file. Blocks are *kept* by `persist`, or else in scratch files.

In local mode, large values and results pass through temporary files: the JVM would only copy them.
"""

import pickle
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial, reduce
from itertools import groupby
from typing import Any

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from adaptdiv_spark.engine.interface import Batches, Blocks, BlockTable, BlockType, Engine, Feed
from adaptdiv_spark.engine.spark import preflight
from adaptdiv_spark.engine.spark.blocks import Numbered, SparkBlocks, field_names
from adaptdiv_spark.engine.spark.failures import SPARK_ERRORS, spark_errors
from adaptdiv_spark.engine.spark.frames import Frames
from adaptdiv_spark.engine.spark.hadoop import HadoopStorage
from adaptdiv_spark.engine.spark.remote_storage import RemoteStorage
from adaptdiv_spark.engine.spark.scratch import Stored, size_of
from adaptdiv_spark.engine.spark.session import is_connect, on_one_machine
from adaptdiv_spark.engine.spark.tasks import binary, blob_row, blob_rows, blob_schema, task
from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.io.arrow_storage import ArrowStorage
from adaptdiv_spark.io.storage import Storage

_MOST_BLOCKS_A_TASK = 16
_MOST_BYTES_IN_A_REQUEST = 2**25 + 2**20
_BYTES_A_RESULT_ROW = 2**24


class SparkEngine(Engine):
    name = "spark"

    def __init__(self, spark: SparkSession, scratch: str, is_callers: bool) -> None:
        super().__init__()
        self.spark, self.connect, self._is_callers = spark, is_connect(spark), is_callers
        with spark_errors():
            preflight.check_version(spark)
            self.one_machine = on_one_machine(spark)
            if self.connect or not self.one_machine:
                preflight.check_executors(spark)
            if self.connect:
                spread = spark.range(2**16).select(F.spark_partition_id()).tail(1)
                self.storage, self.cores = RemoteStorage(self.collect), spread[0][0] + 1
            else:
                self.storage, self.cores = (
                    HadoopStorage(spark),
                    spark.sparkContext.defaultParallelism,
                )
        self._scratch_path, self._frames = scratch, Frames(self)
        self._partition_keys = cache(self._find_partition_keys)
        self._temporary = None
        if self.one_machine and not self.connect:
            folder = tempfile.TemporaryDirectory(prefix="adaptdiv-", ignore_cleanup_errors=True)
            self._temporary = self.resources.enter_context(folder)

    def frames(self, needed_by: str) -> Frames:
        return self._frames

    def collect(self, feed: Feed) -> list[Any]:
        with self.sharing(feed.work) as fetch:
            return self.gather(self.rows_of(feed), lambda batches: fetch()(batches))

    def shuffle(
        self,
        feeds: Sequence[Feed],
        count: int,
        build: Callable[[list[Any]], BlockType],
        kind: type[BlockType],
    ) -> Blocks[BlockType]:
        """Records cross the JVM as a few large blobs, never as rows."""

        def pieces_of(feed: Feed) -> DataFrame:
            fetch = self.share(feed.work)
            dealt = task(lambda rows: (blob_row(n, {"piece": piece}) for n, piece in fetch()(rows)))
            return self.rows_of(feed).mapInArrow(dealt, blob_schema(["piece"]))

        def built(batches: Batches) -> Numbered:
            for number, rows in groupby(blob_rows(batches), lambda row: row[0]):
                yield number, build([values["piece"] for _, values in rows])

        homes = self._homes_for(count)
        with self._frames.query_settings():
            pieces = reduce(lambda left, right: left.union(right), map(pieces_of, feeds))
            return self.keep(self.sent_home(pieces, count, homes), built, kind, count, homes)

    def rows_of(self, feed: Feed) -> DataFrame:
        if isinstance(feed.source, int):
            return self.spark.range(0, feed.source, 1, max(min(feed.source, self._tasks(feed)), 1))
        return feed.source.rows

    def gather(self, rows: DataFrame, work: Callable[[Batches], Iterable[Any]]) -> list[Any]:
        """What `work` yields in each task. Our own errors leave no trace in Spark's logs."""
        folder = self._temporary

        def results(batches: Batches) -> Iterator[pa.RecordBatch]:
            try:
                values: Any = list(work(batches))
                if folder and size_of(values) > _MOST_BYTES_IN_A_REQUEST:
                    values = Stored.of(values, ArrowStorage(), folder)
            except AdaptdivError as error:
                values = error
            data = memoryview(pickle.dumps(values, protocol=5))
            for first in range(0, len(data), _BYTES_A_RESULT_ROW):
                chunk = binary(data[first : first + _BYTES_A_RESULT_ROW])
                yield pa.record_batch({"chunk": chunk})

        chunks, found = defaultdict(list), []
        with spark_errors(), self._frames.query_settings():
            sent = rows.mapInArrow(task(results), "chunk binary")
            for partition, chunk in sent.select(F.spark_partition_id(), "chunk").collect():
                chunks[partition].append(chunk)
        for partition in sorted(chunks):
            if isinstance(values := pickle.loads(b"".join(chunks.pop(partition))), AdaptdivError):
                raise values
            if isinstance(stored := values, Stored):
                values = stored.load()
                stored.delete(ArrowStorage())
            found += values
        return found

    def sent_home(self, rows: DataFrame, count: int, homes: int) -> DataFrame:
        """The rows in order of their block's number, with each home in one partition."""
        keys = F.array(*(F.lit(key).cast("long") for key in self._partition_keys(homes)))
        key = F.get(keys, (F.col("number") / (count // homes)).cast("int"))
        return rows.repartition(homes, key).sortWithinPartitions("number")

    @contextmanager
    def sharing(self, value: Any) -> Iterator[Callable[[], Any]]:
        """Gives a function by which tasks get the value, until the `with` block ends."""
        with ExitStack() as held:
            yield self.share(value, held)

    def share(self, value: Any, held: ExitStack | None = None) -> Callable[[], Any]:
        """As `sharing`, until the engine is closed."""
        # A caller's DataFrame may outlive the job, and must then still be computable.
        outlives = self._is_callers and not held
        if size_of(value) > _MOST_BYTES_IN_A_REQUEST:
            if self.connect:
                return self._filed(value, self.storage, self.scratch, held)
            if self._temporary and not outlives:
                return self._filed(value, ArrowStorage(), self._temporary, held)
        data = cloudpickle.dumps(value, protocol=5)
        if self.connect:
            return partial(pickle.loads, data)
        with spark_errors():
            broadcast = self.spark.sparkContext.broadcast(_Unpickled(data))
        free = broadcast.destroy if held else broadcast.unpersist
        (held or self.resources).callback(_quietly, free)
        return lambda: broadcast.value

    def keep(
        self,
        rows: DataFrame,
        make: Callable[[Batches], Numbered],
        kind: type[BlockType],
        count: int,
        homes: int,
    ) -> Blocks[BlockType]:
        """Compute the blocks that `make` gives in each task, and keep them."""
        names = field_names(kind)

        def as_rows(batches: Batches) -> Iterator[pa.RecordBatch]:
            for number, block in make(batches):
                yield blob_row(number, {name: getattr(block, name) for name in names})

        frame = rows.mapInArrow(task(as_rows), blob_schema(names))
        if not self._persist(frame):
            return self._keep_in_files(rows, make, kind, count, homes)
        free = cache(partial(_quietly, frame.unpersist))
        self.resources.callback(free)
        with spark_errors():
            frame.count()
        load = lambda batches, _: blob_rows(batches)  # noqa: E731
        return SparkBlocks(self, kind, frame, load, free, count, homes, names, ("number", *names))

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

    def _write_parts(self, table: BlockTable, folder: str) -> None:
        if self.storage.opens_in_tasks(folder):
            super()._write_parts(table, folder)
            return
        with spark_errors(f"Writing {folder}"):
            self._frames.of_blocks(table).write.parquet(folder)

    def _filed(
        self, value: Any, storage: Storage, folder: str, held: ExitStack | None
    ) -> Callable[[], Any]:
        stored = Stored.of(value, storage, folder)
        if held:
            held.callback(_quietly, partial(stored.delete, storage))
        else:
            self.has_scratch_files = True
        return stored.load

    def _persist(self, frame: DataFrame) -> bool:
        """Serverless compute refuses. And Connect finds a cache by planning the frame again, which
        under other settings than a query's would compute it anew, to another result."""
        with suppress(*SPARK_ERRORS):
            return not (self.connect and self._frames.changes_settings) and bool(frame.persist())
        return False

    def _keep_in_files(
        self,
        rows: DataFrame,
        make: Callable[[Batches], Numbered],
        kind: type[BlockType],
        count: int,
        homes: int,
    ) -> Blocks[BlockType]:
        names, folder, span = (
            field_names(kind),
            f"{self.scratch}/{uuid.uuid4().hex}",
            count // homes,
        )

        def store(batches: Batches) -> Numbered:
            for number, block in make(batches):
                values = {name: getattr(block, name) for name in names}
                yield number, {n: Stored.of(v, ArrowStorage(), folder) for n, v in values.items()}

        stored = dict(self.gather(rows, store))

        def load(batches: Batches, wanted: tuple[str, ...]) -> Numbered:
            for home in (home for batch in batches for home in batch["id"].to_pylist()):
                for number in filter(stored.__contains__, range(home * span, (home + 1) * span)):
                    yield number, {name: stored[number][name].load() for name in wanted}

        frame, free = self.spark.range(0, homes, 1, homes), partial(self.storage.delete, folder)
        return SparkBlocks(self, kind, frame, load, free, count, homes, names, ("id",))

    @cached_property
    def scratch(self) -> str:
        """A folder that is removed when the engine is closed."""
        folder, self.has_scratch_files = self.storage.absolute(self._scratch_path), True
        self.resources.callback(_quietly, partial(self.storage.delete, folder))
        return folder

    def _tasks(self, feed: Feed) -> int:
        """A Python task costs tens of milliseconds, so on one machine it takes several rows."""
        assert isinstance(feed.source, int)
        rounds = -(-feed.source // (self.cores * _MOST_BLOCKS_A_TASK))
        return self.cores * rounds if self.one_machine else feed.source

    def _homes_for(self, blocks: int) -> int:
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


class _Unpickled:
    """Turns into the pickle's value when it is unpickled. A broadcast cannot hold closures."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def _quietly(free: Callable[[], Any]) -> None:
    """Freeing fails once the session has ended, and must not hide why it did."""
    with suppress(AdaptdivError, AttributeError, *SPARK_ERRORS):
        free()
