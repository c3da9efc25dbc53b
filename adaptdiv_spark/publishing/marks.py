"""Keeps a rollback and a clean-up from both taking one run, on storage that has no locks.

Each first writes a mark of its own, and only then looks for the other's. So at least one of them
sees the other, and gives way. A mark is an empty file beside `LATEST`.
"""

import re
import uuid
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from adaptdiv_spark.engine.storage import Storage

Purpose = Literal["restoring", "deleting"]

_ABANDONED_AFTER = timedelta(days=7)
_NAME = re.compile(r"_(restoring|deleting)_([^_]+)_(\d{8}T\d{6})-[0-9a-f]+")


class Mark(NamedTuple):
    path: str
    purpose: str
    run: str
    made: str


def put_mark(storage: Storage, output: str, purpose: Purpose, run: str) -> str:
    """Returns the mark's path."""
    path = f"{output}/_{purpose}_{run}_{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:12]}"
    storage.write(path, b"")
    return path


def all_marks(storage: Storage, output: str) -> list[Mark]:
    found = filter(None, map(_NAME.fullmatch, storage.names(output)))
    return [Mark(f"{output}/{name[0]}", name[1], name[2], name[3]) for name in found]


def is_marked(storage: Storage, output: str, purpose: Purpose, run: str) -> bool:
    return any(
        (mark.purpose, mark.run) == (purpose, run) and not is_abandoned(mark.made)
        for mark in all_marks(storage, output)
    )


def is_abandoned(began: str) -> bool:
    """Whether a job that began then must be dead. `began` is a run's id, or a mark's time."""
    return began < f"{datetime.now(UTC) - _ABANDONED_AFTER:%Y%m%dT%H%M%S}"
