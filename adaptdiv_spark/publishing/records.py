"""One run's folder: its record, and whether its lists are as they were written."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pydantic import AliasPath, AwareDatetime, BaseModel, Field, ValidationError

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import Entry, Storage
from adaptdiv_spark.report.display import Displayed
from adaptdiv_spark.report.page import Table, Verdict

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

RUN_FORMAT = 2
"""Format 1 keeps no sample of its lists, and its record lacks `parts` and `model`, among others."""
RECORD = "run.json"
RUN_ID = re.compile(r"\d{8}T\d{9}Z-[0-9a-f]{6}")


class Facts(BaseModel, defer_build=True):
    """What later jobs need of a record. One that lacks any of it is damaged."""

    id: str
    previous: str | None
    trained: bool
    started: AwareDatetime
    published: AwareDatetime | None = None
    newest_row: AwareDatetime | None
    recommendations: int
    parts: dict[str, int] | None = None
    config: dict[str, Any]
    as_of: AwareDatetime | None = Field(
        None, validation_alias=AliasPath("config", "interactions", "as_of")
    )
    experiment: str | None = Field(None, validation_alias=AliasPath("config", "experiment", "name"))
    rows: int = Field(gt=0, validation_alias=AliasPath("rows", "interactions", "kept"))
    eligible: int = Field(ge=0, validation_alias=AliasPath("items", "eligible"))
    served: int = Field(ge=0, validation_alias=AliasPath("users", "served"))


@dataclass(frozen=True, repr=False)
class Run(Displayed):
    """A finished run."""

    id: str
    folder: str
    record: dict[str, Any]
    """What `run.json` holds."""

    @property
    def lists(self) -> str:
        """The folder of its lists."""
        return f"{self.folder}/recommendations"

    @property
    def facts(self) -> Facts:
        return Facts.model_validate(self.record)

    @property
    def moment(self) -> datetime:
        """The time that it stands for: its `as_of`, or else its start."""
        return self.facts.as_of or self.facts.started

    @property
    def live_from(self) -> datetime:
        """From when users can have seen its lists: its `as_of`, or else its publication."""
        return self.facts.as_of or self.facts.published or self.facts.started

    def overview(self) -> tuple[Verdict, list[Table]]:
        from adaptdiv_spark.report.runs import run_overview

        if self.record.get("lists_for") == "items":
            return Verdict(f"Published similar items for {self.facts.served:,} items."), []
        return run_overview(self.record)


def read_run(storage: Storage, output: str, name: str | None) -> Run | None:
    """None if there is no such record. Raises if it is damaged, or of a later format."""
    folder = f"{output}/runs/{name}"
    path = f"{folder}/{RECORD}"
    if not (name and RUN_ID.fullmatch(name)) or (stored := read_if_there(storage, path)) is None:
        return None
    try:
        run = Run(name, folder, json.loads(stored))
        if run.record["format"] > RUN_FORMAT:
            raise InputError(
                f"{path} is of a later format, {run.record['format']}. Upgrade adaptdiv."
            )
        if run.facts.id == name:
            return run
        cause = "it is another run's"
    except ValidationError as error:
        cause = f"{'.'.join(map(str, error.errors()[0]['loc']))} is missing or wrong"
    except (ValueError, KeyError, TypeError):
        cause = "it is cut short, or no record"
    raise InputError(f"{path} is damaged: {cause}.")


def read_if_there(storage: Storage, path: str) -> bytes | None:
    """Another job may delete the file between two calls."""
    try:
        return storage.read(path) if storage.exists(path) else None
    except InputError:
        if storage.exists(path):
            raise
        return None


def parts_of(storage: Storage, folder: str) -> list[Entry]:
    """The files that a reader of a Parquet folder takes, by name."""
    return [file for file in storage.entries(folder) if not file.name.startswith(("_", "."))]


def whole_parts(storage: Storage, run: Run) -> list[Entry]:
    """The files of a run's lists. Raises if any has gone, been cut or been added."""
    parts, facts = parts_of(storage, run.lists), run.facts
    if facts.parts is not None:
        differing = facts.parts.items() ^ {part.name: part.size for part in parts}.items()
        problem = f"{min(differing)[0]} is not as it was written" if differing else None
    else:
        rows = 0
        for part in parts:
            with open_part(storage, part) as file:
                rows += file.metadata.num_rows
        expected = facts.recommendations
        problem = f"it has {rows:,} of {expected:,} rows" if rows != expected else None
    if problem:
        raise InputError(f"{run.lists} is damaged: {problem}.")
    return parts


@contextmanager
def open_part(storage: Storage, part: Entry, **options: Any) -> Iterator["ParquetFile"]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with storage.open(part) as stored:
        try:
            yield ParquetFile(stored, **options)
        except (pa.ArrowInvalid, OSError):  # what storage raises is neither
            raise InputError(f"{part.path} is damaged: it is no whole Parquet file.") from None
