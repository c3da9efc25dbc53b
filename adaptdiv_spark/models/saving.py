"""A trained model on disk: JSON and NumPy arrays, versioned, with nothing pickled."""

import json
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark import __version__
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import Trainers
from adaptdiv_spark.models.interface import Model

FORMAT = 1
MANIFEST = "model.json"
"""Written last: a folder that has it is whole."""
_EMBEDDINGS = "item2vec.embeddings"


@dataclass(frozen=True)
class TrainedModel:
    """A fitted model with the ids of its items."""

    name: str
    settings: dict[str, Any]
    item_ids: pa.StringArray
    model: Model
    embeddings: Array | None = None
    """Item2Vec's vectors, if the job that trained the model used them."""


def write_model(trained: TrainedModel, folder: Path) -> None:
    values = {field.name: getattr(trained.model, field.name) for field in fields(trained.model)}
    values[_EMBEDDINGS] = trained.embeddings
    arrays: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, np.ndarray)}
    manifest = {
        "format": FORMAT,
        "adaptdiv": __version__,
        "model": trained.name,
        "settings": trained.settings,
        "constants": {k: v for k, v in values.items() if k not in {*arrays, _EMBEDDINGS}},
    }
    np.savez(folder / "arrays.npz", **arrays)
    (folder / "items.json").write_text(json.dumps(trained.item_ids.to_pylist()))
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, default=np.generic.item) + "\n")


def read_model(folder: Path, shown: str) -> TrainedModel:
    """`shown` is the folder's name in messages."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{shown} holds a model of format {manifest['format']} from adaptdiv "
                f"{manifest.get('adaptdiv')}, which this version, {__version__}, cannot read. "
                "Upgrade adaptdiv, or train again."
            )
        if (name := manifest["model"]) not in Trainers.model_fields:
            raise InputError(
                f"{shown} holds a model of the kind {name!r}, which adaptdiv {__version__} does "
                "not have. Upgrade adaptdiv, or train again."
            )
        with np.load(folder / "arrays.npz", allow_pickle=False) as stored:
            arrays = dict(stored)
        embeddings = arrays.pop(_EMBEDDINGS, None)
        model = getattr(Trainers(), name).model_type(**arrays, **manifest["constants"])
        item_ids = pa.array(json.loads((folder / "items.json").read_text()), pa.string())
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{shown} is not a whole saved model ({cause}). Train again.") from None
    return TrainedModel(name, manifest["settings"], item_ids, model, embeddings)
