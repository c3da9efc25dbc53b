"""The default model against the best simple rule, trained up to an instant and tested after it.

Each log has five instants. The rule and its settings are chosen on five validation windows, each of
which ends at one of those instants. Returning users have a row before the instant; new ones do not.
"""

import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

import adaptdiv_spark
from benchmarks.real_logs import online_retail
from benchmarks.studies.frame import parser_for, print_markdown

HOUR, DAY = 3600, 86_400
COUNT = 10
DISCOUNTS = 1 / np.log2(np.arange(2, COUNT + 2))
HALF_LIVES = [
    HOUR / 2,
    HOUR,
    1.5 * HOUR,
    3 * HOUR,
    8 * HOUR,
    DAY,
    3 * DAY,
    7 * DAY,
    14 * DAY,
    90 * DAY,
]
OWN_HALF_LIVES = [60, HOUR, 30 * DAY, 90 * DAY, 365 * DAY]


class Study(NamedTuple):
    rows: pd.DataFrame
    """`user`, `item` and `time` in seconds."""
    instants: list[str]
    horizon: float
    config: dict
    """The catalogue, and whether repeats are allowed."""


def globo(data, folder):
    names = {"user_id": "user", "click_article_id": "item", "click_timestamp": "time"}
    hours = sorted((data / "globo" / "clicks").glob("*.csv"))
    rows = pd.concat(pd.read_csv(hour, usecols=list(names), dtype=int) for hour in hours)
    rows = rows.rename(columns=names)
    instants = ["10-05 12:00", "10-07 18:00", "10-10 15:00", "10-11 21:00", "10-13 09:00"]
    return Study(
        rows.assign(time=rows["time"] / 1000), [f"2017-{at}" for at in instants], 3 * HOUR, {}
    )


def retail(data, folder):
    config = online_retail(data, folder)
    rows = pd.read_csv(config["interactions"]["path"], dtype={"item": str})
    rows["time"] = (pd.to_datetime(rows["time"]) - pd.Timestamp(0)).dt.total_seconds()
    instants = ["2011-05-09", "2011-07-04", "2011-08-29", "2011-10-10", "2011-11-14"]
    kept = {key: config[key] for key in ("items", "attributes", "candidates")}
    return Study(rows, instants, 14 * DAY, kept)


def yoochoose(data, folder):
    """A user is a session, so those who return are the sessions that span an instant."""
    path = data / "yoochoose" / "yoochoose-clicks-100k_train_full.txt"
    rows = pd.read_csv(path, sep="\t").set_axis(["user", "item", "time"], axis=1)
    instants = ["04-03 19:00", "04-04 18:00", "04-05 15:00", "04-06 11:00", "04-06 18:00"]
    return Study(
        rows, [f"2014-{at}" for at in instants], 3 * HOUR, {"candidates": {"exclude": "none"}}
    )


STUDIES = {"globo": globo, "online-retail": retail, "yoochoose": yoochoose}


class Window:
    """The rows before an instant, and what users took within one horizon after it."""

    def __init__(self, study, instant):
        rows, self.study, self.instant = study.rows, study, instant
        self.before = before = rows[rows["time"] < instant]
        after = rows[rows["time"].between(instant, instant + study.horizon, "left")]
        self.repeats = study.config.get("candidates", {}).get("exclude") == "none"
        if not self.repeats:
            own = pd.MultiIndex.from_frame(
                before.loc[before["user"].isin(after["user"]), ["user", "item"]]
            )
            after = after[~pd.MultiIndex.from_frame(after[["user", "item"]]).isin(own)]
        self.users, self.items = pd.Index(after["user"].unique()), pd.Index(rows["item"].unique())
        self.columns = self.items.get_indexer(before["item"])
        self.ages = instant - before["time"].to_numpy()
        self.taken = self._matrix(after, 1).sign()
        self.returning = self.users.isin(before["user"])

    def _matrix(self, rows, values):
        users = self.users.get_indexer(rows["user"])
        kept, values = users >= 0, np.broadcast_to(values, len(rows)).astype(float)
        cells = (values[kept], (users[kept], self.items.get_indexer(rows["item"][kept])))
        return sparse.csr_matrix(cells, (len(self.users), len(self.items)))

    def ndcg(self, lists):
        """The mean for returning and for new users, of (users, COUNT) columns."""
        hits = self.taken[np.arange(len(lists))[:, None], lists].toarray() * (lists >= 0)
        ideal = DISCOUNTS.cumsum()[np.minimum(self.taken.getnnz(axis=1), COUNT) - 1]
        gains = hits @ DISCOUNTS / ideal
        return np.array([gains[self.returning].mean(), gains[~self.returning].mean()])

    def rules(self):
        """By name, the nDCG of each simple rule."""
        own, found = self._matrix(self.before, 1), {}
        faded = {
            h: self._matrix(self.before, 0.5 ** (self.ages / h))
            for h in OWN_HALF_LIVES * self.repeats
        }
        for half_life in HALF_LIVES:
            counts = np.bincount(self.columns, 0.5 ** (self.ages / half_life), len(self.items))
            name = f"most taken at a half-life of {half_life / HOUR:g} h"
            barred = own * (0 if self.repeats else -np.inf)
            found[name] = self.ndcg(best_of(barred, counts))
            for (slow, scores), power in product(faded.items(), (0, 0.25, 0.5)):
                key = f"own items at {slow / HOUR:g} h, times the {name} to the power {power}"
                found[key] = self.ndcg(
                    best_of(scores.multiply((1 + counts) ** power).tocsr(), counts)
                )
        return found

    def ours(self, overrides):
        config = self.study.config | {"interactions": {"time": "time"}, "users": {}}
        config = adaptdiv_spark.load_config(config, overrides)
        users = pd.DataFrame({"user": self.users})
        with adaptdiv_spark.recommend(None, config, interactions=self.before, users=users) as made:
            rows = made.lists
        lists = np.full((len(self.users), COUNT), -1)
        lists[self.users.get_indexer(rows["user"]), rows["rank"] - 1] = self.items.get_indexer(
            rows["item"]
        )
        return self.ndcg(lists)


def best_of(own, counts):
    """Each user's items by their `own` scores, then the most taken. -inf bars an item."""
    common = np.argsort(-counts, kind="stable")[: 20 * COUNT]
    rest = own[:, common].toarray()
    rest = np.where(rest == 0, common, -1)
    lists = np.take_along_axis(rest, np.argsort(rest < 0, axis=1, kind="stable")[:, :COUNT], axis=1)
    for user in np.flatnonzero((own > 0).getnnz(axis=1)):
        cells = slice(*own.indptr[user : user + 2])
        first = own.indices[cells][np.argsort(-own.data[cells], kind="stable")]
        lists[user] = np.r_[first, lists[user]][:COUNT]
    return lists


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--logs", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--reranked", action="store_true", help="also the default lists")
    options, lines = parser.parse_args(), []
    variants = {"`ranked`": ["rerank.method=none", "exposure.strength=0"]}
    variants |= {"re-ranked": []} if options.reranked else {}
    for name in options.logs:
        with tempfile.TemporaryDirectory() as folder:
            study = STUDIES[name](Path(options.data), folder)
            instants = [pd.Timestamp(at).timestamp() for at in study.instants]
            tried = pd.DataFrame(Window(study, at - study.horizon).rules() for at in instants)
            means = {rule: np.mean(tried[rule].tolist(), axis=0) for rule in tried}
            windows = [Window(study, at) for at in instants]
            rules = [window.rules() for window in windows]
            ours = [
                np.mean([w.ours([*keys, *options.set]) for w in windows], axis=0)
                for keys in variants.values()
            ]
        for group, who in enumerate(["returning", "new"]):
            best = max(means, key=lambda rule, group=group: means[rule][group])
            rule = np.mean([found[best][group] for found in rules])
            users = sum(int(np.sum(window.returning != group)) for window in windows)
            cells = [f"{own[group]:.4f} ({own[group] / rule:.2f}x)" for own in ours]
            lines.append([name, f"{users:,} {who}", best, f"{rule:.4f}", *cells])
    print_markdown("nDCG@10", ["Log", "Users", "Best rule", "its nDCG", *variants], lines)


if __name__ == "__main__":
    main()
