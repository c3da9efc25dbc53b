"""The candidates' own order on the splits of sequential models, with default settings.

Each user's last item is the test item, and all items are ranked. The same is measured with the last
rows of each training history shuffled, which shows how much of the accuracy comes from order.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import load_config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation.measuring import Columns, measure
from adaptdiv_spark.lists.planning import make_plan
from benchmarks.real_logs import LOGS
from benchmarks.studies.frame import parser_for, print_markdown

PUBLISHED = ["movielens-1m", "beauty", "toys", "sports", "yelp"]
MODELS = ["ranked", "blend", "graph", "als"]
SHUFFLED_ROWS = 5


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "--validation", action="store_true", help="test on the item before the last"
    )
    parser.add_argument("--logs", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    options = parser.parse_args()
    as_published, shuffled = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.logs:
            log = movielens if name == "movielens-1m" else LOGS[name]
            config = log(options.data, folder, validation=options.validation)
            as_published.append([ndcg_of(config, model, options.set) for model in MODELS])
            shuffle_last_rows(config["interactions"]["path"])
            shuffled.append(ndcg_of(config, "ranked", options.set))
    lines = [
        [model, *row] for model, row in zip(MODELS, zip(*as_published, strict=True), strict=True)
    ]
    lines.append([f"ranked, last {SHUFFLED_ROWS} rows shuffled", *shuffled])
    print_markdown("nDCG@10", ["", *options.logs], lines)


def movielens(data, folder, validation):
    """As sequential models are tested: every rating counts, whatever its value."""
    rows = pd.read_csv(
        Path(data) / "ml-1m" / "ratings.dat", sep=":", header=None, usecols=[0, 2, 6]
    )
    rows = rows.set_axis(["user", "item", "time"], axis=1).sort_values(["user", "time"])
    age, log, test = (
        rows.groupby("user").cumcount(ascending=False),
        *(f"{folder}/{name}.csv" for name in ("log", "test")),
    )
    rows[age > validation].to_csv(log, index=False)
    rows[age == validation].to_csv(test, index=False)
    config = LOGS["movielens-1m"](data, folder)
    return config | {"interactions": {"path": log, "time": "time"}, "split": {"test_path": test}}


def ndcg_of(config, model, overrides):
    config = load_config(config, [f"candidates.model={model}", *overrides])
    with Job(None, config) as job:
        dataset = read_split(job, keep_log=True)
        plan = make_plan(dataset, training.fit(dataset))
        results = measure(dataset, [Columns.unranked(plan, model)], ["ndcg"]).results
    return f"{results.values(0)['ndcg']:.4f}"


def shuffle_last_rows(path):
    rows = pd.read_csv(path)
    last = rows.groupby("user").tail(SHUFFLED_ROWS)
    order = np.lexsort((np.random.default_rng(0).random(len(last)), last["user"]))
    rows.loc[last.sort_values("user", kind="stable").index, "time"] = last["time"].to_numpy()[order]
    rows.to_csv(path, index=False)


if __name__ == "__main__":
    main()
