"""Times adaptdiv on other shapes of synthetic input, and through each of its interfaces.

Settings are the defaults, but for what a row's label says.

python -m benchmarks.cases shapes interfaces
python -m benchmarks.cases commands --engine spark

With SPARK_REMOTE set, the jobs go through Spark Connect.
"""

import argparse
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomlkit

from adaptdiv_spark.models import Trainers
from adaptdiv_spark.synthetic import PANDOR_USERS
from benchmarks.logs import Log, write_table
from benchmarks.processes import ADAPTDIV, ROOT, measure, spark_environment

STUDY_USERS = 185_000
"""Their log has the 1.8M rows of the PANDOR paper's study."""

ON_NO_SESSION = "import sys, adaptdiv_spark; adaptdiv_spark.run(None, sys.argv[1])"
ON_A_SESSION = """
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
    whole = measure([*command, config, *arguments], spark_environment())
    records = [
        json.loads(path.read_text()) for path in set(output.glob("runs/*/run.json")) - before
    ]
    stages = ", ".join(f"{name} {s:.1f}" for r in records for name, s in r["seconds"].items())
    print(f"{label:44} {whole}   {stages}", flush=True)
    return whole


def cap(log_of):
    """A cap on exposure at PANDOR's scale."""
    log = log_of(PANDOR_USERS)
    plain = timed("no cap", log.config("plain"))
    capped = timed("a cap of 1%", log.config("cap", exposure={"max_share": 0.01}))
    print(f"  {capped.seconds / plain.seconds:.2f}x the time")


def evaluation(log_of):
    """`evaluate` against `run` at PANDOR's scale."""
    config = log_of(PANDOR_USERS).config("plain")
    run, evaluate = timed("run", config), timed("evaluate", config, [*ADAPTDIV, "evaluate"])
    print(f"  {evaluate.seconds / run.seconds:.2f}x run")


def attributes(log_of):
    log = log_of(STUDY_USERS)
    for kind, keys in {"text": {"column": "title"}, "number": {"column": "offerId"}}.items():
        timed(f"one more, of {kind}", log.config(kind, attributes={kind: keys | {"kind": kind}}))


def shapes(log_of):
    log = log_of(STUDY_USERS)
    timed("185,000 users", log.config("usual"))
    timed(
        "long histories: 20,000 users, 580 rows each",
        log_of(20_000, stretch=60).config("long"),
    )
    timed(
        "lists of 100 from 1,000",
        log.config("deep", candidates={"count": 1000}, rerank={"count": 100}),
    )
    more = {f"digit{n}": {"column": "offerId", "pattern": f"^.{{{n}}}(..)"} for n in range(1, 8)}
    timed("ten attributes", log.config("wide", attributes=more))

    skewed = log.folder / "huge-user"
    if not skewed.exists():
        skewed.mkdir()
        shutil.copy(log.path, skewed)
        write_table(log.shop.later_log(1, rows_each=10_000_000), skewed / "bot.csv", "csv")
    timed("one more user, with 10M rows", log.config("skewed", interactions={"path": str(skewed)}))


def candidates(log_of):
    """Somebody else's candidates: 200 for each of 500,000 users."""
    log = log_of(500_000, "parquet")
    path = log.folder / "candidates.parquet"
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


def interfaces(log_of):
    submit = ["spark-submit", ROOT / "jobs/run.py"]
    for users in (500, PANDOR_USERS):
        config = log_of(users).config("interfaces")
        timed(f"{users:,} users: command", config)
        timed(f"{users:,} users: spark-submit", config, submit)
        for label, program in {"no session": ON_NO_SESSION, "a session": ON_A_SESSION}.items():
            timed(f"{users:,} users: Python, {label}", config, [sys.executable, "-c", program])


def commands(log_of):
    log = log_of(STUDY_USERS)
    config, user = log.config("commands"), log.shop.later_log(1, 1)["userId"][0].as_py()
    for name in ("check", "train", "recommend", "run", "evaluate", "tune", "explain", "rollback"):
        timed(name, config, [*ADAPTDIV, name], *(["--user", user] if name == "explain" else []))


def objectives(log_of):
    log = log_of(STUDY_USERS)
    for keys in ({"method": method} for method in ("none", "mmr", "xquad", "dpp", "calibrated")):
        timed(keys["method"], log.config("objectives", rerank=keys))


def models(log_of):
    """The stage `rerank` scores every user, cuts the candidates and picks the lists."""
    log = log_of(STUDY_USERS)
    for name in Trainers.model_fields:
        timed(name, log.config("models", candidates={"model": name}))


CASES = (
    cap,
    evaluation,
    attributes,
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
    parser.add_argument("--engine", choices=["auto", "spark"], default="auto")
    options = parser.parse_args()
    folder = options.folder.absolute()
    shutil.rmtree(folder / "out", ignore_errors=True)
    log_of = partial(Log, folder, engine=options.engine)
    measure([*ADAPTDIV, "run", log_of(2_000).config("warm-up")])
    for name in options.cases:
        by_name[name](log_of)


if __name__ == "__main__":
    main()
