"""One job: its session and config, the tables it opened, and what it must free at the end."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Self

from pyspark.sql import DataFrame, SparkSession

from adaptdiv_spark import __version__
from adaptdiv_spark.config import Config
from adaptdiv_spark.config.loading import ConfigSource, load_config, tree_of
from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.engine.spark.files import Files
from adaptdiv_spark.engine.spark.preflight import check_executors
from adaptdiv_spark.engine.spark.progress import Progress
from adaptdiv_spark.engine.spark.session import on_one_machine
from adaptdiv_spark.engine.spark.tables import OpenTable, open_table
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading.tally import Tally

_FRAME_KEYS = {
    "interactions": "interactions",
    "items": "items",
    "users": "users",
    "candidates": "candidates.file",
    "blocked": "rules.blocked",
    "test": "split.test_path",
    "lists": "evaluate.lists",
}


def new_id() -> str:
    """A name for a run or a model. Names sort by the time at which they were given."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}"[:-3] + f"Z-{uuid.uuid4().hex[:6]}"


class Job:
    """Leaving a `with` block frees all that the job persisted or broadcast."""

    def __init__(
        self, spark: SparkSession, config: Config, frames: Mapping[str, DataFrame] | None = None
    ) -> None:
        """`frames` stand in for tables of the config, by key: `interactions`, `rules.blocked`."""
        self.spark, self.config, self.frames = spark, config, frames or {}
        self.id, self.started = new_id(), datetime.now(UTC)
        self.files = Files(spark)
        self.resources = ExitStack()
        self.progress = Progress(spark)
        self.tables: dict[str, OpenTable] = {}
        self.tallies: dict[str, Tally] = {}
        self.seconds: dict[str, float] = {}
        self.notes: list[str] = []
        """What the user should know of the data, for the summary."""

    @classmethod
    def of(cls, spark: SparkSession, config: ConfigSource, frames: Mapping[str, DataFrame]) -> Self:
        """A job from the arguments of a Python call. A DataFrame implies its table's section."""
        if not frames:
            return cls(spark, load_config(config))
        tree = tree_of(config)
        tables = {
            f"attribute_{name}": f"attributes.{name}.table" for name in tree.get("attributes", {})
        }
        keys = _FRAME_KEYS | tables
        for name in frames:
            if name not in keys:
                raise InputError(f"{name} is no table. Pass DataFrames as {', '.join(keys)}.")
            section = tree
            for part in keys[name].split(".") if name != "test" else []:
                section = section.setdefault(part, {})
        if "candidates" in frames:
            tree["candidates"].setdefault("model", "file")
        return cls(spark, load_config(tree), {keys[name]: frame for name, frame in frames.items()})

    def __enter__(self) -> Self:
        if not on_one_machine(self.spark):
            with self.stage("preflight"):
                check_executors(self.spark)
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()

    def open(self, key: str, table: Table, names: Sequence[str] = ()) -> OpenTable:
        self.tables[key] = open_table(self.spark, key, table, self.frames.get(key), names)
        return self.tables[key]

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a stage and show its progress. A stage inside another is not counted twice."""
        start, inner = time.perf_counter(), sum(self.seconds.values())
        with self.progress.showing(name):
            yield
        spent = time.perf_counter() - start - (sum(self.seconds.values()) - inner)
        self.seconds[name] = self.seconds.get(name, 0) + spent

    def check_inputs_unchanged(self) -> None:
        """A lost block is rebuilt from the input, so a change could have mixed two versions."""
        for table in self.tables.values():
            if table.has_changed(self.files):
                raise InputError(
                    f"{table.name} changed during the run, so nothing was published. Run again "
                    "when it is complete."
                )

    def record(self) -> dict[str, Any]:
        """What every kind of job reports of itself."""
        libraries = {name: version(name) for name in ("numba", "numpy", "pyarrow")}
        return {
            "id": self.id,
            "started": self.started.isoformat(),
            "versions": {"adaptdiv": __version__, "spark": self.spark.version, **libraries},
            "rows": {key: tally.record() for key, tally in self.tallies.items()},
            "notes": self.notes,
            "seconds": {stage: round(spent, 2) for stage, spent in self.seconds.items()},
            "config": self.config.model_dump(mode="json", exclude_none=True),
        }
