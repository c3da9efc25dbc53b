"""pyarrow and `implicit`'s ALS with its plain top 10, on every core. It does no re-ranking.

usage: plain_implicit.py LOG CATALOGUE OUT
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.peers import work


def read_log(path):
    columns = ["userId", "offerId", "wasClicked"]
    if path.endswith(".csv"):
        types = {"userId": pa.string(), "offerId": pa.string()}
        options = pyarrow.csv.ConvertOptions(include_columns=columns, column_types=types)
        return pyarrow.csv.read_csv(path, convert_options=options)
    return pyarrow.parquet.read_table(path, columns=columns)


def read_history(path, items):
    """The users' ids, and their (users, items) confidences."""
    log = read_log(path)
    users = log["userId"].dictionary_encode().combine_chunks()
    weights = np.where(log["wasClicked"].to_numpy(), work.CLICK_WEIGHT, 1).astype(np.float32)
    cells = (users.indices.to_numpy(), pc.index_in(log["offerId"], items).to_numpy())
    history = sparse.csr_matrix((weights, cells), shape=(len(users.dictionary), len(items)))
    history.data += 1  # implicit takes the confidence itself, 1 + alpha * weight
    return users.dictionary, history


def fit(history):
    threadpool_limits(1, "blas")  # as implicit asks: it runs its own threads
    model = AlternatingLeastSquares(
        work.FACTORS, work.REGULARIZATION, iterations=work.ITERATIONS, random_state=0
    )
    model.fit(history, show_progress=False)
    return model


def main(log_path, catalogue_path, out):
    options = pyarrow.csv.ConvertOptions(
        include_columns=["offerId"], column_types={"offerId": pa.string()}
    )
    items = pyarrow.csv.read_csv(catalogue_path, convert_options=options)[
        "offerId"
    ].combine_chunks()
    users, history = read_history(log_path, items)
    with threadpool_limits():  # gives BLAS its threads back for scoring
        model = fit(history)
    found, scores = model.recommend(np.arange(len(users)), history, N=work.LIST_LENGTH)
    rows = np.repeat(np.arange(len(users), dtype=np.int32), work.LIST_LENGTH)
    lists = {
        "user": users.take(rows),
        "candidate": items.take(found.ravel()),
        "rank": np.tile(np.arange(1, work.LIST_LENGTH + 1, dtype=np.int32), len(users)),
        "score": scores.ravel(),
    }
    Path(out).mkdir(parents=True)
    pyarrow.parquet.write_table(pa.table(lists), Path(out, "lists.parquet"))


if __name__ == "__main__":
    main(*sys.argv[1:])
