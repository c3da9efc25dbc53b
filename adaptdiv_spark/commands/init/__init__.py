"""`adaptdiv init`: drafts a commented config from the first rows of a log and a catalogue."""

import codecs
import csv
import io
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import tomlkit

from adaptdiv_spark.commands.init import catalogue, log
from adaptdiv_spark.commands.init.log import Key, Sample
from adaptdiv_spark.config import load_config
from adaptdiv_spark.config.schema import MAX_ATTRIBUTES
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.errors import InputError, printable
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.delimited import SEPARATORS
from adaptdiv_spark.io.file_scan import FileScan
from adaptdiv_spark.io.formats import TextFormat, head_of, opened
from adaptdiv_spark.io.opening import OpenTable, open_table
from adaptdiv_spark.io.scans import gathered
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.report.console import say

_ROWS = 100_000
_RECORDS = 200
_DATUM = re.compile(r"[-+]?\d[\d.,:/TZ +-]*")
_MANY_REPEATS = 0.05
_OPENING = """\
# Drafted by `adaptdiv init` from the first rows of your files. Read its guesses, then run
# `adaptdiv check` and `adaptdiv run` on it. Relative paths start at the working directory.
"""
_NO_ATTRIBUTES = """\
# Without [attributes], lists vary on embeddings that are learnt from the log.
# To vary them on a column of the catalogue, add a section such as:
# [attributes.genre]
# column = "genres"
# separator = "|"
"""
_CLOSING = """\
[rerank]
count = 10  # the length of a list
# max_loss = 0.05  # the share of accuracy to spend on variety; `adaptdiv tune` shows what it buys

[gates]
# max_age_hours = 26  # for a nightly job: refuse to publish from a stale log

[output]
path = "out"
# keep_runs = 7  # delete older runs
"""
_SHELVES = """\
# {:.0%} of purchases repeat an earlier one, so one list would hold either nothing that a user
# has, or little else. Shelves are filled in this order, with no item twice for a user.
# For one list, delete them.
[shelves.buy_it_again]
candidates = {{ among = "history" }}
rerank = {{ count = 4 }}

[shelves.new_for_you]
candidates = {{ exclude = "all" }}

[shelves.trending]
candidates = {{ model = "trending" }}
rerank = {{ count = 4 }}
"""


def main(options: Namespace) -> None:
    path = Path(options.output)
    if path.exists():
        raise InputError(f"{path} exists, and is left alone. Name a new file with --output.")
    text = draft_config(options)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Use another --output.") from None
    for line in [*text.split("\n"), f"Wrote {path}. Try next: adaptdiv check {path}"]:
        say(line)


def draft_config(options: Namespace) -> str:
    """The text of a TOML file."""
    roles = ("user", "item", "time", "value")
    flags = {role: name for role in roles if (name := getattr(options, role)) is not None}
    tables = {
        "interactions": {"path": options.log},
        "items": {"path": options.catalogue or options.log},
    }
    with Job(None, load_config(tables)) as job:
        sample = _sample_of(job, "interactions", options.log, options.encoding, flags.values())
        sample, columns = _with_names(sample, log.log_roles(sample, flags))
        items, used = _item_sections(job, options, sample, columns)
    if options.weights and "value" not in columns:
        raise InputError("--weights needs the column of events. Name it with --value.")
    keys = log.log_keys(sample.rows, columns, options.time_format, options.weights)
    passed_over = _passed_over(sample.rows, [*columns.values(), *used])
    sections = [_section("interactions", sample.form + keys, passed_over), *items]
    if (repeats := log.share_of_repeats(sample.rows, _values_of(keys))) > _MANY_REPEATS:
        sections.append(_SHELVES.format(repeats))
    return "\n".join([_OPENING, *sections, _CLOSING])


def _item_sections(
    job: Job, options: Namespace, logged: Sample, log_roles: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """`[items]` and `[attributes]`, and the log's columns that they use."""
    user, item = log_roles["user"], log_roles["item"]
    ids, sample = set(log.texts_of(logged.rows[item].unique())), logged
    if options.catalogue not in (None, options.log):
        sample = _sample_of(job, "items", options.catalogue, options.encoding, [item], ids)
    # A file of orders describes its items too, beside its buyers and its orders.
    rows = sample.rows
    repeats = {user, item} <= set(rows.column_names) and len(rows[item].unique()) < len(rows)
    if is_log := sample is logged or repeats:
        sample = sample._replace(rows=catalogue.item_columns(rows, log_roles), has_header=True)
    sample, roles = _with_names(sample, catalogue.catalogue_roles(sample, item, ids))
    rows, item, title = sample.rows, roles["item"], roles.get("title")

    product, products = catalogue.products_of(rows, item, title) or (None, None)
    described = rows.drop_columns([product] if product in rows.column_names else [])
    found = catalogue.attribute_keys(described, item, title, products)
    attributes = dict(list(found.items())[:MAX_ATTRIBUTES])
    names = (f"attributes.{tomlkit.key(name).as_string()}" for name in attributes)
    sections = list(map(_section, names, attributes.values()))
    columns = [own["column"] for own in map(_values_of, attributes.values()) if own]
    sections += [] if columns else [_NO_ATTRIBUTES]
    used = [name for name in rows.column_names if name in (*roles.values(), *columns, product)]
    if is_log and len(used) == 1 and not product:
        return sections, []

    keys = [*log.missing_keys(rows, {"item": item}), *(Key(*role) for role in roles.items())]
    selected = "DISTINCT " + ", ".join(f"`{name}`" for name in used) if is_log else "*"
    if product and product not in rows.column_names:
        selected, product = f"{selected}, {product} AS product_of_id", "product_of_id"
    if selected != "*":
        keys.insert(0, Key("query", f"SELECT {selected} FROM source"))
    if product:
        keys.append(Key("product", product, "rows that share it are sizes or colours of one item"))
    items = _section("items", sample.form + keys, "" if is_log else _passed_over(rows, used))
    return [items, *sections], used if is_log else []


def _with_names(sample: Sample, roles: dict[str, str]) -> tuple[Sample, dict[str, str]]:
    """Where there is no header, each column that has a role takes its name."""
    if sample.has_header:
        return sample, roles
    rows = sample.rows.rename_columns({column: role for role, column in roles.items()})
    form = [*sample.form, Key("columns", rows.column_names, "there is no header")]
    return sample._replace(form=form, rows=rows), {role: role for role in roles}


def _passed_over(rows: pa.Table, used: Collection[str]) -> str:
    others = [name for name in rows.column_names if name not in used]
    return f"Passed over: {', '.join(others)}" if others else ""


def _values_of(keys: Sequence[Key]) -> dict[str, Any]:
    return {key.name: key.value for key in keys if key.active}


def _section(name: str, keys: Sequence[Key], remark: str = "") -> str:
    """A section without an active key is itself a comment."""
    lines = [f"[{name}]" if _values_of(keys) else f"# [{name}]"]
    for key in keys:
        line = f"{'' if key.active else '# '}{key.name} = {_toml(key.name, key.value)}"
        lines.append(f"{line}  # {printable(key.comment)}" if key.comment else line)
    return "\n".join([*lines, f"# {printable(remark)}"] if remark else lines) + "\n"


def _toml(name: str, value: Any) -> str:
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update(value)
        return inline.as_string()
    if name in ("pattern", "remove") and "'" not in value:
        return tomlkit.string(value, literal=True).as_string()
    return tomlkit.item(value).as_string()


def _sample_of(
    job: Job,
    key: str,
    path: str,
    encoding: str | None,
    known: Collection[str],
    ids: Collection[str] = (),
) -> Sample:
    """`known` are the columns that the user named, and `ids` cells that no header would have."""
    engine, form = (
        job.engine,
        [Key("path", path), *([Key("encoding", encoding)] if encoding else [])],
    )

    def open_with(*further: Key, header: Iterable[str] = ()) -> OpenTable:
        table, aliases = Table(**_values_of([*form, *further])), {f"{key}.encoding": "--encoding"}
        return open_table(engine, key, table, names=list(header), aliases=aliases)

    table = open_with()
    scan = table.scan
    if not (isinstance(scan, FileScan) and isinstance(scan.format, TextFormat)):
        return Sample(path, form[:1], _first_rows(engine, table), True)
    with opened(engine.storage, scan.files[0]) as stored:
        decoder = codecs.getincrementaldecoder(table.table.encoding)()
        text = decoder.decode(head_of(stored, scan.files[0])).removeprefix("\ufeff")
    records = {one: _records(text, one) for one in SEPARATORS}
    # Of two separators that fit equally, the comma is likelier to be inside a field.
    separator = max(records, key=lambda one: (_agreement(records[one]), one != ","))
    rows = records[separator]
    width = max(widths := [len(row) for row in rows], key=lambda n: (widths.count(n), n))
    given = {folded(name) for name in known if not name.isdecimal()}

    def is_usual(cell: str) -> bool:
        usual = (*log.USERS, *log.ITEMS, "id", *log.TITLES)
        return folded(cell) in given or bool(log.named(usual, [cell]))

    # Lines above the header are titles. A row that has a number and a usual name is still a row.
    for row in rows:
        data = any(_DATUM.fullmatch(cell) or cell in ids for cell in row)
        if len(row) > 1 and sum(map(is_usual, row)) > data:
            header = filter(None, row)
            return Sample(path, form, _first_rows(engine, open_with(header=header)), True)
        if len(row) == width and all(row[:2]):
            break
    if not (data or any(name.isdecimal() for name in known)):
        return Sample(path, form, _first_rows(engine, open_with(header=filter(None, row))), True)
    form.append(Key("separator", separator))
    places = Key("columns", [f"column{place + 1}" for place in range(width)])
    return Sample(path, form, _first_rows(engine, open_with(places)), False)


def _records(text: str, separator: str) -> list[list[str]]:
    """The first rows. A field in quotes may hold many lines, as a shop's HTML does."""
    lines = io.StringIO(text[: csv.field_size_limit()].replace(separator, "\x1f"), newline="")
    rows = ([cell.strip() for cell in row] for row in csv.reader(lines, delimiter="\x1f"))
    return list(islice(filter(any, rows), _RECORDS))


def _agreement(rows: list[list[str]]) -> float:
    """The share of rows that have the commonest number of fields above 1."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(widths.values()) / len(rows) if widths else 0


def _first_rows(engine: Engine, table: OpenTable) -> pa.Table:
    columns = list(dict.fromkeys(table.scan.schema.names))

    def first(tables: Iterator[pa.Table], tally: Tally) -> list[tuple[pa.Table, Tally]]:
        return [(rows[:_ROWS], tally) for rows in islice(gathered(tables, _ROWS), 1)]

    for reading in table.scan.unsplit().start(engine, columns):
        feed = reading.feed(first)
        feed = feed._replace(source=1) if isinstance(feed.source, int) else feed
        for rows, tally in engine.collect(feed):
            if tally.left_out["malformed"] > len(rows):
                table.check(tally + Tally(kept=len(rows)))
            return rows
    raise InputError(f"{table.name} has no rows to draft a config from.")
