"""Times adaptdiv on other shapes of synthetic input, and through each of its interfaces.

python -m benchmarks.cases shapes interfaces
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomlkit

from adaptdiv_spark.models import Trainers
from adaptdiv_spark.synthetic import PANDOR_USERS
from benchmarks.logs import Log, write_table
from benchmarks.processes import ADAPTDIV, ROOT, measure

STUDY_USERS = 185_000
"""Their log has the 1.8M rows of the PANDOR paper's study."""

EMPTY_UDF = """
from adaptdiv_spark.engine.spark.session import embedded_session
spark = embedded_session()
spark.range(2).mapInArrow(lambda batches: batches, "id long").collect()
spark.stop()
"""
PYTHON_API = """
import os, sys
from pyspark.sql import SparkSession
import adaptdiv_spark
os.environ["PYSPARK_PYTHON"] = sys.executable
adaptdiv_spark.run(SparkSession.builder.master("local[*]").getOrCreate(), sys.argv[1])
"""


def timed(label, config, command=(*ADAPTDIV, "run"), *arguments):
    """Print the whole process and, if it published a run, the run's stages."""
    output = Path(tomlkit.loads(config.read_text())["output"]["path"])
    before = set(output.glob("runs/*/run.json"))
    tools = str(Path(sys.executable).parent)
    environment = os.environ | {
        "PATH": f"{tools}:{os.environ['PATH']}",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    whole = measure([*command, config, *arguments], environment)
    records = [
        json.loads(path.read_text()) for path in set(output.glob("runs/*/run.json")) - before
    ]
    stages = ", ".join(f"{name} {s:.1f}" for r in records for name, s in r["seconds"].items())
    print(f"{label:44} {whole}   {stages}", flush=True)
    return whole


def small(folder):
    """MovieLens latest-small, from data/, against starting Spark and running one empty UDF."""
    start = measure([sys.executable, "-c", EMPTY_UDF])
    print(f"{'Spark and one empty UDF':44} {start}")
    timed("a tiny log: 500 users", Log(folder, 500).config("tiny"))
    if not (ROOT / "data/ml-latest-small").is_dir():
        print("MovieLens latest-small: skipped, as data/ml-latest-small is absent")
        return
    run = timed("MovieLens latest-small", ROOT / "conf/movielens-small.toml")
    print(f"  {run.seconds / start.seconds:.2f}x the start")


def controls(folder):
    """Rules and exposure control at PANDOR's scale."""
    log = Log(folder, PANDOR_USERS)
    blocked = folder / "blocked.parquet"
    if not blocked.exists():
        pairs = log.shop.later_log(PANDOR_USERS // 4, rows_each=2).select(["userId", "offerId"])
        pq.write_table(pairs.rename_columns(["user", "item"]), blocked)
    rules = {
        "max_per_value": {"brand": 2, "category": 2},
        "eligible": "title NOT LIKE '%7'",
        "blocked": {"path": str(blocked)},
    }
    plain = timed("plain", log.config("plain"))
    for label, section in {"rules": rules, "exposure": {"max_share": 0.05}}.items():
        run = timed(label, log.config(label, **{label: section}))
        print(f"  {run.seconds / plain.seconds:.2f}x plain")


def evaluation(folder):
    """`evaluate` against `run` at PANDOR's scale."""
    config = Log(folder, PANDOR_USERS).config("plain")
    run, evaluate = timed("run", config), timed("evaluate", config, [*ADAPTDIV, "evaluate"])
    print(f"  {evaluate.seconds / run.seconds:.2f}x run")


def catalogue(folder):
    timed("500,000 items, 100,000 users", Log(folder, 100_000, items=500_000).config("catalogue"))


def shapes(folder):
    log = Log(folder, STUDY_USERS)
    timed("185,000 users", log.config("usual"))
    timed(
        "long histories: 20,000 users, 580 rows each",
        Log(folder, 20_000, stretch=60).config("long"),
    )
    timed(
        "lists of 100 from 1,000",
        log.config("deep", candidates={"count": 1000}, rerank={"count": 100}),
    )
    more = {f"digit{n}": {"column": "offerId", "pattern": f"^.{{{n}}}(..)"} for n in range(1, 8)}
    timed("ten attributes", log.config("wide", attributes=more))

    skewed = folder / "huge-user"
    if not skewed.exists():
        skewed.mkdir()
        shutil.copy(log.path, skewed)
        write_table(log.shop.later_log(1, rows_each=10_000_000), skewed / "bot.csv", "csv")
    timed("one more user, with 10M rows", log.config("skewed", interactions={"path": str(skewed)}))


def candidates(folder):
    """Somebody else's candidates: 200 for each of 500,000 users."""
    log, path = Log(folder, 500_000, "parquet"), folder / "candidates.parquet"
    if not path.exists():
        users, items = pq.read_table(log.path)["userId"].unique(), log.shop.catalogue["offerId"]
        random = np.random.default_rng(0)
        schema = pa.schema({"user": pa.string(), "item": pa.string(), "score": pa.float32()})
        with pq.ParquetWriter(path, schema) as writer:
            for some in np.array_split(np.arange(len(users)), 100):
                offers = (
                    random.integers(len(items), size=(len(some), 1)) + 17 * np.arange(200)
                ) % len(items)
                scores = random.random(offers.size, np.float32)
                writer.write_table(
                    pa.table(
                        [users.take(some.repeat(200)), items.take(offers.ravel()), scores],
                        schema=schema,
                    )
                )
    source = {"model": "file", "file": {"path": str(path)}}
    timed("a candidates file of 100M rows", log.config("file", candidates=source))


def interfaces(folder):
    submit = ["spark-submit", "--master", "local[*]", "--driver-memory", "3g", ROOT / "jobs/run.py"]
    for users in (500, PANDOR_USERS):
        config = Log(folder, users).config("interfaces")
        timed(f"{users:,} users: command", config)
        timed(f"{users:,} users: spark-submit", config, submit)
        timed(
            f"{users:,} users: Python, on a default session",
            config,
            [sys.executable, "-c", PYTHON_API],
        )


def commands(folder):
    log = Log(folder, STUDY_USERS)
    config, user = log.config("commands"), log.shop.later_log(1, 1)["userId"][0].as_py()
    for name in ("check", "train", "recommend", "run", "evaluate", "tune", "explain", "rollback"):
        timed(name, config, [*ADAPTDIV, name], *(["--user", user] if name == "explain" else []))


def objectives(folder):
    log = Log(folder, STUDY_USERS)
    for keys in ({"method": method} for method in ("none", "mmr", "xquad", "dpp", "calibrated")):
        timed(keys["method"], log.config("objectives", rerank=keys))


def models(folder):
    """The stage `rerank` scores every user, cuts the candidates and picks the lists."""
    log = Log(folder, STUDY_USERS)
    for name in Trainers.model_fields:
        timed(name, log.config("models", candidates={"model": name}))


CASES = (
    small,
    controls,
    evaluation,
    catalogue,
    shapes,
    candidates,
    interfaces,
    commands,
    objectives,
    models,
)


def main():
    by_name = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=by_name)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    folder = options.folder.absolute()
    shutil.rmtree(folder / "out", ignore_errors=True)
    measure([*ADAPTDIV, "run", Log(folder, 500).config("warm-up")])
    for name in options.cases:
        by_name[name](folder)


if __name__ == "__main__":
    main()
