"""Writes the published lists to one file, for a key-value store or an e-mail tool."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from posixpath import normpath
from typing import Any

import pyarrow.compute as pc

from adaptdiv_spark.config import Config, load_config
from adaptdiv_spark.dataset.catalogue import read_catalogue
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.arrow_storage import SCHEMES
from adaptdiv_spark.io.storage import Storage, scheme_of
from adaptdiv_spark.publishing.export import WRITERS, Titles, export_run
from adaptdiv_spark.publishing.runs import latest_run


def export(asked: Job, path: str, *, titles: bool = False, similar: bool = False) -> int:
    """Export the run that `LATEST` names, and return the number of rows.

    The job is not opened: one that needs only the output and the catalogue stands in for it.
    """
    config = asked.config
    if not (write := WRITERS.get(PurePosixPath(path).suffix.lower())):
        raise InputError(f"Cannot export to {path}. End its name in one of {', '.join(WRITERS)}.")
    if titles and not config.items:
        raise InputError("Titles come from the catalogue. Add [items], or export without them.")
    with Job(asked.session, _narrowed(config, path, titles), asked.given) as job:
        _check_destination(job.storage, config, path)
        run = latest_run(job.storage, (config.output.of_similar if similar else config.output).path)
        named, target = _titles(job) if titles else None, job.storage.path_for_nearby(path)
        with job.stage("export"):
            return job.storage.nearby(lambda near: export_run(near, run, target, write, named))


def _narrowed(config: Config, path: str, titles: bool) -> Config:
    """Without the sections that could start Spark, or read a table, for nothing."""
    needs_hadoop = config.engine == "auto" and scheme_of(path) not in SCHEMES
    sections = {"interactions": {}, "rerank": {"method": "none"}}
    own = {"engine": "spark" if needs_hadoop else config.engine}
    narrow = load_config(sections | own | {"output": {"path": config.output.path}})
    return narrow.model_copy(update={"items": config.items if titles else None})


def _check_destination(storage: Storage, config: Config, path: str) -> None:
    target, output = normpath(storage.absolute(path)), config.output
    tables = _paths(config.model_dump(exclude={"output"}))
    for own in (*tables, f"{output.path}/runs", f"{output.of_similar.path}/runs"):
        is_near = scheme_of(own) in ("", "file", scheme_of(path))
        place = normpath(storage.absolute(own) if is_near else own)
        if f"{target}/".startswith(f"{place}/") or fnmatchcase(target, place):
            raise InputError(
                f"{path} would overwrite or join {own}, which jobs read. Name another."
            )
    if (found := storage.entry(path)) and found.is_folder:
        raise InputError(f"{path} is a folder. Name a file.")


def _paths(tree: dict[str, Any]) -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _paths(value)
        elif key.endswith("path") and isinstance(value, str):
            yield value


def _titles(job: Job) -> Titles:
    catalogue = read_catalogue(job)
    if catalogue.ids is None or catalogue.titles is None:
        raise InputError(f"{job.tables['items'].name} has no column of titles. Set items.title.")
    ids = catalogue.ids.unique()
    return Titles(ids, catalogue.titles.take(pc.index_in(ids, catalogue.ids)))
