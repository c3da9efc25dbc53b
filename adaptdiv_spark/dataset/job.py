"""One job: its config and engine, the tables that it opened, and what it reports of itself.

Logs how a stage is going, so that a long one is never silent.
"""

import copy
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Self

import numba
import numpy as np
import pyarrow as pa

from adaptdiv_spark import __version__
from adaptdiv_spark.config import Config, ConfigSource, load_config, tree_of
from adaptdiv_spark.dataset.engine_choice import why_spark, why_too_large
from adaptdiv_spark.engine.choosing import is_spark_frame, start_engine
from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io.opening import OpenTable, open_table
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.redaction import redacted, without_passwords

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("adaptdiv")


class Progress:
    def __init__(self, status: Callable[[], str]) -> None:
        self._status = status
        self._open: list[str] = []
        self.detail = ""
        """Said in place of the count of tasks, while the stage lasts."""

    @contextmanager
    def showing(self, stage: str) -> Iterator[None]:
        start, done = time.perf_counter(), threading.Event()

        def beat() -> None:
            while not done.wait(_SECONDS_BETWEEN_LINES):
                if self._open[-1:] == [stage]:
                    elapsed = time.perf_counter() - start
                    log.info("%s: %s, %.0f s so far", stage, self.detail or self._status(), elapsed)

        self._open.append(stage)
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._open.pop()
            self.detail = ""
        log.info("%s: done in %.1f s", stage, time.perf_counter() - start)


_KEYS_OF_TABLES = {
    "interactions": "interactions",
    "items": "items",
    "users": "users",
    "candidates": "candidates.file",
    "blocked": "rules.blocked",
    "shown": "fatigue.shown",
    "test": "split.test_path",
    "lists": "evaluate.lists",
}


def new_id() -> str:
    """A name for a run or a model. Names sort by the time at which they were given."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}"[:-3] + f"Z-{uuid.uuid4().hex[:6]}"


class Job:
    """A config at work. Neither it nor its config is ever replaced: see `with_config`.

    Entering a `with` block starts the engine, and leaving it frees all that the job holds.
    """

    def __init__(
        self,
        session: Any,
        config: Config,
        given: Mapping[str, Any] | None = None,
        reads: bool = True,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """`session` is a SparkSession or None. `given` tables stand in for those of the config, by
        key: `interactions`, `rules.blocked`. A job that `reads` no table may need no Spark.
        `aliases` has the names by which the caller knows config keys, for messages."""
        self.aliases = aliases or {}
        self._config, self.given, self._reads = config, given or {}, reads
        self._engines: list[Engine] = []
        """Those that are open. `auto` may move from `process` to Spark."""
        sessions = (table.sparkSession for table in self.given.values() if is_spark_frame(table))
        self.session = next(sessions, None) if session is None else session
        """The caller's."""
        self.id, self._started = new_id(), datetime.now(UTC)
        self.progress = Progress(lambda: self.engine.status())
        self.tables: dict[str, OpenTable] = {}
        self.tallies: dict[str, Tally] = {}
        self.seconds: dict[str, float] = {}
        self.notes: list[str] = []
        """What the user should know of the data, for the summary."""

    @classmethod
    def of(
        cls,
        session: Any,
        config: ConfigSource,
        given: Mapping[str, Any],
        aliases: Mapping[str, str] | None = None,
    ) -> Self:
        """A job from the arguments of a Python call. A table implies its section."""
        if session is not None and not hasattr(session, "createDataFrame"):
            raise InputError(
                f"The first argument is a SparkSession or None, not a {type(session).__name__}."
            )
        if not given:
            return cls(session, load_config(config))
        tree = tree_of(config)
        tables = {
            f"attribute_{name}": f"attributes.{name}.table" for name in tree.get("attributes", {})
        }
        keys = _KEYS_OF_TABLES | tables
        for name in given:
            if name not in keys:
                raise InputError(f"{name} is no table. Pass DataFrames as {', '.join(keys)}.")
            section = tree
            for part in keys[name].split(".") if name != "test" else []:
                section = section.setdefault(part, {})
        if "candidates" in given:
            tree["candidates"].setdefault("model", "file")
        by_key = {keys[name]: table for name, table in given.items()}
        return cls(session, load_config(tree), by_key, aliases=aliases)

    def __enter__(self) -> Self:
        self._start(why_spark(self.config, self.session, self.given, self._reads))
        return self

    def __exit__(self, *error: Any) -> None:
        while self._engines:
            self._engines.pop().__exit__(*error)

    def with_config(self, config: Config, started: datetime | None = None) -> Self:
        """The same job under another config. They share the engine, and all that they report.

        To make an earlier run's lists again, give the instant at which that run `started`.
        """
        other = copy.copy(self)
        other._config, other._started = config, started or self.started
        return other

    @property
    def config(self) -> Config:
        return self._config

    @property
    def started(self) -> datetime:
        return self._started

    @property
    def now(self) -> datetime:
        """The instant for which lists are made: `as_of`, or else the start of the job."""
        return self.config.interactions.as_of or self.started

    @property
    def engine(self) -> Engine:
        if not self._engines:
            raise AdaptdivError(
                "These lists have been released. Use them inside the `with` block, or publish them."
            )
        return self._engines[-1]

    @property
    def storage(self) -> Storage:
        return self.engine.storage

    def open(self, key: str, table: Table, names: Sequence[str] = ()) -> OpenTable:
        self.tables[key] = open_table(
            self.engine, key, table, self.given.get(key), names, now=self.now, aliases=self.aliases
        )
        return self.tables[key]

    def open_by_user(self, tables: Mapping[str, Table]) -> dict[str, OpenTable]:
        """Open the tables that go into blocks. `auto` moves to Spark if they would not fit."""
        opened = {key: self.open(key, table) for key, table in tables.items()}
        may_move = (self.config.engine, self.engine.name) == ("auto", "process")
        rows = {key: table.scan.rows for key, table in opened.items() if key not in self.given}
        if may_move and (reason := why_too_large(self.config, rows)):
            self._start(reason)
        return opened

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a stage and show its progress. A stage inside another is not counted twice."""
        start, inner = time.perf_counter(), sum(self.seconds.values())
        with self.progress.showing(name):
            yield
        spent = time.perf_counter() - start - (sum(self.seconds.values()) - inner)
        self.seconds[name] = self.seconds.get(name, 0) + spent

    def check_inputs_unchanged(self) -> None:
        """A table is read in parts, and perhaps again, so a change could mix two versions."""
        for table in self.tables.values():
            if table.has_changed(self.storage):
                raise InputError(
                    f"{table.name} changed during the run, so nothing was published. Run again "
                    "when it is complete."
                )

    def record(self) -> dict[str, Any]:
        """What every kind of job reports of itself."""
        libraries = {library.__name__: library.__version__ for library in (numba, np, pa)}
        return {
            "id": self.id,
            "started": self.started.isoformat(),
            "engine": self.engine.name,
            "versions": {"adaptdiv": __version__, **self.engine.versions(), **libraries},
            "snapshots": {key: t.snapshot for key, t in self.tables.items() if t.snapshot},
            "rows": {key: tally.record() for key, tally in self.tallies.items()},
            "notes": list(map(without_passwords, self.notes)),
            "seconds": {stage: round(spent, 2) for stage, spent in self.seconds.items()},
            "config": redacted(self.config.model_dump(mode="json", exclude_none=True)),
        }

    def _start(self, spark_because: str | None) -> None:
        scratch = f"{self.config.output.path}/_scratch-{self.id}"
        self._engines.append(start_engine(self.session, spark_because, scratch))
