"""Learns item vectors from the log alone."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.hashing import mix, uniform
from adaptdiv_spark.users.rows import Rows

if TYPE_CHECKING:
    from adaptdiv_spark.data.dataset import Dataset


def learn_embeddings(dataset: "Dataset") -> Array:
    """(items, dimensions) unit vectors, 0 for an item that has none. It needs the blocks' `log`."""
    item2vec, logs = dataset.job.config.item2vec, dataset.blocks.only("keys", "log")
    rows = logs.sum(lambda block, _: len(block.log.rows.items), None)
    shared = (dataset.item_ids, dataset.item_keys, item2vec.max_rows / rows, dataset.seed)
    sequences = Rows.stack(logs.sum(_sequences, shared))
    return item2vec.fit(sequences, dataset.item_keys, dataset.seed)


def _sequences(block: Block, shared: tuple[pa.StringArray, Array, float, int]) -> list[Rows]:
    """A sample of users' rows in time order. Those of one instant are ordered by hashes."""
    item_ids, item_keys, share, seed = shared
    log = block.log.numbered_as(item_ids)
    users = np.flatnonzero((uniform(block.keys, seed) < share) & (log.lengths > 0))
    log, keys = log.take(users), block.keys[users]
    shuffled = mix(keys[log.owners], item_keys[log.items])
    return [log.sorted_by(shuffled) if log.times is None else log.sorted_by(log.times, shuffled)]
