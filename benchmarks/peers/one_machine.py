"""The benchmark's work with pyarrow, implicit and pyversity, on every core of one machine.

usage: one_machine.py LOG CATALOGUE OUT

pyversity compares dense vectors. It gets the three attributes compressed to 32 dimensions and
normalised once, which is much faster for it than 2,000 indicator columns would be.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from pyversity import mmr

from benchmarks.peers import work
from benchmarks.peers.plain_implicit import fit, read_history

USERS_A_TASK = 20_000
USERS_A_CALL = 1_000

shared = {}  # filled before the pool forks, so that the workers copy nothing


def serve(first):
    model, history, users = shared["model"], shared["history"], shared["users"]
    embeddings, diversity = shared["embeddings"], shared["diversity"]
    rows = np.arange(first, min(first + USERS_A_TASK, len(users)))
    model.num_threads = 1
    items, scores, leading = [], [], []
    for batch in np.array_split(rows, max(1, len(rows) // USERS_A_CALL)):
        candidates, found = model.recommend(batch, history[batch], N=work.CANDIDATES)
        relevance = work.min_max(found)
        leading.append(candidates[:, : work.LIST_LENGTH])
        for row, user in enumerate(batch):
            vectors = embeddings[candidates[row]]
            picks = mmr(vectors, relevance[row], work.LIST_LENGTH, diversity[user], normalize=False)
            items.append(candidates[row, picks.indices])
            scores.append(found[row, picks.indices])
    lists = {
        "user": users.take(np.repeat(rows, work.LIST_LENGTH)),
        "item": shared["items"].take(np.concatenate(items)),
        "rank": np.tile(np.arange(1, work.LIST_LENGTH + 1), len(rows)),
        "score": np.concatenate(scores),
        "candidate": shared["items"].take(np.concatenate(leading).ravel()),
    }
    pyarrow.parquet.write_table(pa.table(lists), shared["out"] / f"{first}.parquet")


def main(log_path, catalogue_path, out):
    catalogue = pd.read_csv(catalogue_path, dtype=str)
    items = pa.array(catalogue["offerId"])
    users, history = read_history(log_path, items)
    model = fit(history)

    attributes = work.indicators(catalogue)
    Path(out).mkdir(parents=True)
    shared.update(
        model=model,
        history=history,
        users=users,
        items=items,
        embeddings=work.dense_embeddings(attributes),
        diversity=work.quadrant_diversity(history, attributes),
        out=Path(out),
    )
    with multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool:
        pool.map(serve, range(0, history.shape[0], USERS_A_TASK), chunksize=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
