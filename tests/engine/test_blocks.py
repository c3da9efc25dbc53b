import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from threadpoolctl import threadpool_info

from adaptdiv_spark import InputError
from adaptdiv_spark.dataset.dataset import ItemTotals
from adaptdiv_spark.engine.choosing import start_engine
from adaptdiv_spark.engine.interface import Feed, tree_sum
from adaptdiv_spark.models.graph import PairCounts
from adaptdiv_spark.models.least_squares import Slopes
from adaptdiv_spark.models.links import Links
from adaptdiv_spark.users.grouping import ROWS_A_BLOCK, Part, block_count
from adaptdiv_spark.users.rows import Rows


@dataclass(frozen=True, slots=True)
class Pair:
    first: object
    second: object = None


@pytest.fixture
def engine(session, tmp_path):
    with start_engine(session, session and "The test", str(tmp_path / "scratch")) as started:
        yield started


def blocks_of(engine, values):
    feed = Feed(1, lambda _: reversed(list(enumerate(values))))
    return engine.shuffle([feed], len(values), lambda parts: Pair(*parts), Pair)


@given(numbers=st.sets(st.integers(0, 63), min_size=1), stretch=st.sampled_from([1, 2, 8, 32]))
def test_summing_stretches_first_changes_no_bit(numbers, stretch):
    values = np.random.default_rng(0).lognormal(0, 5, (64, 50)).astype(np.float32)
    numbered = [(number, values[number]) for number in sorted(numbers)]
    groups = [[pair for pair in numbered if pair[0] // stretch == g] for g in range(64 // stretch)]
    in_two_steps = tree_sum(tree_sum(group) for group in groups if group)
    np.testing.assert_array_equal(in_two_steps[1], tree_sum(numbered)[1])
    np.testing.assert_allclose(in_two_steps[1], values[sorted(numbers)].sum(axis=0), rtol=1e-5)


@pytest.fixture(params=["local", "cluster"])
def either(request, engine):
    """The engine as it is, and sending everything through the JVM as it does on a cluster."""
    if request.param == "cluster":
        if engine.name == "process":
            pytest.skip("only Spark has clusters")
        engine.one_machine, engine.temporary = False, ""
    return engine


def test_a_sum_is_the_same_however_blocks_share_tasks(either, monkeypatch):
    if either.name == "spark":
        monkeypatch.setattr("adaptdiv_spark.engine.spark.blocks._FAN_IN", 4)  # two rounds
    values = np.random.default_rng(0).lognormal(0, 5, (8, 50)).astype(np.float32)
    long = np.random.default_rng(1).random(2_200_000, np.float32)

    def work(number, pair, long):
        return pair.first, [number], {"long": pair.first[0] * long} if number % 3 else None

    total, order, named = blocks_of(either, values).sum_numbered(work, long)

    np.testing.assert_array_equal(total, tree_sum(enumerate(values))[1])
    assert order == list(range(8))
    stated = tree_sum((n, values[n, 0] * long) for n in range(8) if n % 3)[1]
    np.testing.assert_array_equal(named["long"], stated)


def test_kept_blocks_enter_another_shuffle(either):
    large = np.arange(600_000)
    old = blocks_of(either, [large, 2 * large])
    feeds = [
        old.only("first").feed(lambda pair: [(1, pair.first)]),
        Feed(1, lambda _: [(1, large)]),
    ]

    new = either.shuffle(feeds, 2, lambda parts: Pair(sum(parts)), Pair)
    old.release()

    np.testing.assert_array_equal(new.sum(lambda pair, _: pair.first, None), 4 * large)


def test_derived_blocks_outlive_their_parents_and_hide_unwanted_fields(engine):
    parents = blocks_of(engine, [1, 2])
    blocks = parents.derive(lambda pair, times: Pair(pair.first * times, "unwanted"), 10, Pair)
    parents.release()

    found = blocks.only("first").sum(lambda pair, _: [(pair.first, hasattr(pair, "second"))], None)

    assert found == [(10, False), (20, False)]


def test_large_values_go_to_the_tasks_come_back_and_leave_no_file(session, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    large = tuple(np.arange(size, dtype=float) for size in (5_000_000, 1_001, 2_000_000))
    with start_engine(session, session and "The test", str(tmp_path / "scratch")) as engine:
        totals = blocks_of(engine, [1, 2]).sum(
            lambda pair, shared: tuple(pair.first * one for one in shared), large
        )
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not list(tmp_path.iterdir())
    for total, one in zip(totals, large, strict=True):
        np.testing.assert_array_equal(total, 3 * one)


def test_millions_of_python_strings_reach_the_tasks(engine):
    """They are no array, and pickled they pass the 128 MB that Connect allows a request."""
    ids = [f"{number:0128}" for number in range(1_100_000 if engine.name == "spark" else 10)]
    assert engine.collect(Feed(1, lambda _: [len(ids), ids[-1]])) == [len(ids), ids[-1]]


def test_a_job_on_another_thread_leaves_the_callers_session_running(spark, tmp_path):
    def job():
        with start_engine(None, "The test", str(tmp_path)) as engine:
            return engine.collect(Feed(1, lambda _: ["done"]))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(job).result() == ["done"]
    assert spark.range(3).count() == 3


def test_sums_by_item_are_the_same_when_added_range_by_range():
    pytest.importorskip("pyspark")
    from adaptdiv_spark.engine.spark.blocks import _cut, _joined

    def of_a_block(seed, items=70_000):
        random = np.random.default_rng(seed)
        some = np.flatnonzero(random.random(items) < 0.3 * seed)
        cells = (random.random(200_000, np.float32), random.integers(items, size=(2, 200_000)))
        pairs = Links.of(sparse.csr_matrix(cells, (items, items)))
        slopes = Slopes(some, random.random((len(some), 17), np.float32))
        return slopes, PairCounts(pairs, np.full(items, 3, np.int32), items)

    totals = [of_a_block(seed) for seed in range(3)]
    slopes, pairs = tree_sum(enumerate(totals))[1]
    ranges = tree_sum(enumerate(dict(_cut(total)) for total in totals))[1]
    assert len(ranges) == 1 + 2 * 3
    found = _joined(ranges)
    np.testing.assert_equal(vars(found[0]), vars(slopes))
    np.testing.assert_equal(tuple(found[1].counts), tuple(pairs.counts))


def test_our_error_in_a_task_is_raised_as_it_is(engine):
    def refuse(*_):
        raise InputError("Two lines,\n'quoted' and \"quoted\".")

    blocks = blocks_of(engine, [1])
    for attempt in (lambda: blocks.sum(refuse, None), lambda: blocks.derive(refuse, None, Pair)):
        with pytest.raises(InputError) as raised:
            attempt()
        assert str(raised.value) == "Two lines,\n'quoted' and \"quoted\"."


def test_a_task_has_one_blas_thread(engine):
    def threads(*_):
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    assert set(blocks_of(engine, [0, 0]).sum(threads, None)) == {1}


@given(st.integers(0, 10**10))
def test_blocks_stay_small_whatever_the_size_of_the_log(rows):
    assert block_count(rows).bit_count() == 1
    assert rows / block_count(rows) <= ROWS_A_BLOCK


def test_counts_of_many_items_are_pickled_once():
    ids = pa.array(np.arange(200_000).astype(str))
    half = ItemTotals.of(Part(ids, Rows.of_padded(np.arange(len(ids), dtype=np.int32)[None])))
    assert len(pickle.dumps(half + half)) < 1.5 * len(pickle.dumps(half))
