"""The candidates' own order on the published splits of Zhou et al. 2020, with default settings.

Each user's last item is the test item, and all items are ranked. The same is measured with the last
rows of each training history shuffled, which shows how much of the accuracy comes from order.
"""

import tempfile

import numpy as np
import pandas as pd

from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import load_config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation.measuring import Entry, measure
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.rerank.settings import SettingArrays
from benchmarks.real_logs import LOGS
from benchmarks.studies.frame import parser_for, print_markdown

PUBLISHED = ["beauty", "toys", "sports", "yelp"]
MODELS = ["blend", "graph", "als"]
SHUFFLED_ROWS = 5


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "--validation", action="store_true", help="test on the item before the last"
    )
    options = parser.parse_args()
    as_published, shuffled = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in PUBLISHED:
            config = LOGS[name](options.data, folder, validation=options.validation)
            as_published.append([ndcg_of(config, model, options.set) for model in MODELS])
            shuffle_last_rows(config["interactions"]["path"])
            shuffled.append(ndcg_of(config, "blend", options.set))
    lines = [
        [model, *row] for model, row in zip(MODELS, zip(*as_published, strict=True), strict=True)
    ]
    lines.append([f"blend, last {SHUFFLED_ROWS} rows shuffled", *shuffled])
    print_markdown("nDCG@10", ["", *PUBLISHED], lines)


def ndcg_of(config, model, overrides):
    config = load_config(config, [f"candidates.model={model}", *overrides])
    with Job(None, config) as job:
        dataset = read_split(job, keep_log=False)
        plan = make_plan(dataset, training.fit(dataset))
        results = measure(
            dataset, [Entry(plan, SettingArrays.of([None]), [model])], ["ndcg"]
        ).results
    return f"{results.values(0)['ndcg']:.4f}"


def shuffle_last_rows(path):
    rows = pd.read_csv(path)
    last = rows.groupby("user").tail(SHUFFLED_ROWS)
    order = np.lexsort((np.random.default_rng(0).random(len(last)), last["user"]))
    rows.loc[last.sort_values("user", kind="stable").index, "time"] = last["time"].to_numpy()[order]
    rows.to_csv(path, index=False)


if __name__ == "__main__":
    main()
