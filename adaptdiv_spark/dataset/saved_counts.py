"""What a run has counted over all users, saved so that one user's list can be made again alone."""

import re
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark.dataset.dataset import Counted, Dataset
from adaptdiv_spark.dataset.inputs import Inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.models.interface import ItemCounts

FILE = "counts.arrow"


def to_bytes(dataset: Dataset, with_embeddings: bool) -> bytes:
    """An Arrow file with one row, whose cells are the arrays."""
    arrays: dict[str, Any] = {"item_ids": dataset.item_ids, **vars(dataset.counts)}
    if with_embeddings:
        arrays["embeddings"] = dataset.embeddings().ravel()
    if dataset.segment_names is not None:
        arrays["segments"] = dataset.segment_names
    for name, totals in dataset.kept_totals.items():
        arrays |= {f"{name}/{key}": array for key, array in totals.items()}
    cells = {name: pa.ListArray.from_arrays([0, len(one)], one) for name, one in arrays.items()}
    table, sink = pa.table(cells), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def recalled_dataset(job: Job, inputs: Inputs, saved: bytes) -> Dataset:
    """A few users' blocks and today's catalogue, with the item numbers and counts of a run.

    A file that is damaged raises `ValueError` or `KeyError`.
    """
    table = pa.ipc.open_file(saved).read_all()
    table.validate(full=True)
    cells = {name: table[name][0].values for name in table.column_names}
    item_ids, segments = cells.pop("item_ids"), cells.pop("segments", None)
    arrays = {name: np.array(cell) for name, cell in cells.items()}
    counts = ItemCounts(*(arrays.pop(field.name) for field in fields(ItemCounts)))
    if (embeddings := arrays.pop("embeddings", None)) is not None:
        embeddings = embeddings.reshape(len(item_ids), -1)
    dataset = Dataset(job, inputs, None, Counted(item_ids, counts, segments=segments), embeddings)
    for column, array in arrays.items():
        column = re.sub(r"^(values|counts) (\d+) ", r"population \2/\1 ", column)  # of format 2
        name, _, key = column.rpartition("/")
        dataset.kept_totals.setdefault(name, {})[key] = array
    return dataset
