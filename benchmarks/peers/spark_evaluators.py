"""Precision, recall, nDCG, MAP and coverage by `recommenders`, on stock Spark."""

import json
import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from recommenders.evaluation.spark_evaluation import (
    SparkDiversityEvaluation,
    SparkRankingEvaluation,
)

from benchmarks.peers import work


def main(folder):
    os.environ["PYSPARK_PYTHON"] = sys.executable
    settings = {
        "spark.driver.memory": "6g",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 4 * os.cpu_count(),
    }
    with SparkSession.builder.master("local[*]").config(map=settings).getOrCreate() as spark:
        log, test, lists = (
            spark.read.parquet(str(folder / f"{name}.parquet")) for name in ("log", "test", "lists")
        )
        columns = {"col_user": "user", "col_item": "item"}
        ranking = SparkRankingEvaluation(
            test.withColumn("rating", F.lit(1)),
            lists.withColumn("prediction", -F.col("rank")),
            k=work.LIST_LENGTH,
            **columns,
        )
        metrics = {
            "precision": ranking.precision_at_k(),
            "recall": ranking.recall_at_k(),
            "ndcg": ranking.ndcg_at_k(),
            "map": ranking.map_at_k(),
            "coverage": SparkDiversityEvaluation(log, lists, **columns).catalog_coverage(),
        }
    (folder / "peer.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
