"""Reads every table of a job: the catalogue to the driver, and all that has users into blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa

from adaptdiv_spark.config.tables import Interactions, Table
from adaptdiv_spark.data.catalogue import Catalogue, read_catalogue
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.engine.spark.blocks import Block, Blocks
from adaptdiv_spark.engine.spark.shuffle import Input, shuffle
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading.records import LogReader, Reader
from adaptdiv_spark.reading.tally import Tally
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.history import SECONDS_A_DAY, merge_repeats
from adaptdiv_spark.users.statistics import LogStatistics


@dataclass(frozen=True)
class Inputs:
    catalogue: Catalogue
    blocks: Blocks
    """With `ids`, `keys`, and a `Part` for each table that the job has, under these names:

    - `history`: the log with repeats merged; `log`: its rows themselves, where they are needed
    - `candidates`, `blocked`, `users`, and the names of any further tables

    `statistics` holds the `LogStatistics` of each block.
    """
    id_types: dict[str, pa.DataType]
    """The log's types of `user` and `item`."""
    exclude: Literal["all", "positive", "none"]
    """`candidates.exclude`, with its default resolved."""


class Step(Protocol):
    """A change to each block that needs nothing from the others."""

    def __call__(self, block: Block) -> Block: ...

    def parts(self, before: Sequence[str]) -> list[str]:
        """The parts to keep after it."""


def read_inputs(
    job: Job,
    *,
    serving: bool = True,
    whole_log: bool = False,
    further: Mapping[str, tuple[str, Table]] | None = None,
    then: Step | None = None,
) -> Inputs:
    """Read and check everything.

    Without `serving`, tables that only lists need stay unread. With `whole_log`, blocks have the
    timed `log` and no `history`. `further` gives more parts, each by its config key and table.
    `then` is applied as the blocks are built, which spares a pass and a copy of them.
    """
    config, log = job.config, job.config.interactions
    tables: dict[str, tuple[str, Table | None]] = {"log": ("interactions", log)}
    if serving:
        tables |= {
            "blocked": ("rules.blocked", config.rules.blocked),
            "users": ("users", config.users),
        }
    if serving and not config.candidates.trainer:
        if not config.candidates.file:
            raise InputError('candidates.model is "file"; say which in [candidates.file].')
        tables["candidates"] = ("candidates.file", config.candidates.file)
    keep_log = whole_log or config.needs_embeddings
    keep_times = keep_log or log.repeats == "last" or config.candidates.half_life is not None

    with job.stage("read"):
        inputs = {
            name: _input(job, key, table, keep_times)
            for name, (key, table) in {**tables, **(further or {})}.items()
            if table
        }
        roles = {name: source.table.roles() for name, source in inputs.items()}
        catalogue = read_catalogue(job)
        parts = ["ids", "keys", *(name for name in inputs if name != "log" or keep_log)]
        parts += ["statistics"] if whole_log else ["statistics", "history"]
        finish = partial(_finish, repeats=None if whole_log else log.repeats, then=then)
        parts = then.parts(parts) if then else parts
        blocks, tallies = shuffle(job.spark, inputs, finish, parts, job.resources)

    for name, tally in tallies.items():
        table = inputs[name].table
        job.tallies[table.key] = tally = tally + table.before_query
        if not tally.kept and name != "blocked":
            left_out = "".join(f", {n:,} left out ({why})" for why, n in tally.left_out.items())
            raise InputError(f"{table.name} has no rows to use{left_out}. Check [{table.key}].")
    schema = inputs["log"].table.scan.schema
    id_types = {role: schema.field(roles["log"][role]).type for role in ("user", "item")}
    return Inputs(catalogue, blocks, id_types, _exclusion(job, tallies["log"]))


def with_history(block: Block, repeats: Literal["sum", "last"]) -> Block:
    """The block, with the history of its log."""
    log = block["log"]
    return {**block, "history": Part(log.item_ids, merge_repeats(log.rows, repeats))}


def _finish(block: Block, repeats: Literal["sum", "last"] | None, then: Step | None) -> Block:
    block = {**block, "statistics": LogStatistics.of(block["log"].rows)}
    block = with_history(block, repeats) if repeats else block
    return then(block) if then else block


def _input(job: Job, key: str, table: Table, keep_times: bool) -> Input:
    opened = job.open(key, table)
    if not isinstance(table, Interactions):
        return Input(opened, Reader(opened.name, key, table, opened.decimal))
    end = table.as_of.timestamp() if table.as_of else np.inf
    days = table.window_days or np.inf
    start = (table.as_of or job.started).timestamp() - days * SECONDS_A_DAY
    return Input(
        opened, LogReader(opened.name, key, table, opened.decimal, keep_times, (start, end))
    )


def _exclusion(job: Job, tally: Tally) -> Literal["all", "positive", "none"]:
    """Also refuses a value column whose meaning the config leaves open."""
    log, candidates = job.config.interactions, job.config.candidates
    explained = log.positive_from is not None or log.value_scale or log.event_weights
    if log.value and not (explained or tally.is_flag):
        examples = ", ".join(f"{value:g}" for value in sorted(tally.values))
        raise InputError(
            f"{job.tables['interactions'].name}: column {log.value!r} is not a flag (it holds "
            f"{examples}). For ratings, set interactions.positive_from to the lowest that means a "
            'like. For counts, set interactions.value_scale to "log" or "linear".'
        )
    if candidates.among == "history":
        return candidates.exclude or "none"
    return candidates.exclude or ("positive" if tally.is_flag else "all")
