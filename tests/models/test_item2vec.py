"""Item2Vec on sequences whose neighbourhoods are known."""

import os
import subprocess
import sys

import numpy as np
import pytest

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.items.item2vec import Item2Vec
from adaptdiv_spark.users.rows import Rows


def sequences_of(items, starts):
    items = np.asarray(items, np.int32).ravel()
    return Rows(np.asarray(starts), items, np.ones(len(items)), np.ones(len(items), bool))


def two_groups():
    """Each user meets only items below 20, or only items from 20 to 39."""
    items = (
        np.random.default_rng(0).integers(20, size=(2000, 10)) + np.arange(2000)[:, None] % 2 * 20
    )
    return sequences_of(items, np.arange(0, 20_001, 10))


def assert_groups_lie_apart(vectors):
    cosines = vectors[:40] @ vectors[:40].T
    assert min(cosines[:20, :20].min(), cosines[20:, 20:].min()) > cosines[:20, 20:].max()


def test_items_met_together_lie_together_and_unseen_items_are_zero():
    vectors = Item2Vec().fit(two_groups(), 42, seed=0)
    assert (vectors.shape, vectors.dtype) == ((42, 20), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1] * 40 + [0, 0], atol=1e-6)
    assert_groups_lie_apart(vectors)


def test_the_end_of_a_very_long_sequence_is_learnt():
    random = np.random.default_rng(0)
    items = np.r_[random.integers(40, 2000, 30_000), random.integers(20, size=5000)]
    items = np.r_[items, random.integers(20, 40, 5000)]
    assert_groups_lie_apart(Item2Vec().fit(sequences_of(items, [0, 0, len(items)]), 2000, seed=0))


def test_an_empty_log_gives_zeros():
    assert not Item2Vec().fit(Rows.empty(2), 3, seed=0).any()


def test_another_process_learns_the_same_vectors():
    program = (
        "import runpy, sys; here = runpy.run_path(sys.argv[1])\n"
        "sys.stdout.buffer.write(here['Item2Vec']().fit(here['two_groups'](), 40, 3).tobytes())"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    theirs = subprocess.check_output([sys.executable, "-c", program, __file__], env=environment)
    assert theirs == Item2Vec().fit(two_groups(), 40, 3).tobytes()


def test_a_missing_gensim_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim", None)
    with pytest.raises(InputError, match=r'pip install "\.\[item2vec\]"'):
        Item2Vec().check()
