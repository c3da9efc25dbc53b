"""Drafts a commented config from a sample of a log and of a catalogue."""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import tomlkit

from adaptdiv_spark.commands.init import guessing
from adaptdiv_spark.commands.init.guessing import Key
from adaptdiv_spark.config import load_config
from adaptdiv_spark.config.schema import MAX_ATTRIBUTES
from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.data.tables import OpenTable, open_table
from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.engine.storage import Storage
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading.compression import is_packed
from adaptdiv_spark.reading.formats import TextFormat
from adaptdiv_spark.reading.listing import data_files
from adaptdiv_spark.reading.scans import gathered
from adaptdiv_spark.reading.tally import Tally

_SAMPLE_ROWS = 100_000
_SAMPLE_BYTES = 2**22
_DATUM = re.compile(r"[-+]?\d[\d.,:TZ +-]*")
_OPENING = """\
# Drafted by `adaptdiv init` from the first rows of your files. Read its guesses, then run
# `adaptdiv check` and `adaptdiv run` on it. Relative paths start at the working directory.
"""
_NO_ATTRIBUTES = """\
# Without [attributes], lists vary on Item2Vec embeddings, which need: pip install ".[item2vec]"
# To vary them on a column of the catalogue, add a section such as:
# [attributes.genre]
# column = "genres"
# separator = "|"
"""
_CLOSING = """\
[rerank]
count = 10  # the length of a list
# relevance_weight = 0.3  # 1 keeps the model's order; `adaptdiv tune` finds a good value

[gates]
# max_age_hours = 26  # for a nightly job: refuse to publish from a stale log

[output]
path = "out"
# keep_runs = 7  # delete older runs
"""


def draft_config(log: str, catalogue: str | None = None) -> str:
    """The text of a TOML file."""
    form, sample = _sample("interactions", log, guessing.name_log_columns)
    meanings = guessing.log_keys(sample, log)
    sections, attributes = [_section("interactions", form + meanings)], {}
    if catalogue:
        form, sample = _sample("items", catalogue, guessing.name_catalogue_columns)
        meanings = guessing.catalogue_keys(sample, _values(meanings)["item"])
        sections.append(_section("items", form + meanings))
        named = _values(meanings)
        attributes = guessing.attribute_keys(sample, named["item"], named.get("title"))
    for name, keys in list(attributes.items())[:MAX_ATTRIBUTES]:
        sections.append(_section(f"attributes.{tomlkit.key(name).as_string()}", keys))
    return "\n".join([_OPENING, *sections, *([] if attributes else [_NO_ATTRIBUTES]), _CLOSING])


def _sample(
    key: str, path: str, name_columns: Callable[[pa.Table], list[str]]
) -> tuple[list[Key], pa.Table]:
    with Job(None, load_config({"interactions": {"path": path}})) as job:
        return _sample_on(job.engine, key, path, name_columns)


def _sample_on(
    engine: Engine, key: str, path: str, name_columns: Callable[[pa.Table], list[str]]
) -> tuple[list[Key], pa.Table]:
    """The keys that say how the table is written, and its first rows."""
    form = [Key("path", path), *_text_keys(engine.storage, path)]

    def opened(*further: Key) -> OpenTable:
        table = Table(**_values([*form, *further]))
        return open_table(engine, key, table, names=guessing.spellings())

    table = opened()
    if not isinstance(text := getattr(table.scan, "format", None), TextFormat):
        return form, _first_rows(engine, table)
    header = text.first.columns
    if _is_data(header):
        places = [f"column{place + 1}" for place in range(len(header))]
        sample = _first_rows(engine, opened(Key("columns", places)))
        sample = sample.rename_columns(name_columns(sample))
        form.append(Key("columns", sample.column_names, "there is no header, so these are guesses"))
    else:
        sample = _first_rows(engine, table)
    written = {text for column in sample.columns for text in column.unique().to_pylist()}
    if nulls := sorted(written & {"null", "NULL", "\\N"}):
        form.append(Key("missing", nulls, "stands for an empty field"))
    return form, sample


def _text_keys(storage: Storage, path: str) -> list[Key]:
    """What must be said before a text file can be opened."""
    states = [file.entry for file in data_files(storage, path) if file.entry.size]
    head = (
        storage.read(states[0].path, 0, _SAMPLE_BYTES)
        if states and not is_packed(states[0].path)
        else b""
    )
    if head.startswith((b"PAR1", b"{")):
        return []
    keys = [Key("separator", "::")] if b"::" in head.partition(b"\n")[0] else []
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        encoding = "utf-16" if head.startswith(codecs.BOM_UTF16_LE) else "latin-1"
        keys.append(Key("encoding", encoding, "a guess: the file is not UTF-8"))
    return keys


def _is_data(header: tuple[str, ...]) -> bool:
    """Whether the line that was taken for the header is a row: it has a number and few names."""
    usual = set(map(guessing.plain, guessing.spellings()))
    names = sum(guessing.plain(cell) in usual for cell in header)
    return names < 2 and any(_DATUM.fullmatch(cell) for cell in header)


def _first_rows(engine: Engine, table: OpenTable) -> pa.Table:
    columns = list(dict.fromkeys(table.scan.schema.names))

    def first(tables: Iterator[pa.Table], _: Tally) -> list[pa.Table]:
        return [rows[:_SAMPLE_ROWS] for rows in islice(gathered(tables, _SAMPLE_ROWS), 1)]

    for reading in table.scan.unsplit().start(engine, columns):
        feed = reading.feed(first)
        for rows in engine.collect(
            feed._replace(source=1) if isinstance(feed.source, int) else feed
        ):
            return rows
    raise InputError(f"{table.name} has no rows to draft a config from.")


def _values(keys: list[Key]) -> dict[str, Any]:
    return {key.name: key.value for key in keys}


def _section(name: str, keys: list[Key]) -> str:
    lines = [f"[{name}]"]
    for key in keys:
        line = f"{'' if key.active else '# '}{key.name} = {_toml(key)}"
        lines.append(f"{line}  # {key.comment}" if key.comment else line)
    return "\n".join(lines) + "\n"


def _toml(key: Key) -> str:
    if isinstance(key.value, dict):
        inline = tomlkit.inline_table()
        inline.update(key.value)
        return inline.as_string()
    value = tomlkit.string(key.value, literal=True) if key.name == "pattern" else key.value
    return tomlkit.item(value).as_string()
