"""Implicit ALS by `pyspark.ml`, for catalogues whose item equations are too large to sum."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.engine.spark.files import Files


def fit_item_factors(
    ratings: DataFrame, items: int, blocks: int, checkpoints: str, **settings: Any
) -> Array:
    """(items, factors) from `user`, `item` and `rating`. Fixed `blocks` make the result repeat."""
    from pyspark.ml.recommendation import ALS

    spark = ratings.sparkSession
    als = ALS(implicitPrefs=True, numUserBlocks=blocks, numItemBlocks=blocks, **settings)
    context: Any = spark.sparkContext._jsc
    cached_before = set(context.getPersistentRDDs())
    with _checkpoints_in(spark, checkpoints):
        found = als.fit(ratings).itemFactors.toArrow()
    for number, cached in context.getPersistentRDDs().items():
        if number not in cached_before and cached.name() in ("userFactors", "itemFactors"):
            cached.unpersist()  # the fitted model offers no way to free them
    factors = np.zeros((items, als.getRank()), np.float32)
    flat = found["features"].combine_chunks().flatten().to_numpy()
    factors[found["id"].to_numpy()] = flat.reshape(-1, als.getRank())
    return factors


@contextlib.contextmanager
def _checkpoints_in(spark: SparkSession, folder: str) -> Iterator[None]:
    """Without checkpoints a long run overflows the stack. The session is left as it was found."""
    context: Any = spark.sparkContext
    if context.getCheckpointDir():
        yield
        return
    files = Files(spark)
    context.setCheckpointDir(files.qualified(folder))
    try:
        yield
    finally:
        getattr(context._jsc.sc(), "checkpointDir_$eq")(context._jvm.scala.Option.empty())
        files.delete(folder)
