"""Times whole processes side by side, from a synthetic log of PANDOR's shape to written lists.

python -m benchmarks.compare --scale 1
python -m benchmarks.compare --scale 1 --form parquet
python -m benchmarks.compare --scale 0.1 --peers one_machine stock_spark
python -m benchmarks.compare --scale 10 --form parquet --peers
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from adaptdiv_spark.synthetic import PANDOR_USERS
from benchmarks.logs import Log
from benchmarks.peers import work
from benchmarks.processes import ADAPTDIV, measure

HELD_OUT_USERS = 50_000
HELD_OUT_ROWS_EACH = 5


def held_out(log):
    """Later impressions of some users, without the items that the log has for them."""
    pair = ["userId", "offerId"]
    later = log.shop.later_log(min(HELD_OUT_USERS, log.users), HELD_OUT_ROWS_EACH)
    seen = log.shop.log(log.users).select(pair)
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


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--scale", type=float, default=1, help="1 is PANDOR's 1.9M users")
    parser.add_argument("--form", choices=["csv", "parquet"], default="csv")
    parser.add_argument(
        "--peers", nargs="*", choices=["one_machine", "stock_spark"], default=["one_machine"]
    )
    parser.add_argument("--repeats", type=int, default=3, help="of adaptdiv; the median counts")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    if options.peers and options.scale > 1:
        parser.error("the peers read one file, so they run up to scale 1")

    log = Log(options.folder.absolute(), round(options.scale * PANDOR_USERS), options.form)
    config, out = log.config("adaptdiv"), log.folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    # An untimed run on a tiny log compiles the kernels, as the first run after installing does.
    measure([*ADAPTDIV, "run", Log(log.folder, 500).config("warm-up")])
    print(f"Synthetic log: {log.users:,} users, {options.form}")
    runs = sorted(measure([*ADAPTDIV, "run", config]) for _ in range(options.repeats))
    ours = runs[len(runs) // 2]
    print(
        f"adaptdiv    {ours}   (runs: {', '.join(f'{run.seconds:.1f}' for run in runs)})",
        flush=True,
    )
    if not options.peers:
        return

    for peer in options.peers:
        theirs = measure(
            [sys.executable, "-m", f"benchmarks.peers.{peer}", log.path, log.catalogue, out / peer]
        )
        print(
            f"{peer:11} {theirs}   adaptdiv is {theirs.seconds / ours.seconds:.2f}x as fast",
            flush=True,
        )

    measure([*ADAPTDIV, "recommend", config, "--set", "rerank.method=none"])
    relevant, latest = held_out(log), (out / "adaptdiv/LATEST").read_text().strip()
    accuracy = ndcg(out / "adaptdiv/runs" / latest / "recommendations", "item", relevant)
    print(f"Held-out nDCG of the candidates: adaptdiv {accuracy:.4f}")
    for peer in options.peers:
        other = ndcg(out / peer, "candidate", relevant)
        print(f"  {peer} {other:.4f} (adaptdiv {accuracy / other - 1:+.1%})")


if __name__ == "__main__":
    main()
