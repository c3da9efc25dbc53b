"""Reads every table of a job: the catalogue to the driver, and all that has users into blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.catalogue import Catalogue, read_catalogue
from adaptdiv_spark.dataset.histories import exclusion, with_history
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.published import Published
from adaptdiv_spark.dataset.shuffling import Input, input_of, shuffle
from adaptdiv_spark.engine.interface import Blocks, Engine
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.scans import Scan, TableScan
from adaptdiv_spark.io.tables import Interactions, Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.rules.fatigue import with_ignored
from adaptdiv_spark.rules.match import value_names, with_matched_columns, with_traits

_PLACES_A_ROW = 50
"""Any row can be a user's only one. Where users have more places than this, in their lists before
and after re-ranking and in those that fatigue reads, blocks get fewer rows."""


@dataclass(frozen=True)
class Inputs:
    catalogue: Catalogue
    blocks: Blocks[Block]
    id_types: dict[str, pa.DataType]
    """The log's types of `user` and `item`."""
    exclude: Literal["all", "positive", "none"]
    """`candidates.exclude`, with its default resolved."""
    shown_runs: list[str] = field(default_factory=list)
    """The ids of the runs that fatigue has read."""


def read_inputs(
    job: Job,
    *,
    serving: bool = True,
    further: Mapping[str, tuple[str, Table]] | None = None,
    finish: Callable[[Block], Block] | None = None,
    shown: Sequence[tuple[str, float]] = (),
    fatigue: Mapping[str, Published] | None = None,
) -> Inputs:
    """Read and check everything.

    Without `serving`, tables that only lists need stay unread. `further` gives more fields of the
    blocks, each by its config key and table. `shown` fills the field of that name from folders of
    published lists, each with its time in seconds. `finish` is applied to each block as it is
    built, and by default turns its log into histories. Fatigue is counted only if `fatigue` gives
    the runs for it, by id, though they may be none.
    """
    tires, runs = fatigue is not None, fatigue or {}
    with job.stage("read"):
        inputs = _open(job, {**_tables(job.config, serving, tires), **(further or {})})
        catalogue = read_catalogue(job)
        steps = _steps(job.config, catalogue, serving, tires, finish)
        lists = [Published(*run) for run in shown] + list(runs.values())
        blocks, tallies = shuffle(job.engine, inputs, steps, lists, _row_weight(job.config))

    # `diversify` without a history passes an empty log beside its candidates.
    without_log = "interactions" in job.given and "candidates" in inputs and not tallies["log"].rows
    optional = ["blocked", "shown", *["log"] * without_log]
    for name, tally in tallies.items():
        table = inputs[name].table
        job.tallies[table.key] = tally = tally + table.before_query
        if not tally.kept and name not in optional:
            left_out = "".join(f", {n:,} left out ({why})" for why, n in tally.left_out.items())
            raise InputError(f"{table.name} has no rows to use{left_out}. Check [{table.key}].")
    exclude = exclusion(job, tallies["log"])
    id_types = _id_types(inputs["candidates" if without_log else "log"])
    return Inputs(catalogue, blocks, id_types, exclude, list(runs))


def read_user(
    job: Job,
    user: str,
    exclude: Literal["all", "positive", "none"],
    fatigue: Mapping[str, Published],
) -> Inputs:
    """The inputs for serving, with just one user's rows. The others' are passed over unchecked."""
    with job.stage("read"):
        inputs = _open(job, _tables(job.config, serving=True, tires=True))
        id_types = _id_types(inputs["log"])
        for table, roles, _ in inputs.values():
            table.scan = TableScan(rows_of_user(job.engine, table.scan, roles, user))
        catalogue = read_catalogue(job)
        steps = _steps(job.config, catalogue, serving=True, tires=True, finish=None)
        blocks = shuffle(job.engine, inputs, steps, list(fatigue.values()))[0]
    return Inputs(catalogue, blocks, id_types, exclude, list(fatigue))


def rows_of_user(engine: Engine, scan: Scan, roles: Mapping[str, str], user: str) -> pa.Table:
    """One user's rows, on the driver. `roles` gives the columns to read, `user` among them."""

    def own(tables: Iterator[pa.Table], tally: Tally) -> Iterator[pa.Table | None]:
        for rows in tables:
            if len(found := rows.filter(pc.equal(cells.ids(rows[roles["user"]]), user))):
                yield found
        if tally.torn:
            yield None

    columns = list(dict.fromkeys(roles.values()))
    parts = [rows for one in scan.start(engine, columns) for rows in engine.collect(one.feed(own))]
    if any(part is None for part in parts):
        return rows_of_user(engine, scan.unsplit(), roles, user)
    return pa.concat_tables(parts or [scan.schema.empty_table().select(columns)])


def _tables(config: Config, serving: bool, tires: bool) -> dict[str, tuple[str, Table | None]]:
    """By the blocks' field, each table's config key and its section."""
    tables: dict[str, tuple[str, Table | None]] = {"log": ("interactions", config.interactions)}
    if serving:
        tables |= {
            "blocked": ("rules.blocked", config.rules.blocked),
            "users": ("users", config.users),
        }
    if serving and not config.candidates.trainer:
        if not config.candidates.file:
            raise InputError('candidates.model is "file"; say which in [candidates.file].')
        tables["candidates"] = ("candidates.file", config.candidates.file)
    if tires and (shown := config.fatigue.shown):  # read as a log, so that as_of cuts it too
        as_log = Interactions(**shown.model_dump(), as_of=config.interactions.as_of)
        tables["shown"] = ("fatigue.shown", as_log)
    return tables


def _open(job: Job, tables: Mapping[str, tuple[str, Table | None]]) -> dict[str, Input]:
    wanted = {name: (key, table) for name, (key, table) in tables.items() if table}
    opened = job.open_by_user(dict(wanted.values()))
    inputs = {name: input_of(job, opened[key]) for name, (key, _) in wanted.items()}
    if "users" in inputs and job.config.rules.match:
        inputs["users"] = with_matched_columns(inputs["users"], list(job.config.rules.match))
    return inputs


def _steps(
    config: Config,
    catalogue: Catalogue,
    serving: bool,
    tires: bool,
    finish: Callable[[Block], Block] | None,
) -> Callable[[Block], Block]:
    """All that is done to a block as it is built."""
    steps: list[Callable[[Block], Block]] = []
    if serving and config.rules.match:
        steps.append(partial(with_traits, names=value_names(catalogue.matched)))
    if tires and (config.fatigue_runs or config.fatigue.shown):
        steps.append(partial(with_ignored, config=config))
    repeats, keep_log = config.interactions.repeats, config.needs_embeddings
    steps.append(finish or partial(with_history, repeats=repeats, keep_log=keep_log))
    return partial(_in_turn, steps)


def _in_turn(steps: Sequence[Callable[[Block], Block]], block: Block) -> Block:
    for step in steps:
        block = step(block)
    return block


def _row_weight(config: Config) -> float:
    longest = max(arm.rerank.count for arm in config.arms.values())
    return max(longest * (2 + config.fatigue_runs) / _PLACES_A_ROW, 1)


def _id_types(pairs: Input) -> dict[str, pa.DataType]:
    return {
        role: pairs.table.scan.schema.field(pairs.roles[role]).type for role in ("user", "item")
    }
