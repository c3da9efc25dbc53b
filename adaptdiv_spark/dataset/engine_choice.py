"""What `engine = "auto"` decides by. Each function gives a reason for Spark, or None."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from adaptdiv_spark.config import Config
from adaptdiv_spark.engine import machine
from adaptdiv_spark.engine.choosing import is_spark_frame, started_by_spark
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import SCHEMES, scheme_of
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.rules.registry import expressions_of

BYTES_A_ROW = 150
"""What a row of a log costs the `process` engine at its peak, with room to spare."""
_BYTES_A_PLACE = 16
"""Of a list that is being made, or that fatigue reads."""
_ROWS_A_USER = 4
"""Users are not counted until the log is read, so it is taken to have many."""


def why_spark(config: Config, session: Any, given: Mapping[str, Any], reads: bool) -> str | None:
    """Raises if the config asks for the `process` engine and for something that only Spark has.

    A job that `reads` no table needs only the output.
    """
    needs = [f"The DataFrame for {key}" for key, table in given.items() if is_spark_frame(table)]
    needs += _needs_of("output", config.output)
    if reads:
        for one in (config, *config.variants.values()):
            needs += _needs_of_tables("", one, given)
            needs += _needs_of_settings(one)
    if config.engine == "process":
        if needs:
            raise InputError(f'{needs[0]} needs Spark. Set engine = "auto" or "spark".')
        return None
    # Tables that are in memory already stay there, also in a notebook that Spark has started.
    in_memory = "interactions" in given and not needs
    if config.engine == "spark" or session is not None or (started_by_spark() and not in_memory):
        needs.append("This job")
    return next(iter(needs), None)


def why_too_large(config: Config, rows: Mapping[str, int]) -> str | None:
    """`rows` has the estimated size of each table that is still to be read, by its key."""
    users, total = rows.get("interactions", 0) // _ROWS_A_USER, sum(rows.values())
    lists = users * config.page_length * (1 + config.fatigue_runs) * _BYTES_A_PLACE
    if total * BYTES_A_ROW + lists <= (memory := machine.memory()):
        return None
    return f"An input of about {total:,} rows, in {memory / 2**30:.1f} GB of memory,"


def _needs_of(key: str, section: Any) -> list[str]:
    needs = [f"{key}.catalog_table"] * bool(section.catalog_table)
    if (query := getattr(section, "query", None)) and _is_beyond_duckdb(query):
        needs.append(f"{key}.query")
    return needs + _needs_of_path(f"{key}.path", section.path)


def _needs_of_path(key: str, path: str | None) -> list[str]:
    scheme = scheme_of(path or "")
    return [] if scheme in SCHEMES else [f"{key}, on {scheme}:,"]


def _needs_of_tables(key: str, section: Any, given: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(section, Table):
        unplaced = section.model_copy(update={"path": None, "catalog_table": None})
        yield from _needs_of(key, unplaced if key in given else section)
    elif isinstance(section, BaseModel | dict):
        for name, inner in dict(section).items():
            yield from _needs_of_tables(f"{key}.{name}".lstrip("."), inner, given)


def _needs_of_settings(config: Config) -> Iterator[str]:
    yield from _needs_of_path("split.test_path", config.split.test_path)
    trains_als = "als" in (config.candidates.model, *config.evaluate.models)
    if trains_als and config.candidates.als.trainer == "spark_ml":
        yield "candidates.als.trainer"
    yield from (key for key, sql in expressions_of(config).items() if _is_beyond_duckdb(sql))


def _is_beyond_duckdb(sql: str) -> bool:
    from adaptdiv_spark.io.expressions import needs_spark  # sqlglot is slow to import

    return needs_spark(sql)
