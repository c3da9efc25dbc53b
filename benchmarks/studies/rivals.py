"""What a team runs today: the plain top 10 of `implicit`'s ALS, and of EASE or item kNN.

Each is tuned for nDCG on the validation part, and then trained on the whole training part. Users
whom a model cannot fill a list for get popular items. Lists are kept in files, as tuning is slow.
"""

import json
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from scipy import linalg, sparse

from adaptdiv_spark.config import load_config
from adaptdiv_spark.dataset.dataset import users_of
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation.measuring import relevant_of
from adaptdiv_spark.lists.planning import served_users
from adaptdiv_spark.users.rows import Rows

LENGTH = 10
TUNING_USERS = 5_000
MOST_EASE_ITEMS = 6_000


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
            users = served_users(block)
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
        return cls(np.array(ids), item_ids, weights, barred, part.eligible, held)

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


def item_knn(weights, neighbours, bm25):
    model = (BM25Recommender if bm25 else CosineRecommender)(K=neighbours, num_threads=1)
    model.fit(weights.astype(float), show_progress=False)
    return lambda users: (weights[users] @ model.similarity).astype(np.float32).toarray()


def ease(weights, regularization):
    met = np.flatnonzero(weights.getnnz(axis=0))
    gram = (weights[:, met].T @ weights[:, met]).toarray()
    gram[np.diag_indices(len(met))] += regularization
    inverse = linalg.inv(gram, overwrite_a=True)
    item_weights = np.ascontiguousarray(-inverse / inverse.diagonal())
    np.fill_diagonal(item_weights, 0)

    def scores_of(users):
        scores = np.zeros((len(users), weights.shape[1]), np.float32)
        scores[:, met] = weights[users][:, met] @ item_weights
        return scores

    return scores_of


def best_of(validation, model, **grid):
    """The best nDCG over the grid, with its model and settings."""
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    tried = [(validation.ndcg(model(validation.weights, **one)), model, one) for one in points]
    return max(tried, key=lambda one: one[0])


def tuned_als(validation):
    """Regularization and alpha at 64 factors, and then the factors."""
    first = best_of(validation, als, factors=[64], regularization=[1, 10, 100], alpha=[2, 10, 50])
    chosen = {key: [value] for key, value in first[2].items()}
    second = best_of(validation, als, **chosen | {"factors": [16, 32, 128, 256]})
    return max(first, second, key=lambda one: one[0])


def tuned_item_model(validation):
    tried = [best_of(validation, item_knn, neighbours=[20, 100, 500], bm25=[False, True])]
    if np.count_nonzero(validation.weights.getnnz(axis=0)) <= MOST_EASE_ITEMS:
        tried.append(best_of(validation, ease, regularization=[50, 200, 800, 3200]))
    return max(tried, key=lambda one: one[0])


RIVALS = {"als": tuned_als, "items": tuned_item_model}


def make_lists(config, folder):
    """Write `<rival>-validation.parquet`, `<rival>-test.parquet` and `<rival>.json`, once."""
    waiting = [name for name in RIVALS if not (folder / f"{name}.json").exists()]
    if not waiting:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with Job(None, load_config(config)) as job:
        test = read_split(job, keep_log=True)
        parts = {"validation": Matrices.of(test.for_validation(False)), "test": Matrices.of(test)}
    for name in waiting:
        ndcg, model, settings = RIVALS[name](parts["validation"])
        for kind, part in parts.items():
            part.lists(model(part.weights, **settings)).to_parquet(
                folder / f"{name}-{kind}.parquet"
            )
        chosen = {"model": model.__name__, **settings, "validation_ndcg": ndcg}
        (folder / f"{name}.json").write_text(json.dumps(chosen))
