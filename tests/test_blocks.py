from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

from adaptdiv_spark.engine.spark.blocks import Blocks, row_schema, to_row, tree_sum
from adaptdiv_spark.users.grouping import ROWS_A_BLOCK, block_count


def blocks_of(spark, values, partitions):
    rows = pa.Table.from_batches([to_row(n, {"x": x}, ["x"]) for n, x in enumerate(values)])
    frame = spark.createDataFrame(rows, row_schema(["x"]))
    home = (frame["number"] / (len(values) // partitions)).cast("int")
    frame = frame.repartitionById(partitions, home).sortWithinPartitions("number")
    return Blocks(frame, len(values), partitions, ExitStack())


@given(numbers=st.sets(st.integers(0, 63), min_size=1), stretch=st.sampled_from([1, 2, 8, 32]))
def test_summing_stretches_first_changes_no_bit(numbers, stretch):
    values = np.random.default_rng(0).lognormal(0, 5, (64, 50)).astype(np.float32)
    numbered = [(number, values[number]) for number in sorted(numbers)]
    groups = [[pair for pair in numbered if pair[0] // stretch == g] for g in range(64 // stretch)]
    in_two_steps = tree_sum(tree_sum(group) for group in groups if group)
    np.testing.assert_array_equal(in_two_steps[1], tree_sum(numbered)[1])
    np.testing.assert_allclose(in_two_steps[1], values[sorted(numbers)].sum(axis=0), rtol=1e-5)


def test_a_sum_is_the_same_on_any_number_of_partitions(spark):
    values = np.random.default_rng(0).lognormal(0, 5, (16, 50)).astype(np.float32)
    for partitions in (1, 16):
        total, order = blocks_of(spark, values, partitions).sum(
            lambda b, _: (b["x"], [b["number"]]), None
        )
        np.testing.assert_array_equal(total, tree_sum(enumerate(values))[1])
        assert order == list(range(16))


def test_a_task_has_one_blas_thread(spark):
    def threads(*_):
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    assert set(blocks_of(spark, [0, 0], 2).sum(threads, None)) == {1}


@given(st.integers(0, 10**10))
def test_blocks_stay_small_whatever_the_size_of_the_log(rows):
    assert block_count(rows).bit_count() == 1
    assert rows / block_count(rows) <= ROWS_A_BLOCK
