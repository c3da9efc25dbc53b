"""`export`: stream the published lists into one file, with one row a user.

It is for a key-value store or an e-mail tool. The writers work on whole columns.
"""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from posixpath import normpath
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.config import Config, load_config
from adaptdiv_spark.dataset.catalogue import read_catalogue
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.listing import data_files
from adaptdiv_spark.io.storage import SCHEMES, Entry, Storage, scheme_of, whole_file
from adaptdiv_spark.publishing.runs import Run, latest_run, open_part, whole_parts

_ROWS_A_BATCH = 2**18
_EXACT_IN_A_DOUBLE = 2**53
_JSON_ESCAPES = {"\\": "\\\\", '"': '\\"'} | {chr(code): f"\\u{code:04x}" for code in range(32)}
_FORMULA = r"^([\s\pZ]*[-=+@－＝＋＠]|['\t\r\n])"  # noqa: RUF001
"""Text that a spreadsheet may compute, or that starts with the quote which stops it doing so."""


class _Column(NamedTuple):
    """A column of the file."""

    name: str
    type: pa.DataType
    source: str
    """The column of the lists that it comes from, or else one of the catalogue's."""
    shelf: str | None = None
    """Set if it holds a list: that of this shelf, which is "" for a user without shelves."""
    headings: Sequence[str] = ()
    """In CSV, a list has a column for each rank: `item_1`, `item_2` and so on."""


class _Catalogue(NamedTuple):
    """Each item once, with the columns that go into the file."""

    ids: pa.StringArray
    columns: Mapping[str, pa.Array]

    def of(self, items: pa.Array, column: str) -> pa.Array:
        """Null for an item that has left. The few are hashed, and the catalogue looked up."""
        items = items.dictionary_encode()
        places = pc.index_in(self.ids, items.dictionary.cast(pa.string()))
        rows = np.full(len(items.dictionary), -1)
        rows[places.drop_null()] = np.flatnonzero(places.is_valid())
        values = self.columns[column].take(pa.array(rows, mask=rows < 0))
        return pa.DictionaryArray.from_arrays(items.indices, values)


def export(
    asked: Job,
    path: str,
    *,
    titles: bool = False,
    similar: bool = False,
    columns: Sequence[str] = (),
) -> int:
    """Export the run that `LATEST` names, and return the number of rows.

    The job is not opened: one that needs only the output and the catalogue stands in for it.
    """
    config, columns = asked.config, columns.split(",") if isinstance(columns, str) else columns
    columns = list(dict.fromkeys(filter(None, map(str.strip, columns))))
    if PurePosixPath(path).suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot export to {path}. End its name in one of {', '.join(_WRITERS)}.")
    if (reads_items := bool(titles or columns)) and not config.items:
        raise InputError(
            "Titles and columns come from the catalogue. Add [items], or export without them."
        )
    with Job(asked.session, _narrowed(config, path, reads_items), asked.given) as job:
        run = latest_run(job.storage, (config.output.of_similar if similar else config.output).path)
        _check_destination(job.storage, config, path)
        catalogue, target = _catalogue(job, titles, columns), job.storage.path_for_nearby(path)
        with job.stage("export"):
            return job.storage.nearby(lambda near: _export_run(near, run, target, catalogue))


def _narrowed(config: Config, path: str, reads_items: bool) -> Config:
    """Without the sections that could start Spark, or read a table, for nothing."""
    needs_hadoop = config.engine == "auto" and scheme_of(path) not in SCHEMES
    sections = {"interactions": {}, "rerank": {"method": "none"}}
    own = {"engine": "spark" if needs_hadoop else config.engine}
    narrow = load_config(sections | own | {"output": {"path": config.output.path}})
    return narrow.model_copy(update={"items": config.items if reads_items else None})


def _check_destination(storage: Storage, config: Config, path: str) -> None:
    """Refuse a file that a job reads, or would read, by whatever path it is named."""
    output, target = config.output, _real(storage, path)
    tables = _paths(config.model_dump(exclude={"output"}))
    for own in (*tables, f"{output.path}/runs", f"{output.of_similar.path}/runs"):
        is_near = scheme_of(own) in ("", "file", scheme_of(path))
        place = _real(storage, own) if is_near else _bare(own)
        # A pattern may match a folder above the file, and may offer a choice, as in {a,b}.
        pattern = re.sub(r"\{[^{}]*\}", "*", place)
        is_read = f"{target}/".startswith(f"{place}/") or fnmatchcase(f"{target}/", f"{pattern}/*")
        if is_read or _is_linked(storage, target, own):
            raise InputError(
                f"{path} would overwrite or join {own}, which jobs read. Name another."
            )
    if (found := storage.entry(path)) and found.is_folder:
        raise InputError(f"{path} is a folder. Name a file.")


def _real(storage: Storage, path: str) -> str:
    absolute = storage.absolute(path)
    return _bare(absolute) if scheme_of(absolute) else os.path.realpath(absolute)


def _bare(uri: str) -> str:
    """Without the scheme and any password, as `s3:` and `s3a:` name the same object."""
    return normpath(re.sub(r"^\w+:/+([^/@:]*:[^@]*@)?", "", uri))


def _is_linked(storage: Storage, target: str, table: str) -> bool:
    """Whether the local file is there, and one of the table's files is a link to it."""
    if scheme_of(table) in ("", "file") and Path(target).is_absolute() and Path(target).exists():
        with suppress(
            InputError, OSError
        ):  # this job does not read the table, and it may be absent
            return any(Path(one.entry.path).samefile(target) for one in data_files(storage, table))
    return False


def _paths(tree: dict[str, Any]) -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _paths(value)
        elif key.endswith("path") and isinstance(value, str):
            yield value


def _catalogue(job: Job, titles: bool, names: Sequence[str]) -> _Catalogue:
    """Numbers and flags stay what they are, and all else becomes text."""
    catalogue, columns = read_catalogue(job, names), {}
    if catalogue.ids is None:
        return _Catalogue(pa.array([], pa.string()), {})
    if titles and catalogue.titles is None:
        raise InputError(f"{job.tables['items'].name} has no column of titles. Set items.title.")
    ids = catalogue.ids.unique()
    first_rows = pc.index_in(ids, catalogue.ids)
    wanted = {"titles": pa.chunked_array([catalogue.titles])} if titles else {}
    for name, column in (wanted | {name: catalogue.columns[name] for name in names}).items():
        values, kind = column.take(first_rows).combine_chunks(), column.type
        if pa.types.is_nested(kind):
            raise InputError(
                f"{job.tables['items'].name}: column {name!r} holds several values in a cell, and "
                "--columns takes one. Choose one with items.query."
            )
        if pa.types.is_floating(kind):
            values = pc.if_else(pc.is_finite(values), values, None)
        columns[name] = values if cells.is_number(kind) else values.cast(pa.string())
    return _Catalogue(ids, columns)


def _export_run(storage: Storage, run: Run, path: str, catalogue: _Catalogue) -> int:
    parts, write = whole_parts(storage, run), _WRITERS[PurePosixPath(path).suffix.lower()]
    if not run.facts.recommendations:
        raise InputError(f"Run {run.id} has no lists, so there is nothing to export.")
    columns = _columns(storage, run, parts, catalogue, is_json=write is _write_jsonl)
    written = 0

    def batches() -> Iterator[list[pa.Array]]:
        nonlocal written
        for rows in _whole_lists(storage, parts):
            yield (arrays := list(_by_owner(rows, columns, catalogue, run)))
            written += len(arrays[0])

    with whole_file(storage, path) as file:
        write(file, batches(), columns)
    return written


def _columns(
    storage: Storage, run: Run, parts: list[Entry], catalogue: _Catalogue, is_json: bool
) -> list[_Column]:
    """The file's columns, from a first pass that finds the longest lists and the largest ids."""
    (owner, item), longest = run.id_columns, dict.fromkeys([*run.shelves, ""], 0)
    too_large = set[str]()
    for part in parts:
        with open_part(storage, part) as file:
            kinds = dict(zip(file.schema_arrow.names, file.schema_arrow.types, strict=True))
            numbers = [name for name in (owner, item) if is_json and not cells.is_text(kinds[name])]
            read = [name for name in ("rank", "shelf", *numbers) if name in kinds]
            for rows in file.iter_batches(_ROWS_A_BATCH, columns=read):
                too_large.update(name for name in numbers if _is_too_large(rows[name]))
                for shelf in longest:
                    ranks = rows["rank"].to_numpy()[_is_on(shelf, rows)]
                    longest[shelf] = int(ranks.max(initial=longest[shelf]))
    # JavaScript reads every number as a double, which would turn a large id into another.
    kinds |= dict.fromkeys(too_large, pa.string())
    listed = [("items" if item == "item" else item, item, kinds[item], item)]
    for name, values in catalogue.columns.items():
        kind = pa.string() if is_json and _is_too_large(values) else values.type
        listed.append((name, "title" if name == "titles" else name, kind, f"catalogue {name}"))
    columns = [_Column(owner, kinds[owner], owner)]
    if not longest[""]:
        del longest[""]
    for shelf, length in longest.items():
        prefix = f"{shelf}_" if shelf else ""
        for name, heading, kind, source in listed:
            headings = [f"{prefix}{heading}_{rank}" for rank in range(1, max(length, 1) + 1)]
            columns.append(_Column(prefix + name, pa.list_(kind), source, shelf, headings))
    columns += [_Column("arm", pa.string(), "arm")] if "arm" in kinds else []
    for names in ([one.name for one in columns], _header(columns)):
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"The file would have two columns {twice[0]!r}. Leave that one out of --columns."
            )
    return columns


def _is_too_large(values: pa.Array) -> bool:
    if not (pa.types.is_integer(values.type) or pa.types.is_decimal(values.type)):
        return False
    ends = pc.min_max(values).as_py().values()
    return any(abs(end or 0) >= _EXACT_IN_A_DOUBLE for end in ends)


def _is_on(shelf: str, rows: pa.RecordBatch) -> Array:
    if "shelf" not in rows.column_names:
        return np.ones(len(rows), bool)
    return np.asarray(pc.equal(rows["shelf"], shelf))


def _whole_lists(storage: Storage, parts: list[Entry]) -> Iterator[pa.RecordBatch]:
    """The rows of the files, in batches that hold all of a user's rows or none."""
    held: list[pa.RecordBatch] = []
    for part in parts:
        with open_part(storage, part) as file:
            names = [name for name in file.schema_arrow.names if name not in ("score", "source")]
        with open_part(storage, part, read_dictionary=names[1:]) as file:
            for rows in file.iter_batches(_ROWS_A_BATCH, columns=names):
                if last := int(np.flatnonzero(_changes(rows[0])).max(initial=0)):
                    yield pa.concat_batches([*held, rows[:last]])
                    # Compacted, or each batch would inherit the dictionaries of all before it.
                    held, rows = [], _compacted(rows[last:])
                held.append(rows)
    yield pa.concat_batches(held)


def _compacted(rows: pa.RecordBatch) -> pa.RecordBatch:
    columns = [
        column.dictionary_decode().dictionary_encode()
        if pa.types.is_dictionary(column.type)
        else column
        for column in rows.columns
    ]
    return pa.record_batch(columns, rows.schema)


def _changes(values: pa.Array) -> Array:
    """Whether each value differs from the one before. The first does."""
    return np.r_[True, np.asarray(pc.not_equal(values[1:], values[:-1]))]


def _by_owner(
    rows: pa.RecordBatch, columns: Sequence[_Column], catalogue: _Catalogue, run: Run
) -> Iterator[pa.Array]:
    """The file's columns for these rows. Values may be dictionary-encoded."""
    ranks, new_owner = rows["rank"].to_numpy(), _changes(rows[0])
    new_list = new_owner | (_changes(rows["shelf"]) if run.shelves else False)
    if (ranks != np.where(new_list, 1, np.roll(ranks, 1) + 1)).any():
        raise InputError(f"{run.lists} is no longer in the order in which it was published.")
    firsts = np.flatnonzero(new_owner)
    for _, kind, source, shelf, _ in columns:
        if shelf is None:
            yield rows[source].take(firsts).cast(kind)
            continue
        is_on = _is_on(shelf, rows)
        values = rows[1] if is_on.all() else rows[1].filter(is_on)
        if source != run.id_columns[1]:
            values = catalogue.of(values, source.removeprefix("catalogue "))
        if not cells.is_text(getattr(values.type, "value_type", values.type)):
            values = values.cast(kind.value_type)
        bounds = starts_of(np.add.reduceat(is_on, firsts, dtype=np.int32)).astype(np.int32)
        yield pa.ListArray.from_arrays(bounds, values)


def _write_jsonl(
    file: IO[bytes], batches: Iterable[list[pa.Array]], columns: Sequence[_Column]
) -> None:
    for arrays in batches:
        parts: list[str | pa.Array] = []
        for column, array in zip(columns, arrays, strict=True):
            parts.append(f"{',' if parts else '{'}{json.dumps(column.name, ensure_ascii=False)}:")
            if column.headings:
                values = _each(_json, array.values).fill_null("null")
                listed = pa.ListArray.from_arrays(array.offsets, values)
                parts += ["[", pc.binary_join(listed, ","), "]"]
            else:
                parts.append(_each(_json, array))
        _write_lines(file, _joined(*parts, "}\n"))


def _write_csv(
    file: IO[bytes], batches: Iterable[list[pa.Array]], columns: Sequence[_Column]
) -> None:
    csv.writer(header := io.StringIO(), lineterminator="\n").writerow(_header(columns))
    file.write(header.getvalue().encode())
    for arrays in batches:
        parts: list[str | pa.Array] = []
        for column, array in zip(columns, arrays, strict=True):
            if column.headings:
                values = _each(_csv, array.values).fill_null("")
                listed = pa.ListArray.from_arrays(array.offsets, values)
                lacking = len(column.headings) - np.maximum(np.diff(array.offsets), 1)
                parts += [pc.binary_join(listed, ","), pc.binary_repeat(",", lacking), ","]
            else:
                parts += [_each(_csv, array), ","]
        _write_lines(file, _joined(*parts[:-1], "\n"))


def _header(columns: Sequence[_Column]) -> list[str]:
    return [heading for column in columns for heading in column.headings or [column.name]]


def _write_parquet(
    file: IO[bytes], batches: Iterable[list[pa.Array]], columns: Sequence[_Column]
) -> None:
    from pyarrow.parquet import ParquetWriter

    schema = pa.schema([(column.name, column.type) for column in columns])
    repeating = [one.name + ".list.element" * bool(one.headings) for one in columns[1:]]
    with ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for arrays in batches:
            writer.write_batch(pa.record_batch(arrays, schema.names).cast(schema))


_WRITERS = {".jsonl": _write_jsonl, ".parquet": _write_parquet, ".csv": _write_csv}


def _each(spell: Callable[[pa.Array], pa.Array], values: pa.Array) -> pa.Array:
    """The values as they are written. Text that repeats is spelled once."""
    if pa.types.is_dictionary(values.type):
        return _each(spell, values.dictionary).take(values.indices)
    return spell(values) if cells.is_text(values.type) else values.cast(pa.string())


def _json(texts: pa.Array) -> pa.Array:
    met = set(np.flatnonzero(np.bincount(cells.bytes_of(texts)[1])))
    for letter, escape in _JSON_ESCAPES.items():
        if ord(letter) in met:
            texts = pc.replace_substring(texts, letter, escape)
    return _joined('"', texts, '"')


def _csv(texts: pa.Array) -> pa.Array:
    """Always in quotes, so that no spreadsheet starts a cell at a semicolon or a tab within."""
    opening = pc.if_else(pc.match_substring_regex(texts, _FORMULA), "\"'", '"')
    return _joined(opening, pc.replace_substring(texts, '"', '""'), '"')


def _joined(*parts: str | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _write_lines(file: IO[bytes], lines: pa.Array) -> None:
    bounds, letters = cells.bytes_of(lines)
    file.write(letters[bounds[0] :].data)
