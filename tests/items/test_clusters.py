import numpy as np
import pytest
from scipy import sparse

from adaptdiv_spark.items.clusters import cluster, elbow, merge_values


def planted(groups, each=25, features=12):
    """Values that have most features of their own group, and none of another."""
    random, truth = np.random.default_rng(0), np.repeat(np.arange(groups), each)
    own = np.repeat(np.arange(groups), features) == truth[:, None]
    return sparse.csr_matrix(own & (random.random(own.shape) < 0.85), dtype=float), truth


@pytest.mark.parametrize("count", [6, "elbow"])
def test_planted_groups_are_found(count):
    features, truth = planted(6)
    labels = cluster(features, count, seed=0)
    assert len(set(labels)) == len(set(zip(labels, truth, strict=True))) == 6
    assert (labels == cluster(features, count, seed=0)).all()


def test_a_value_without_features_is_in_no_cluster_even_with_too_few_values():
    labels = cluster(sparse.csr_matrix([[1, 0], [0, 0], [0, 1]]), 20, seed=0)
    assert sorted(labels) == [-1, 0, 1]
    assert labels[1] == -1


def test_the_elbow_is_where_the_curve_breaks():
    assert elbow(np.array([2, 4, 6, 8, 10]), np.array([100, 60, 20, 18, 16])) == 2


def test_an_item_has_each_cluster_of_its_values_once():
    holds = sparse.csr_matrix([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]])
    merged = merge_values(holds, np.array([0, 0, 1, -1]))
    assert merged.toarray().tolist() == [[1, 0], [1, 1], [0, 0]]
