"""How well the similarity that is learnt from a log agrees with attributes that it never saw.

    python -m benchmarks.similarity DATA [LOG ...]

Prints, for pairs of items from one user's history, the correlation of their cosine with the Jaccard
similarity of their first attribute, and the mean distance (1 - cosine) / 2.
"""

import sys
import tempfile

import numpy as np

from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import read_inputs
from adaptdiv_spark.dataset.job import Job
from benchmarks.real_logs import LOGS

PAIRS = 100_000


def agreement(dataset, vectors, holds):
    history, random = dataset.collect().history, np.random.default_rng(0)
    rows = random.integers(len(history.items), size=PAIRS)
    users = history.owners[rows]
    others = history.starts[users] + random.integers(history.lengths[users])
    left, right, sizes = history.items[rows], history.items[others], holds.getnnz(axis=1)
    usable = (sizes > 0) & vectors.any(axis=1)
    kept = (left != right) & usable[left] & usable[right]
    left, right = left[kept], right[kept]
    shared = holds[left].multiply(holds[right]).sum(axis=1).A1
    cosines = np.sum(vectors[left] * vectors[right], axis=1)
    jaccard = shared / (sizes[left] + sizes[right] - shared)
    return np.corrcoef(cosines, jaccard)[0, 1], np.mean(1 - cosines) / 2


def main(data, *names):
    print("| Log | Attribute | Correlation | Distance |\n|---|---|---|---|")
    for name in names or LOGS:
        with tempfile.TemporaryDirectory() as folder:
            config = LOGS[name](data, folder)
            attribute = next(iter(config["attributes"]))
            config["attributes"]["learnt"] = {"embedding": True}
            with Job.of(None, config, {}) as job:
                dataset = Dataset(job, read_inputs(job))
                holds = dataset.attribute_values[attribute][0]
                correlation, distance = agreement(dataset, dataset.embeddings(), holds)
        print(f"| {name} | {attribute} | {correlation:.2f} | {distance:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
