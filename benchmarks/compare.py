"""Times whole processes side by side, from a synthetic log to written lists.

python -m benchmarks.compare pandor tenth catalogue small
python -m benchmarks.compare pandor --engine spark --peers one_machine
python -m benchmarks.compare tenth --engine spark --peers stock_spark
"""

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from adaptdiv_spark.synthetic import PANDOR_USERS
from benchmarks.logs import Log
from benchmarks.peers import work
from benchmarks.processes import ADAPTDIV, measure

SHAPES = {
    "pandor": {"users": PANDOR_USERS},
    "tenth": {"users": PANDOR_USERS // 10},
    "catalogue": {"users": 200_000, "items": 200_000, "stretch": 1.7},
    "small": {"users": 9_300},
}
PEERS = ["plain_implicit", "one_machine", "stock_spark"]
NO_GATES = [f"--set=gates.max_{name}_drop=1" for name in ("row", "user", "item")]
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


def median_of(repeats, command, out):
    runs = []
    for _ in range(repeats):
        shutil.rmtree(out, ignore_errors=True)
        runs.append(measure(command))
    return sorted(runs)[repeats // 2]


def compare(log, peers, repeats):
    config, out = log.config("adaptdiv"), log.folder / "out"
    ours = median_of(repeats, [*ADAPTDIV, "run", config], out / "adaptdiv")
    print(f"  {'adaptdiv':15}{ours}", flush=True)
    if not peers:
        return
    measure([*ADAPTDIV, "recommend", config, "--set=rerank.method=none", "--set=engine=auto"])
    relevant, latest = held_out(log), (out / "adaptdiv/LATEST").read_text().strip()
    accuracy = ndcg(out / "adaptdiv/runs" / latest / "recommendations", "item", relevant)
    for peer in peers:
        program = [sys.executable, "-m", f"benchmarks.peers.{peer}", log.path, log.catalogue]
        theirs = median_of(repeats if ours.seconds < 5 else 1, [*program, out / peer], out / peer)
        print(
            f"  {peer:15}{theirs}   adaptdiv is {theirs.seconds / ours.seconds:.2f}x as fast; "
            f"the candidates' held-out nDCG is {accuracy:.4f} against "
            f"{ndcg(out / peer, 'candidate', relevant):.4f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--engine", choices=["auto", "spark"], default="auto")
    parser.add_argument("--form", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:1])
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()

    for shape in options.shapes:
        log = Log(
            options.folder.absolute(), form=options.form, engine=options.engine, **SHAPES[shape]
        )
        # An untimed run on a few users compiles the kernels, as the first after installing does.
        measure([*ADAPTDIV, "run", replace(log, users=2_000).config("warm-up"), *NO_GATES])
        print(f"{shape}: {log.users:,} users, {log.items:,} items, synthetic {options.form}")
        compare(log, options.peers, options.repeats)


if __name__ == "__main__":
    main()
