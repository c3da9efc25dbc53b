"""Implicit ALS by `pyspark.ml`: a choice of trainer, and the test of our own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark.engine import SparkEngine


def fit_item_factors(
    engine: "SparkEngine", ratings: DataFrame, items: int, blocks: int, **settings: Any
) -> Array:
    """(items, factors) from `user`, `item` and `rating`. Fixed `blocks` make the result repeat."""
    from pyspark.ml.recommendation import ALS

    if engine.connect and engine.spark.version < "4":
        raise InputError(
            'Spark Connect has pyspark.ml from version 4 on. Set candidates.als.trainer = "auto".'
        )
    als = ALS(implicitPrefs=True, numUserBlocks=blocks, numItemBlocks=blocks, **settings)
    with nullcontext() if engine.connect else _session_restored(engine):
        model = als.fit(ratings)
        found = pa.Table.from_batches(engine.gather(model.itemFactors, list))
    factors = np.zeros((items, als.getRank()), np.float32)
    flat = found["features"].combine_chunks().flatten().to_numpy()
    factors[found["id"].to_numpy()] = flat.reshape(-1, als.getRank())
    return factors


@contextmanager
def _session_restored(engine: "SparkEngine") -> Iterator[None]:
    """Lend the session a checkpoint folder, without which a long run overflows the stack.

    PySpark has no public call to unset the folder, nor to free the factors that a model caches.
    """
    context: Any = engine.spark.sparkContext
    cached_before, lent = set(context._jsc.getPersistentRDDs()), not context.getCheckpointDir()
    if lent:
        context.setCheckpointDir(engine.scratch)
    try:
        yield
    finally:
        if lent:
            getattr(context._jsc.sc(), "checkpointDir_$eq")(context._jvm.scala.Option.empty())
        for number, cached in context._jsc.getPersistentRDDs().items():
            if number not in cached_before and cached.name() in ("userFactors", "itemFactors"):
                cached.unpersist()
