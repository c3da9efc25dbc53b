"""How the one-machine engine spreads a pass over its threads."""

import threading

from adaptdiv_spark.engine.process import ProcessEngine


def test_a_sample_that_lies_in_two_far_blocks_uses_two_threads():
    both = threading.Barrier(2, timeout=10)

    def work(block, _):
        return [block, both.wait() >= 0] if block % 20 == 0 else None

    blocks = ProcessEngine(2).blocks(range(40), lambda number: number)
    assert blocks.sum(work, None) == [0, True, 20, True]


def test_few_results_wait_for_a_slow_block():
    begun, others_begun = [], threading.Event()

    def work(block, _):
        begun.append(block)
        if len(begun) > 4:
            others_begun.set()
        return int(block == 0 and others_begun.wait(0.3))

    assert ProcessEngine(2).blocks(range(40), lambda number: number).sum(work, None) == 0
    assert sorted(begun) == list(range(40))
