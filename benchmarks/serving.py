"""Times one call of `Reranker.rerank` beside one of pyversity's MMR. The log is synthetic.

python -m benchmarks.serving

Both get 200 candidates. Ours includes looking up text ids, the user's entropies and the cut.
pyversity gets normalised 32-dimensional vectors, and its time includes gathering them.
"""

import tempfile
import time

import numpy as np
import pyversity
from threadpoolctl import threadpool_limits

import adaptdiv_spark
from adaptdiv_spark.synthetic import Shop
from benchmarks.peers import work

CALLS = 2_000


def published_reranker(shop, folder):
    config = {
        "interactions": {"user": "userId", "item": "offerId"},
        "items": {"item": "offerId"},
        "attributes": {name: {"column": name, "separator": "|"} for name in work.ATTRIBUTES},
        "candidates": {"model": "popularity", "count": work.CANDIDATES},
        "output": {"path": folder},
    }
    run = adaptdiv_spark.run(None, config, interactions=shop.log(CALLS), items=shop.catalogue)
    return adaptdiv_spark.Reranker.load(run.folder)


def microseconds_a_call(function, calls):
    start = time.process_time()
    for call in calls:
        function(*call)
    return (time.process_time() - start) / len(calls) * 1e6


def main():
    shop, random = Shop.generate(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        reranker = published_reranker(shop, folder)
    ids = np.array(shop.catalogue["offerId"].to_pylist(), object)
    vectors = work.dense_embeddings(work.indicators(shop.catalogue.to_pandas()))
    ours, theirs = [], []
    for user in range(CALLS):
        items, history = np.split(random.permutation(len(ids))[: work.CANDIDATES + 20], [-20])
        scores = np.sort(random.exponential(size=work.CANDIDATES))[::-1].astype(np.float32)
        ours.append((ids[items].tolist(), scores, ids[history].tolist(), f"u{user}"))
        theirs.append((items, scores / scores[0]))

    def peer(items, scores):
        pyversity.mmr(vectors[items], scores, work.LIST_LENGTH, 0.5, normalize=False)

    with threadpool_limits(1):
        pairs = ((reranker.rerank, ours), (peer, theirs))
        own, other = np.min([[microseconds_a_call(*pair) for pair in pairs] for _ in range(4)], 0)
    print(f"Reranker.rerank {own:5.1f} µs a call, pyversity {other:5.1f}: {other / own:.1f}x")


if __name__ == "__main__":
    main()
