"""How much lists change from run to run, on a fixed sample of users that each run keeps.

A sample is (rows, 2) uint64: the hashes of a user's id and of an item's. A run samples the users
whose draw is below a bound, so of two runs' samples the smaller lies within the larger.
"""

import io

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.engine.storage import Storage
from adaptdiv_spark.hashing import hash_ids, mix, uniform
from adaptdiv_spark.publishing.records import Run, open_part, read_if_there, whole_parts
from adaptdiv_spark.reading import cells
from adaptdiv_spark.recommendation.lists import Recommendations
from adaptdiv_spark.recommendation.outputs import ServedBlock

SAMPLE = "sample.npy"

_SAMPLED_USERS = 5_000
_SALT = 0x5A3D1E
_NO_ROWS = np.empty((0, 2), np.uint64)


def list_change(old: Array, new: Array) -> float:
    """The share of `new`'s rows that `old` lacks, among users of both. 1 if there is none."""
    returning = new[_among(new[:, 0], old[:, 0])]
    kept = _among(mix(*returning.T), mix(*old.T))
    return float(np.mean(~kept)) if len(returning) else 1.0


def sample_of(result: Recommendations) -> Array:
    parts = result.blocks.only("lists").sum(_sample_block, result.summary["users"]["served"])
    users, items = np.concatenate([_NO_ROWS, *(parts or [])]).T
    return np.column_stack([users, result.dataset.item_keys[items]])


def to_bytes(sample: Array) -> bytes:
    np.save(stored := io.BytesIO(), sample)
    return stored.getvalue()


def stored_sample(storage: Storage, run: Run) -> Array:
    """From the run's lists, if it has no sample that can be read, as in format 1."""
    try:
        sample = np.load(io.BytesIO(read_if_there(storage, f"{run.folder}/{SAMPLE}") or b""))
        if (sample.dtype, sample.shape[1:]) == (np.uint64, (2,)):
            return sample
    except (ValueError, EOFError):
        pass
    parts = [_NO_ROWS]
    for part in whole_parts(storage, run):
        with open_part(storage, part) as file:
            for rows in file.iter_batches(columns=file.schema_arrow.names[:2]):
                users = _keys(rows[0])
                taken = _is_sampled(users, run.facts.served)
                parts.append(np.column_stack([users[taken], _keys(rows[1].filter(taken))]))
    return np.concatenate(parts)


def _sample_block(block: ServedBlock, served: int) -> list[Array]:
    """With the items' numbers in place of their hashes."""
    keys = hash_ids(block.lists.ids)
    taken = np.flatnonzero(_is_sampled(keys, served))
    items = block.lists.items[taken]
    users = keys[taken[np.nonzero(items >= 0)[0]]]
    return [np.column_stack([users, items[items >= 0].astype(np.uint64)])]


def _is_sampled(keys: Array, served: int) -> Array:
    return uniform(keys, _SALT) * served < _SAMPLED_USERS


def _keys(ids: pa.Array) -> Array:
    return hash_ids(cells.ids(pa.chunked_array([ids])))


def _among(keys: Array, others: Array) -> Array:
    others = np.sort(others)
    return np.searchsorted(others, keys, "right") > np.searchsorted(others, keys)
