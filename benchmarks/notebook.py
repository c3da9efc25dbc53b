"""Times `diversify` beside a loop over pyversity, from pandas frames to a pandas frame.

python -m benchmarks.notebook
"""

import statistics
import time

import numpy as np
import pandas as pd
import pyversity

import adaptdiv_spark as adaptdiv
from adaptdiv_spark.synthetic import Shop
from benchmarks.peers import work

ATTRIBUTES = {name: {"column": name, "separator": "|"} for name in work.ATTRIBUTES}


def scores_for(users, each, items):
    """Popular items are offered more often, and each user's rows come best first."""
    random = np.random.default_rng(0)
    steps = random.geometric(0.15, (users, each)).cumsum(axis=1)
    offered = random.permuted(steps, axis=1) % len(items)
    scores = -np.sort(-random.random((users, each), np.float32))
    columns = {"user": np.arange(users).repeat(each), "item": items[offered.ravel()]}
    return pd.DataFrame(columns | {"score": scores.ravel()})


def by_pyversity(scores, catalogue):
    """It uses that the rows are grouped by user, and NumPy in place of pandas' groups."""
    vectors = work.dense_embeddings(work.indicators(catalogue))
    rows = pd.Index(catalogue["item"]).get_indexer(scores["item"])
    users, values = scores["user"].to_numpy(), scores["score"].to_numpy()
    starts = np.flatnonzero(np.diff(users, prepend=-1, append=-1))
    picks = [
        first + pyversity.mmr(vectors[rows[first:last]], values[first:last], 10, 0.65).indices
        for first, last in zip(starts, starts[1:], strict=False)
    ]
    ranks = np.tile(np.arange(1, 11), len(picks))
    return scores.iloc[np.concatenate(picks)].assign(rank=ranks)


def seconds(call, *arguments, repeats=1):
    def once():
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def main():
    catalogue = Shop.generate().catalogue.to_pandas().rename(columns={"offerId": "item"})
    for kind in ("int64", "str"):
        items = catalogue.astype({"item": kind})
        for users, each in ((1_000, 100), (100_000, 100), (100_000, 200)):
            scores = scores_for(users, each, items["item"].to_numpy())
            adaptdiv.diversify(scores[: 100 * each], items, ATTRIBUTES)
            ours = seconds(adaptdiv.diversify, scores, items, ATTRIBUTES, repeats=3)
            theirs = seconds(by_pyversity, scores, items)
            print(
                f"{users:,} users x {each} synthetic candidates, {kind} item ids: {ours:.3f} s "
                f"against {theirs:.2f} s, {theirs / ours:.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
