"""What a team runs today: the plain top 10 of `implicit`'s ALS.

It is tuned for nDCG on the validation part, and then trained on the whole training part. Users
whom it cannot fill a list for get popular items. Lists are kept in files, as tuning is slow.
"""

import json
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy import sparse

from adaptdiv_spark.config import load_config
from adaptdiv_spark.dataset.block import users_of
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation.measuring import relevant_of
from adaptdiv_spark.users.rows import Rows

LENGTH = 10
TUNING_USERS = 5_000
START = (64.0, 32.0, 8.0)
"""Factors, regularization and alpha."""
MOVES = [(1, 2, 2), (1, 2, 1), (1, 1, 2), (2, 1, 1)]
"""Regularization and alpha offset each other, so they also move together."""
MOST_FACTORS = 512
LEAST_GAIN = 1.01
"""A smaller gain is within what another seed gives."""


class Matrices(NamedTuple):
    """One part of a split. Each matrix is (users, items)."""

    user_ids: np.ndarray
    item_ids: np.ndarray
    weights: sparse.csr_matrix
    barred: sparse.csr_matrix
    eligible: np.ndarray
    relevant: sparse.csr_matrix
    """Has one more column, for items that no list can hold."""

    @classmethod
    def of(cls, part):
        def collect(block, item_ids):
            users = block.served()
            rows = (users_of(block, item_ids).history, relevant_of(block, item_ids))
            return block.ids.take(users).to_pylist(), *([one.take(users)] for one in rows)

        ids, histories, relevant = part.blocks.sum(collect, part.item_ids)
        history, relevant = Rows.stack(histories), Rows.stack(relevant)
        shape = (len(ids), part.items)
        # The logarithm leaves a weight of 1 as it is, and damps repeated purchases.
        damped = np.log2(1 + history.values, dtype=np.float32)
        weights = sparse.csr_matrix((damped, history.items, history.starts), shape, copy=True)
        weights.eliminate_zeros()
        barred = history.pattern(part.items)
        if part.job.config.candidates.exclude == "none":
            barred = sparse.csr_matrix(shape)
        item_ids, held = np.array(part.item_ids.to_pylist()), relevant.pattern(part.items + 1)
        return cls(np.array(ids), item_ids, weights, barred, part.in_catalogue, held)

    def top(self, scores_of, users):
        """(users, LENGTH) items. Popularity breaks ties, and so fills short lists."""
        popularity, lists = self.weights.getnnz(axis=0) / len(self.user_ids), []
        for some in np.array_split(users, len(users) // 500 + 1):
            scores = scores_of(some) + (1e-9 * popularity).astype(np.float32)
            scores[self.barred[some].nonzero()] = scores[:, ~self.eligible] = -np.inf
            best = np.argpartition(scores, -LENGTH, axis=1)[:, -LENGTH:]
            order = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1)
            lists.append(np.take_along_axis(best, order, axis=1))
        return np.vstack(lists)

    def ndcg(self, scores_of):
        tested = np.flatnonzero(self.relevant.getnnz(axis=1))
        users = np.random.default_rng(0).permutation(tested)[:TUNING_USERS]
        hits = self.relevant[users[:, None], self.top(scores_of, users)].toarray() > 0
        gains, held = 1 / np.log2(np.arange(LENGTH) + 2), self.relevant[users].sum(axis=1).A1
        return float(np.mean(hits @ gains / gains.cumsum()[held.clip(1, LENGTH).astype(int) - 1]))

    def lists(self, scores_of):
        top = self.top(scores_of, np.arange(len(self.user_ids)))
        ranks = np.tile(np.arange(LENGTH) + 1, len(top))
        users = np.repeat(self.user_ids, LENGTH)
        return pd.DataFrame({"user": users, "item": self.item_ids[top.ravel()], "rank": ranks})


def als(weights, **settings):
    model = AlternatingLeastSquares(**settings, iterations=15, random_state=0, num_threads=1)
    model.fit(weights, show_progress=False)
    return lambda users: model.user_factors[users] @ model.item_factors.T


def tuned_als(validation):
    """The best settings and their nDCG, by two rounds of coordinate search.

    A move multiplies settings by a step, or divides them, and is repeated while it gains. So there
    is no grid whose edge could hold the result back, except for the most factors.
    """

    @cache
    def ndcg_at(point):
        if point[0] > MOST_FACTORS:
            return 0
        return validation.ndcg(als(validation.weights, **settings_at(point)))

    def settings_at(point):
        factors, regularization, alpha = point
        return {"factors": int(factors), "regularization": regularization, "alpha": alpha}

    best = START
    for _ in range(2):
        for move in MOVES:
            for steps in (np.array(move), 1 / np.array(move)):
                while ndcg_at(point := tuple((best * steps).tolist())) > LEAST_GAIN * ndcg_at(best):
                    best = point
    return settings_at(best), ndcg_at(best)


def als_lists(config, folder):
    """The tuned model's lists for the test part. They are made once, and kept in `folder`."""
    if not (folder / "als.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with Job(None, load_config(config)) as job:
            split = read_split(job, keep_log=True)
            validation, test = Matrices.of(split.for_validation(False)), Matrices.of(split)
        settings, ndcg = tuned_als(validation)
        test.lists(als(test.weights, **settings)).to_parquet(folder / "als.parquet")
        (folder / "als.json").write_text(json.dumps(settings | {"validation_ndcg": ndcg}))
    return pd.read_parquet(folder / "als.parquet")
