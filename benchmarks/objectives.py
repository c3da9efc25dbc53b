"""Times each objective that pyversity also has: one core, the same candidates, synthetic data.

python -m benchmarks.objectives

adaptdiv compares the attributes themselves. pyversity gets them as normalised 32-dimensional
vectors, its fastest input. Neither time includes scoring.
"""

import time

import numpy as np
import pyarrow.compute as pc
import pyversity
from scipy import sparse
from threadpoolctl import threadpool_limits

from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.items.attributes import Attribute, lay_out
from adaptdiv_spark.models.als import Als
from adaptdiv_spark.rerank.gains import ItemSide
from adaptdiv_spark.rerank.reranker import BatchReranker, Plan, UserBatch
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.synthetic import Shop
from adaptdiv_spark.testing.model_contract import InMemory
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Population
from adaptdiv_spark.users.rows import Rows
from benchmarks.peers import work

USERS = 20_000
PAIRS = {
    "MMR, mean distance": (Rerank(), pyversity.msd),
    "MMR, nearest pick": (Rerank(redundancy="max"), pyversity.mmr),
    "DPP": (Rerank(method="dpp"), pyversity.dpp),
}


def synthetic_reranker(shop, users):
    """A reranker over ALS candidates, made without Spark."""
    log, items = shop.log(users), len(shop.catalogue)
    owners = log["userId"].dictionary_encode().combine_chunks().indices
    cells = (owners.to_numpy(), pc.index_in(log["offerId"], shop.catalogue["offerId"]).to_numpy())
    history = Rows.of_pattern(
        sparse.csr_matrix((np.ones(len(log), np.float32), cells), (users, items))
    )
    everyone, numbers = (
        Users(np.arange(users, dtype=np.uint64), history),
        np.arange(items, dtype=np.int32),
    )
    popularity, everything = np.bincount(history.items, minlength=items), np.ones(items, bool)

    model = Als(factors=work.FACTORS, iterations=work.ITERATIONS).fit(InMemory(everyone, items))
    attributes = lay_out(
        [Attribute(a) for a in work.indicators(shop.catalogue.to_pandas())], items, 0
    )
    plan = Plan(
        rerank=Rerank(),
        depth=work.CANDIDATES,
        seed=0,
        sourcing=Sourcing(everything, popularity, PlacedModel(model, numbers, numbers)),
        attributes=attributes,
        item_side=ItemSide.of(attributes, popularity, np.ones(3), [0, 0, 0]),
        population=Population.of(history, attributes, 5),
        in_catalogue=everything,
    )
    return BatchReranker(plan, UserBatch(everyone))


def microseconds_a_user(function, *arguments):
    """The best of three."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return min(times) / USERS * 1e6


def main():
    threadpool_limits(1)
    shop = Shop.generate()
    reranker = synthetic_reranker(shop, USERS)
    pools = list(reranker.first_pools())
    embeddings = work.dense_embeddings(work.indicators(shop.catalogue.to_pandas()))
    candidates = np.vstack([pool.items for pool in pools])
    relevance = work.min_max(np.vstack([pool.scores for pool in pools])).astype(np.float32)

    def each_user(strategy):
        options = {} if strategy is pyversity.dpp else {"normalize": False}
        for items, scores in zip(candidates, relevance, strict=True):
            strategy(embeddings[items], scores, work.LIST_LENGTH, 0.5, **options)

    for name, (rerank, strategy) in PAIRS.items():
        ours = microseconds_a_user(reranker.lists, SettingArrays.of([rerank]), pools)
        theirs = microseconds_a_user(each_user, strategy)
        peer = f"pyversity {strategy.__name__} {theirs:5.1f}"
        print(f"{name:20} {ours:5.1f} µs a user, {peer}: {theirs / ours:.1f}x")
    for method in ("xquad", "calibrated"):
        ours = microseconds_a_user(reranker.lists, SettingArrays.of([Rerank(method=method)]), pools)
        print(f"{method:20} {ours:5.1f} µs a user")


if __name__ == "__main__":
    main()
