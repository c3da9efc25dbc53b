"""Reads every table of a job: the catalogue to the driver, and all that has users into blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import pyarrow as pa

from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.catalogue import Catalogue, read_catalogue
from adaptdiv_spark.data.histories import exclusion, with_history
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.data.shuffling import input_of, shuffle
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.errors import InputError


@dataclass(frozen=True)
class Inputs:
    catalogue: Catalogue
    blocks: Blocks[Block]
    id_types: dict[str, pa.DataType]
    """The log's types of `user` and `item`."""
    exclude: Literal["all", "positive", "none"]
    """`candidates.exclude`, with its default resolved."""


def read_inputs(
    job: Job,
    *,
    serving: bool = True,
    further: Mapping[str, tuple[str, Table]] | None = None,
    finish: Callable[[Block], Block] | None = None,
) -> Inputs:
    """Read and check everything.

    Without `serving`, tables that only lists need stay unread. `further` gives more fields of the
    blocks, each by its config key and table. `finish` is applied to each block as it is built,
    and by default turns its log into histories.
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
    finish = finish or partial(with_history, repeats=log.repeats, keep_log=config.needs_embeddings)
    wanted = {
        name: (key, table) for name, (key, table) in {**tables, **(further or {})}.items() if table
    }

    with job.stage("read"):
        opened = job.open_by_user(dict(wanted.values()))
        inputs = {name: input_of(job, opened[key]) for name, (key, _) in wanted.items()}
        catalogue = read_catalogue(job)
        blocks, tallies = shuffle(job.engine, inputs, finish)

    for name, tally in tallies.items():
        table = inputs[name].table
        job.tallies[table.key] = tally = tally + table.before_query
        if not tally.kept and name != "blocked":
            left_out = "".join(f", {n:,} left out ({why})" for why, n in tally.left_out.items())
            raise InputError(f"{table.name} has no rows to use{left_out}. Check [{table.key}].")
    schema, roles = inputs["log"].table.scan.schema, inputs["log"].roles
    id_types = {role: schema.field(roles[role]).type for role in ("user", "item")}
    return Inputs(catalogue, blocks, id_types, exclusion(job, tallies["log"]))
