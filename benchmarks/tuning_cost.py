"""What one user and setting cost `tune`, beside one call of pyversity's MMR. The log is synthetic.

Both are CPU time. Ours is the whole default search: candidates, Spark, precision and ILD. The
peer's is the call alone, on 200 candidates whose vectors are ready.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from pyversity import mmr
from threadpoolctl import threadpool_limits

from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import load_config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.workflows.tune import explore
from benchmarks.logs import Log
from benchmarks.peers import work
from benchmarks.studies.frame import cpu_seconds

PEER_CALLS = 5_000


def ours(config):
    with Job(None, config) as job:
        validation = read_split(job, keep_log=True, cold=False).for_validation(keep_log=True)
        plan = make_plan(validation, training.fit(validation, config), config)
        explore(validation, plan, load_config(config, ["tune.step=1"]))  # compiles the kernels
        start = cpu_seconds()
        outcome = explore(validation, plan, config)
        seconds, settings = cpu_seconds() - start, len(outcome.trials.settings)
    print(f"{settings:,} settings on {outcome.users:,} users: {seconds:.1f} CPU seconds")
    return seconds / settings / outcome.users


def peer(log):
    vectors = work.dense_embeddings(work.indicators(pd.read_csv(log.catalogue, dtype=str)))
    random = np.random.default_rng(0)
    pools = [vectors[random.permutation(len(vectors))[: work.CANDIDATES]] for _ in range(50)]
    relevance = np.sort(random.random(work.CANDIDATES, np.float32))[::-1].copy()
    with threadpool_limits(1):
        start = time.process_time()
        for call in range(PEER_CALLS):
            mmr(pools[call % len(pools)], relevance, work.LIST_LENGTH, 0.5, normalize=False)
        return (time.process_time() - start) / PEER_CALLS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=5_000, help="in the search's sample")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    log = Log(options.folder, 50 * options.users)  # few users have a click to be tested on
    own = ours(load_config(log.config("tuning", tune={"max_users": options.users})))
    theirs = peer(log)
    print(f"tune       {own * 1e6:6.2f} µs a user and setting")
    print(f"pyversity  {theirs * 1e6:6.2f} µs a call: {theirs / own:.1f} times as much")


if __name__ == "__main__":
    main()
