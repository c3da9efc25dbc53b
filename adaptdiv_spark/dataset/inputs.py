"""Reads every table of a job: the catalogue to the driver, and all that has users into blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.block import CANDIDATES, Block, Exclusion, with_history
from adaptdiv_spark.dataset.catalogue import Catalogue, read_catalogue
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.published import Published
from adaptdiv_spark.dataset.shuffling import Input, shuffle
from adaptdiv_spark.engine.interface import Blocks, Engine
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells, records
from adaptdiv_spark.io.opening import OpenTable
from adaptdiv_spark.io.scans import Scan, TableScan
from adaptdiv_spark.io.scores import check_direction
from adaptdiv_spark.io.tables import CandidateTable, Interactions, Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.items.columns import spelling
from adaptdiv_spark.rules.registry import RULES
from adaptdiv_spark.rules.rule import BlockStep
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.history import SECONDS_A_DAY

_PLACES_A_ROW = 50
"""Any row can be a user's only one. Where users have more places than this, in their lists before
and after re-ranking and in those that fatigue reads, blocks get fewer rows."""


class _Source(NamedTuple):
    """Where a rule's rows, or the candidates, come from for some arms and shelves."""

    name: str
    """The rule's, or `candidates`."""
    setting: tuple[str, Any]
    """A config key and its value, as `Rule.source` gives them."""
    key: str
    """The whole key, with the arm or shelf that sets it."""
    config: Config


@dataclass(frozen=True)
class Inputs:
    catalogue: Catalogue
    blocks: Blocks[Block]
    id_types: dict[str, pa.DataType]
    """The log's types of `user` and `item`."""
    exclude: Exclusion
    """The default of `candidates.exclude` for this log."""
    shown_runs: list[str] = field(default_factory=list)
    """The ids of the runs that fatigue has read."""
    sources: Sequence[_Source] = ()

    def tables_of(self, config: Config) -> dict[str, str]:
        """The keys in `Block.tables` for one arm's shelf, by a rule's name or `candidates`."""
        own = _settings(config)
        return {one.name: one.key for one in self.sources if own.get(one.name) == one.setting}


def read_inputs(
    job: Job,
    *,
    serving: bool = True,
    further: Mapping[str, tuple[str, Table]] | None = None,
    finish: Callable[[Block], Block] | None = None,
    fatigue: Mapping[str, Published] | None = None,
) -> Inputs:
    """Read and check everything, for all arms and shelves.

    Without `serving`, tables that only lists need stay unread. `further` gives more fields of the
    blocks, each by its config key and table. `finish` is applied to each block as it is built, and
    by default turns its log into histories. Fatigue is counted only if `fatigue` gives the runs
    for it, by id, though they may be none.
    """
    config, runs = job.config, fatigue or {}
    with job.stage("read"):
        sources = _sources(config) if serving else []
        sources = [one for one in sources if one.name != "fatigue" or fatigue is not None]
        inputs = _open(job, sources, serving, further or {})
        catalogue = read_catalogue(job)
        steps = _steps(job, catalogue, sources, serving, finish)
        lists, weight = list(runs.values()), _row_weight(config)
        blocks, tallies = shuffle(job.engine, inputs, catalogue.products, steps, lists, weight)

    # `diversify` without a history passes an empty log beside its candidates.
    without_log = "interactions" in job.given and CANDIDATES in inputs and not tallies["log"].rows
    may_be_empty = [one.key for one in sources if one.name != "candidates"] + ["log"] * without_log
    for name, tally in tallies.items():
        table = inputs[name].table
        job.tallies[table.key] = tally = tally + table.before_query
        if not tally.kept and name not in may_be_empty:
            left_out = "".join(f", {n:,} left out ({why})" for why, n in tally.left_out.items())
            later = ", or set interactions.as_of after them" * (records.FUTURE in tally.left_out)
            own = table.table.alias(table.key)
            raise InputError(f"{table.name} has no rows to use{left_out}. Check {own}{later}.")
    id_types = _id_types(inputs[CANDIDATES if without_log else "log"], catalogue)
    exclude = _usual_exclusion(job, tallies["log"])
    return Inputs(catalogue, blocks, id_types, exclude, list(runs), sources)


def read_user(job: Job, user: str, exclude: Exclusion, fatigue: Mapping[str, Published]) -> Inputs:
    """The inputs for serving, with just one user's rows. The others' are passed over unchecked."""
    with job.stage("read"):
        sources = _sources(job.config)
        inputs, catalogue = _open(job, sources, True, {}), read_catalogue(job)
        id_types = _id_types(inputs["log"], catalogue)
        for table, roles, _ in inputs.values():
            table.scan = TableScan(rows_of_user(job.engine, table.scan, roles, user))
        steps = _steps(job, catalogue, sources, serving=True, finish=None)
        blocks = shuffle(job.engine, inputs, catalogue.products, steps, list(fatigue.values()))[0]
    return Inputs(catalogue, blocks, id_types, exclude, list(fatigue), sources)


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


def _settings(config: Config) -> dict[str, tuple[str, Any]]:
    found = {rule.name: rule.source(config) for rule in RULES}
    if not config.candidates.trainer and config.candidates.file:
        found["candidates"] = (CANDIDATES, config.candidates.file)
    return {name: setting for name, setting in found.items() if setting}


def _sources(config: Config) -> list[_Source]:
    """Each distinct source, under the key of the first arm or shelf that has it."""
    layers = [(("", ""), config), *(((name, ""), arm) for name, arm in config.arms.items())]
    found: list[_Source] = []
    for (arm, shelf), one in [*layers, *config.variants.items()]:
        prefix = f"experiment.arms.{arm}." * bool(arm) + f"shelves.{shelf}." * bool(shelf)
        for name, setting in _settings(one).items():
            if all(known.setting != setting for known in found):
                found.append(_Source(name, setting, prefix + setting[0], one))
    for one in config.variants.values():
        if not (one.candidates.trainer or one.candidates.file):
            raise InputError('candidates.model is "file"; say which in [candidates.file].')
    return found


def _user_columns(config: Config, serving: bool) -> dict[str, str]:
    """The columns of `[users]` that are read beside the id, each with a key that asks for it."""
    configs = (config, *config.variants.values()) if serving else ()
    needs = [rule.columns(one).of_users for one in configs for rule in RULES]
    segment = config.users and config.users.segment
    found = {column: key for need in needs for key, column in need.items()}
    return found | ({segment: "users.segment"} if segment else {})


def _open(
    job: Job, sources: Sequence[_Source], serving: bool, further: Mapping[str, tuple[str, Table]]
) -> dict[str, Input]:
    config, columns = job.config, _user_columns(job.config, serving)
    tables: dict[str, tuple[str, Table]] = {"log": ("interactions", config.interactions)}
    if config.users and (serving or columns):
        tables["users"] = ("users", config.users)
    tables |= {key: (key, own) for _, (_, own), key, _ in sources if isinstance(own, Table)}
    tables |= further
    opened = job.open_by_user(dict(tables.values()))
    inputs = {name: _input_of(job, opened[key]) for name, (key, _) in tables.items()}
    if columns:
        inputs["users"] = _with_columns(inputs["users"], columns)
    return inputs


def _input_of(job: Job, opened: OpenTable) -> Input:
    table, given = opened.table, (opened.name, opened.key)
    if isinstance(table, CandidateTable):
        check_direction(*given, table)
    if not isinstance(table, Interactions):
        return Input(opened, opened.roles(), records.Reader(*given, table, opened.decimal))
    end = table.as_of.timestamp() if table.as_of else np.inf
    start = (table.as_of or job.started).timestamp() - (table.window_days or np.inf) * SECONDS_A_DAY
    decays = any(one.candidates.half_life for one in job.config.variants.values())
    reader = records.LogReader(
        *given,
        table,
        opened.decimal,
        needs_times=table.repeats == "last" or decays,
        window=(start, end),
        # A config that lets what was not liked come back says that -1 is only an impression.
        minus_one_dislikes=job.config.candidates.exclude_for("all") == "all"
        and job.config.candidates.among != "history",
        keeps_bars=opened.key == "interactions",
        now=job.started.timestamp(),
    )
    return Input(opened, opened.roles(), reader)


def _with_columns(users: Input, wanted: Mapping[str, str]) -> Input:
    table, roles = users.table, dict(users.roles)
    for number, (name, key) in enumerate(wanted.items()):
        roles[str(number)] = column = table.find({key: name})[key]
        if pa.types.is_nested(table.scan.schema.field(column).type):
            raise InputError(
                f"{table.name}: column {column!r} holds several values in a cell, and {key} takes "
                "one. Choose one with users.query."
            )
    reader = records.UserColumnsReader(table.name, table.key, table.table, table.decimal)
    return Input(table, roles, reader)


def _steps(
    job: Job,
    catalogue: Catalogue,
    sources: Sequence[_Source],
    serving: bool,
    finish: Callable[[Block], Block] | None,
) -> Callable[[Block], Block]:
    """All that is done to a block as it is built."""
    config, rules = job.config, {rule.name: rule for rule in RULES}
    columns = list(_user_columns(config, serving))
    segment = config.users.segment if config.users else None
    steps: dict[str, BlockStep] = {
        key: rules[name].step(job, own, catalogue) for name, _, key, own in sources if name in rules
    }
    variants = (config, *config.variants.values())
    keep_log = config.needs_embeddings or any(one.candidates.needs_log for one in variants)
    last = finish or partial(with_history, log=config.interactions, keep_log=keep_log)

    def in_turn(block: Block) -> Block:
        block = _with_user_columns(block, columns, segment) if columns else block
        made = {key: step(block, block.parts.get(key)) for key, step in steps.items()}
        tables = {key: rows for key, rows in (block.tables | made).items() if rows}
        users = block.users if serving else None
        return last(replace(block, tables=tables, users=users, shown=None, user_columns={}))

    return in_turn


def _with_user_columns(block: Block, names: Sequence[str], segment: str | None) -> Block:
    """Take apart the cells that were read joined. A user's repeated rows count once."""
    assert block.users
    rows = block.users.rows.where(block.users.rows.first_of_repeats())
    joined = [text.split(records.CELL_SEPARATOR) for text in block.users.item_ids.to_pylist()]
    columns = {
        name: Part(pa.array([spelling(own[number]) for own in joined], pa.string()), rows)
        for number, name in enumerate(names)
    }
    listed = Part(pa.array([""]), replace(rows, items=np.zeros_like(rows.items)))
    block = replace(block, users=listed, user_columns=columns)
    if not segment:
        return block
    values = columns[segment].item_ids
    values = values.filter(pc.not_equal(values, "")).unique().sort()
    named = columns[segment].numbered_as(values)
    firsts = np.diff(named.owners, prepend=-1) > 0
    return replace(block, segments=Part(values, named.where(firsts)))


def _usual_exclusion(job: Job, tally: Tally) -> Exclusion:
    """Also refuses a value column whose meaning the config leaves open."""
    log = job.config.interactions
    explained = log.positive_from is not None or log.value_scale or log.event_weights
    if log.value and not (explained or tally.is_flag):
        examples = ", ".join(f"{value:g}" for value in sorted(tally.values))
        raise InputError(
            f"{job.tables['interactions'].name}: column {log.value!r} is not a flag (it holds "
            f"{examples}). For ratings, set interactions.positive_from to the lowest that means a "
            'like. For counts, set interactions.value_scale to "log" or "linear".'
        )
    return "positive" if tally.is_flag else "all"


def _row_weight(config: Config) -> float:
    return max(config.page_length * (2 + config.fatigue_runs) / _PLACES_A_ROW, 1)


def _id_types(pairs: Input, catalogue: Catalogue) -> dict[str, pa.DataType]:
    user, item = (pairs.table.scan.schema.field(pairs.roles[key]).type for key in ("user", "item"))
    return {"user": user, "item": catalogue.product_type or item}
