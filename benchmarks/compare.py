"""Times whole processes side by side, from a log to written lists, with default settings.

python -m benchmarks.compare pandor tenth catalogue globo small    against plain `implicit`
python -m benchmarks.compare million shelves first_run             against our own simpler runs
python -m benchmarks.compare submit cluster                        Spark against `process`

A run that several cases need is made once. `--prepare` only writes the logs.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from adaptdiv_spark.synthetic import PANDOR_USERS
from benchmarks.logs import ALS, Globo, Log
from benchmarks.peers import work
from benchmarks.processes import ADAPTDIV, ROOT, measure, spark_environment

SHAPES = {
    "pandor": {"users": PANDOR_USERS},
    "tenth": {"users": PANDOR_USERS // 10},
    "catalogue": {"users": 200_000, "items": 200_000, "stretch": 1.7},
    "small": {"users": 9_300},
    "globo": {"users": 0},
    "million": {"users": 1_000_000, "items": 1_000_000},
    "million_tenth": {"users": 100_000, "items": 100_000},
}
SHELVES = {
    "again": {"candidates": {"among": "history"}, "rerank": {"count": 3}},
    "for_you": {},
    "trending": {"candidates": {"model": "trending"}},
}
SETTINGS = {"default": {}, "als": ALS, "shelves": {"shelves": SHELVES}}
PEERS = ["plain_implicit", "one_machine", "stock_spark"]
HELD_OUT_USERS = 50_000
HELD_OUT_ROWS_EACH = 5


def held_out(log):
    """Later impressions of some users, without the items that the log has for them."""
    pair = ["userId", "offerId"]
    later = log.shop.later_log(min(HELD_OUT_USERS, log.users), HELD_OUT_ROWS_EACH)
    seen = log.shop.log(log.users, stretch=log.stretch).select(pair)
    seen = seen.filter(pc.field("userId").isin(later["userId"].unique()))
    later = later.select(pair).join(seen, pair, join_type="left anti")
    return later.rename_columns(["user", "item"]).to_pandas().drop_duplicates()


def ndcg(folder, column, relevant):
    wanted = pc.field("user").isin(relevant["user"].unique())
    lists = pq.read_table(folder, columns=["user", column, "rank"], filters=wanted).to_pandas()
    hits = lists.rename(columns={column: "item"}).merge(relevant, on=["user", "item"])
    discounts = 1 / np.log2(np.arange(work.LIST_LENGTH) + 2)
    ideal = discounts.cumsum()[relevant.groupby("user").size().loc[hits["user"]] - 1]
    return np.sum(discounts[hits["rank"] - 1] / ideal) / relevant["user"].nunique()


class Comparison:
    """A method for each case, and `against_peers` for the shapes that have none."""

    def __init__(self, options):
        self.options, self.folder = options, options.folder.absolute()
        self.ours = cache(self._ours)

    def log(self, shape):
        kind = Globo if shape == "globo" else Log
        log = kind(self.folder, form=self.options.form, engine=self.options.engine, **SHAPES[shape])
        assert log.path.exists() and log.catalogue.exists()  # noqa: PT018 (asking writes them)
        return log

    def against_peers(self, shape):
        log, runs = (
            self.log(shape),
            {name: self.ours(shape, name) for name in self.options.settings},
        )
        for peer in self.options.peers:
            out = self.folder / "out" / peer
            program = [sys.executable, "-m", f"benchmarks.peers.{peer}", log.path, log.catalogue]
            theirs = self._median(f"{shape}, {peer}", [*program, out], out)
            for name, ours in runs.items():
                print(f"  {name} is {theirs.seconds / ours.seconds:.2f}x as fast")
            if self.options.accuracy and shape != "globo":
                self._print_accuracy(shape, out)

    def million(self):
        tenth, whole = self.ours("million_tenth", "default"), self.ours("million", "default")
        print(f"  {whole.seconds / tenth.seconds:.1f}x the time of a tenth")

    def shelves(self):
        for shape in ("tenth", "pandor"):
            one, three = self.ours(shape, "default"), self.ours(shape, "shelves")
            print(f"  three shelves take {three.seconds / one.seconds:.2f}x the time of one")

    def first_run(self):
        config, out = self.log("small").config("first"), self.folder / "out" / "first"
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"NUMBA_CACHE_DIR": empty}
            for label in ("first run", "second run"):
                shutil.rmtree(out, ignore_errors=True)
                print(f"{label:32}{measure([*ADAPTDIV, 'run', config], environment)}", flush=True)

    def submit(self, shape="pandor"):
        """The README's line, with no option added."""
        self._on_spark(shape, "submit", [], spark_environment())

    def cluster(self):
        """Two executors of 2 GB, on loopback. The driver has Spark's default of 1 GB."""
        import pyspark

        with tempfile.TemporaryDirectory() as home:  # the workers write into Spark's folder
            for part in ("bin", "jars", "python"):
                Path(home, part).symlink_to(Path(pyspark.__file__).parent / part)
            own = {"SPARK_HOME": home, "SPARK_SCALA_VERSION": "2.13", "PYTHONPATH": str(ROOT)}
            options = ["--master", "local-cluster[2,1,2048]", "--conf", "spark.executor.memory=2g"]
            self._on_spark("million", "cluster", options, spark_environment() | own)

    def _on_spark(self, shape, name, options, environment):
        config, out = self.log(shape).config(name), self.folder / "out" / name
        command = ["spark-submit", *options, "jobs/run.py", config]
        spark = self._median(f"{shape}, {name}", command, out, environment)
        process = self.ours(shape, "default")
        lists = [
            pq.read_table(latest(folder) / "recommendations", read_dictionary=["user", "item"])
            for folder in (out, out.with_name(f"{shape}-default"))
        ]
        if not lists[0].equals(lists[1]):
            sys.exit("The lists differ from those of `process`.")
        print(f"  equal lists, in {spark.seconds / process.seconds:.2f}x the time of `process`")

    def _ours(self, shape, name):
        config = self.log(shape).config(f"{shape}-{name}", **SETTINGS[name])
        out = self.folder / "out" / config.stem
        return self._median(f"{shape}, {name}", [*ADAPTDIV, "run", config], out)

    def _median(self, label, command, out, environment=None):
        runs = []
        for _ in range(self.options.repeats):
            shutil.rmtree(out, ignore_errors=True)
            runs.append(measure(command, environment))
        median = sorted(runs)[len(runs) // 2]
        record = json.loads((latest(out) / "run.json").read_text()) if latest(out) else {}
        stages = ", ".join(f"{name} {s:.1f}" for name, s in record.get("seconds", {}).items())
        print(f"{label:32}{median}   {stages}", flush=True)
        return median

    def _print_accuracy(self, shape, peers_output):
        relevant = held_out(self.log(shape))
        found = {"the peer": ndcg(peers_output, "candidate", relevant)}
        for name in self.options.settings:
            lists = latest(self.folder / "out" / f"{shape}-{name}") / "recommendations"
            found[name] = ndcg(lists, "item", relevant)
        print("  held-out nDCG:", ", ".join(f"{name} {value:.4f}" for name, value in found.items()))


def latest(output):
    """The published run's folder. None for a peer's output."""
    pointer = output / "LATEST"
    return output / "runs" / pointer.read_text().strip() if pointer.exists() else None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    own = ["million", "shelves", "first_run", "submit", "cluster"]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join([*SHAPES][:5] + own))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["default", "als"])
    parser.add_argument("--engine", choices=["auto", "spark"], default="auto")
    parser.add_argument("--form", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:1])
    parser.add_argument("--repeats", type=int, default=1, help="the median counts")
    parser.add_argument("--accuracy", action="store_true", help="also give the lists' nDCG")
    parser.add_argument("--prepare", action="store_true", help="write every log, and time nothing")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.cases) - {*SHAPES, *own}:
        parser.error(f"no such case: {', '.join(unknown)}")

    comparison = Comparison(options)
    for shape in SHAPES if options.prepare else []:
        print(comparison.log(shape).path)
    if set(options.cases) - {"first_run"}:
        measure([*ADAPTDIV, "compile"])
    for case in options.cases:
        if case in own:
            getattr(comparison, case)()
        else:
            comparison.against_peers(case)


if __name__ == "__main__":
    main()
