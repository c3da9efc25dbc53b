"""The benchmark's work as Spark's documentation would have it done.

usage: stock_spark.py LOG CATALOGUE OUT

StringIndexer, the ALS of pyspark.ml, recommendForAllUsers, and one applyInPandas group a user.
It stops if the JVM finds no native BLAS (on Debian, install libopenblas0).
"""

import os
import sys

import numpy as np
import pandas as pd
from pyspark.ml.feature import StringIndexer
from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyversity import mmr
from scipy import sparse

from benchmarks.peers import work

SPARE_CANDIDATES = 50
"""recommendForAllUsers cannot exclude a user's own items, so it is asked for more."""


def main(log_path, catalogue_path, out):
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "OPENBLAS_NUM_THREADS": "1"}
    spark = (
        SparkSession.builder.master("local[*]")
        .config("spark.driver.memory", "6g")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", 4 * os.cpu_count())
        .getOrCreate()
    )
    blas = spark._jvm.dev.ludovic.netlib.blas.BLAS.getInstance().getClass().getSimpleName()
    if blas != "JNIBLAS":
        sys.exit(f"Spark found no native BLAS, only {blas}.")

    log = spark.read.csv(log_path, header=True)
    weight = F.when(F.col("wasClicked") == "true", work.CLICK_WEIGHT).otherwise(1)
    pairs = log.groupBy("userId", "offerId").agg(F.sum(weight).alias("weight")).cache()
    indexer = StringIndexer(inputCols=["userId", "offerId"], outputCols=["user", "item"]).fit(pairs)
    ratings = indexer.transform(pairs).select(
        "userId", F.col("user").cast("int"), F.col("item").cast("int"), "weight"
    )
    als = ALS(
        rank=work.FACTORS,
        maxIter=work.ITERATIONS,
        regParam=work.REGULARIZATION,
        implicitPrefs=True,
        ratingCol="weight",
        seed=0,
    )
    model = als.fit(ratings.cache())

    items = np.array(indexer.labelsArray[1])
    attributes = work.indicators(
        pd.read_csv(catalogue_path, dtype=str).set_index("offerId").loc[items]
    )
    cells = ratings.select("user", "item").toPandas()
    history = sparse.csr_matrix((np.ones(len(cells)), (cells["user"], cells["item"])))
    sides = (items, work.dense_embeddings(attributes), work.quadrant_diversity(history, attributes))
    shared = spark.sparkContext.broadcast(sides)

    def rerank(rows):
        items, embeddings, diversity = shared.value
        user = rows.iloc[0]
        unseen = ~np.isin(user["items"], user["seen"])
        candidates, scores = (user[name][unseen][: work.CANDIDATES] for name in ("items", "scores"))
        picks = []
        if len(candidates):
            options = (work.LIST_LENGTH, diversity[user["user"]])
            picks = mmr(
                embeddings[candidates], work.min_max(scores), *options, normalize=False
            ).indices
        return pd.DataFrame(
            {
                "user": user["userId"],
                "item": items[candidates[picks]],
                "rank": np.arange(1, len(picks) + 1),
                "score": scores[picks],
                "candidate": items[candidates[: len(picks)]],
            }
        )

    seen = ratings.groupBy("user", "userId").agg(F.collect_list("item").alias("seen"))
    offered = model.recommendForAllUsers(work.CANDIDATES + SPARE_CANDIDATES).select(
        "user",
        F.col("recommendations.item").alias("items"),
        F.col("recommendations.rating").alias("scores"),
    )
    schema = "user string, item string, rank int, score float, candidate string"
    offered.join(seen, "user", "inner").groupBy("user").applyInPandas(rerank, schema).write.parquet(
        out
    )
    spark.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
