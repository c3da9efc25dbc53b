"""Saved models, in an output folder or anywhere else."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.models.saving import MANIFEST, TrainedModel, read_model, write_model
from adaptdiv_spark.publishing import nights, runs
from adaptdiv_spark.redaction import redacted


def save_model(storage: Storage, model: TrainedModel, folder: str) -> None:
    """Write a model to a new folder, at any path or URI."""
    if storage.names(folder):
        raise InputError(f"{folder} is not empty. Save the model to a new folder.")
    with storage.uploading(folder) as scratch:
        write_model(model, scratch)


def load_model(storage: Storage, folder: str) -> TrainedModel:
    """Read the model that `train`, `run` or `save_model` wrote."""
    if not storage.exists(f"{folder}/{MANIFEST}"):
        raise InputError(
            f"{folder} holds no saved model. Name a folder such as out/models/<id> or "
            "out/runs/<id>/model."
        )
    with storage.downloaded(folder) as copy:
        return replace(read_model(copy, folder), trained_at=_trained_at(storage, folder))


def describe_model(model: TrainedModel) -> dict[str, Any]:
    """For a run's record."""
    return redacted({"name": model.name, "settings": model.settings, "folder": model.folder})


def newest_model(storage: Storage, output: str) -> str:
    """The folder of the model that was trained last, by `train` or by a run not rolled back."""
    return runs.nearby(storage, output, _newest_model)


def _newest_model(storage: Storage, output: str) -> str:
    folders = [f"{output}/models/{name}" for name in storage.names(f"{output}/models")]
    copies = []
    for night in nights.history(storage, output, runs.find_latest(storage, output))[::-1]:
        with suppress(InputError):
            if run := runs.read_run(storage, output, night.run):
                if run.facts.trained:
                    folders.append(f"{run.folder}/model")
                    break
                # Clean-up may have left only a copy. Before format 3, a copy did not tell its age.
                if run.record["format"] >= 3 or not folders:
                    copies.append(f"{run.folder}/model")
    whole = [folder for folder in folders + copies if storage.exists(f"{folder}/{MANIFEST}")]
    if not whole:
        raise InputError(
            f"{output} holds no saved model. Run `adaptdiv train` first, or pass --model."
        )
    return max(whole, key=lambda folder: datetime.fromisoformat(_trained_at(storage, folder)))


def _trained_at(storage: Storage, folder: str) -> str:
    """By the model's own record; for an older one, by the id in its path, or else by its file."""
    path = f"{folder}/{MANIFEST}"
    with suppress(ValueError, KeyError, TypeError):
        return datetime.fromisoformat(json.loads(storage.read(path))["trained_at"]).isoformat()
    if ids := runs.RUN_ID.findall(folder):
        return datetime.strptime(ids[-1].partition("-")[0], "%Y%m%dT%H%M%S%f%z").isoformat()
    file = storage.entry(path)
    return datetime.fromtimestamp(file.modified / 1e9 if file else 0, UTC).isoformat()
