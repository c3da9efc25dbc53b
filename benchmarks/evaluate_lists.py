"""Times `evaluate --lists` beside the Spark evaluators of `recommenders`, as whole processes.

Both read the same synthetic Parquet files, and must agree on the five metrics that they share.
The peer installs with: pip install --no-deps recommenders==1.2.1
"""

import argparse
import json
import math
import sys
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomlkit

from adaptdiv_spark.synthetic import Shop
from benchmarks.peers import work
from benchmarks.processes import ADAPTDIV, measure

TEST_ROWS_EACH = 5
LISTED_ITEMS = 503  # a prime, so that any stride gives distinct items


def write_tables(folder, users):
    """A log, later rows, and lists of popular items. The peer refuses listed pairs in the log."""
    shop, pair = Shop.generate(), ["user", "item"]
    log, test = (
        rows.select(["userId", "offerId"]).rename_columns(pair)
        for rows in (shop.log(users), shop.later_log(users, TEST_ROWS_EACH))
    )
    random, places = np.random.default_rng(0), np.arange(work.LIST_LENGTH)
    first, stride = random.integers(0, 20, (users, 1)), random.integers(1, 80, (users, 1))
    items = ((first + stride * places) % LISTED_ITEMS).ravel()
    lists = pa.table(
        {
            "user": log["user"].unique().take(np.repeat(np.arange(users), len(places))),
            "item": shop.catalogue["offerId"].take(items),
            "rank": np.tile(places + 1, users),
        }
    )
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        log.join(lists.select(pair), pair, join_type="left anti"), folder / "log.parquet"
    )
    pq.write_table(test.group_by(pair).aggregate([]), folder / "test.parquet")
    pq.write_table(lists, folder / "lists.parquet")
    config = {
        "interactions": {"path": str(folder / "log.parquet")},
        "split": {"test_path": str(folder / "test.parquet")},
        "output": {"path": str(folder / "out")},
    }
    (folder / "config.toml").write_text(tomlkit.dumps(config))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="of adaptdiv; the median counts")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    folder = options.folder.absolute() / f"lists-{options.users}"
    if not (folder / "config.toml").exists():
        write_tables(folder, options.users)

    command = [*ADAPTDIV, "evaluate", folder / "config.toml", "--lists", folder / "lists.parquet"]
    runs = [measure(command) for _ in range(options.repeats)]
    print("adaptdiv    ", *runs)
    peer = measure([sys.executable, "-m", "benchmarks.peers.spark_evaluators", folder])
    print("recommenders", peer)

    record = json.loads(max(folder.glob("out/evaluations/*/evaluation.json")).read_text())
    ours = record["results"]["lists"]["metrics"]
    for name, theirs in json.loads((folder / "peer.json").read_text()).items():
        print(f"{name:10} {ours[name]:.6f} {theirs:.6f}")
        if not math.isclose(ours[name], theirs, rel_tol=1e-6):
            sys.exit(f"The two differ on {name}.")
    print(f"adaptdiv is {peer.seconds / median(run.seconds for run in runs):.1f} times as fast")


if __name__ == "__main__":
    main()
