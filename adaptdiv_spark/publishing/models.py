"""Saved models, in an output folder or anywhere else."""

from typing import Any

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.models.saving import MANIFEST, TrainedModel, read_model, write_model
from adaptdiv_spark.publishing.runs import find_latest, nearby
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
        return read_model(copy, folder)


def describe_model(model: TrainedModel) -> dict[str, Any]:
    """For a run's record."""
    return redacted({"name": model.name, "settings": model.settings, "folder": model.folder})


def newest_model(storage: Storage, output: str) -> str:
    """The folder of the newest whole model: from `train`, or from the run that `LATEST` names."""
    return nearby(storage, output, _newest_model)


def _newest_model(storage: Storage, output: str) -> str:
    folders = {name: f"{output}/models/{name}" for name in storage.names(f"{output}/models")}
    run = find_latest(storage, output)
    # A run of `recommend` holds a copy of an older model, which must not pass for a new one.
    if run and (run.record["trained"] or not folders):
        folders[run.id] = f"{run.folder}/model"
    for name in sorted(folders, reverse=True):
        if storage.exists(f"{folders[name]}/{MANIFEST}"):
            return folders[name]
    raise InputError(f"{output} holds no saved model. Run `adaptdiv train` first, or pass --model.")
