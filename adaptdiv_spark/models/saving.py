"""A trained model on disk: JSON and NumPy arrays, versioned, with nothing pickled."""

import json
import zipfile
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark import __version__
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import is_outside, loaded_trainer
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
    folder: str | None = None
    """Where it was read from, if it was saved."""
    trained_at: str | None = field(
        default_factory=lambda: datetime.now(UTC).isoformat(), compare=False
    )
    """When training ended. None in a model that an earlier version saved."""

    def validate(self) -> None:
        """Raise a `ValueError` unless all parts are finite and fit each other."""
        self.model.validate()
        ids, embeddings = self.item_ids, self.embeddings
        if len(ids) != len(self.model.known) or not len(ids):
            raise ValueError(f"{len(ids):,} ids are given for {len(self.model.known):,} items")
        if ids.null_count or not pc.less(ids[:-1], ids[1:]).to_numpy(zero_copy_only=False).all():
            raise ValueError("the ids of the items do not ascend")
        if embeddings is not None and not (
            embeddings.dtype.kind == "f"
            and embeddings.ndim == 2
            and len(embeddings) == len(ids)
            and np.isfinite(embeddings).all()
        ):
            raise ValueError("the embeddings are not one finite vector an item")


def write_model(trained: TrainedModel, folder: Path) -> None:
    values = {one.name: getattr(trained.model, one.name) for one in fields(trained.model)}
    values[_EMBEDDINGS] = trained.embeddings
    arrays: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, np.ndarray)}
    manifest = {
        "format": FORMAT,
        "adaptdiv": __version__,
        "trained_at": trained.trained_at,
        "model": trained.name,
        "settings": trained.settings,
        "constants": {k: v for k, v in values.items() if k not in {*arrays, _EMBEDDINGS}},
    }
    # As np.savez, which in NumPy 1 leaves its archive open after a failed write.
    with zipfile.ZipFile(folder / "arrays.npz", "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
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
        name, settings = manifest["model"], dict(manifest["settings"])
        if not (trainer := loaded_trainer(name)):
            raise InputError(f"{shown} holds a model of the kind {name!r}, {_why_unknown(name)}")
        with np.load(folder / "arrays.npz", allow_pickle=False) as stored:
            arrays = {key: np.asarray(array, order="C") for key, array in stored.items()}
        embeddings = arrays.pop(_EMBEDDINGS, None)
        model = trainer.model_type(**arrays, **manifest["constants"])
        item_ids = pa.array(json.loads((folder / "items.json").read_text()), pa.string())
        when = manifest.get("trained_at")
        trained = TrainedModel(name, settings, item_ids, model, embeddings, shown, when)
        trained.validate()
    except InputError:
        raise
    except Exception as error:  # zipfile, NumPy and Arrow each have many errors for damaged bytes
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{shown} is not a whole saved model ({cause}). Train again.") from None
    return trained


def _why_unknown(name: str) -> str:
    if is_outside(name):
        return (
            "and only a config may name code to import. If you trust that code, set "
            f'candidates.model = "{name}"; in Python, import it first.'
        )
    return f"which adaptdiv {__version__} does not have. Upgrade adaptdiv, or train again."
