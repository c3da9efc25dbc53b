import numpy as np
import pytest
from scipy import sparse

from adaptdiv_spark.items.kinds import cluster, elbow, leaders, reduced, unit_rows


def planted(groups, each=25, features=12):
    """Values that have most features of their own group, and none of another."""
    random, truth = np.random.default_rng(0), np.repeat(np.arange(groups), each)
    own = np.repeat(np.arange(groups), features) == truth[:, None]
    return sparse.csr_matrix(own & (random.random(own.shape) < 0.85), dtype=float), truth


def clusters_of(features, count, seed=0):
    keys = np.arange(features.shape[0], dtype=np.uint64)
    return cluster(reduced(lambda rows: features[rows], keys, seed), keys, count, seed)


@pytest.mark.parametrize("count", [6, "elbow"])
def test_planted_groups_are_found(count):
    features, truth = planted(6)
    labels = clusters_of(features, count)
    assert len(set(labels)) == len(set(zip(labels, truth, strict=True))) == 6
    assert (labels == clusters_of(features, count)).all()


def test_a_value_without_features_is_in_no_cluster_even_with_too_few_values():
    labels = clusters_of(sparse.csr_matrix([[1, 0], [0, 0], [0, 1]]), 20)
    assert sorted(labels) == [-1, 0, 1]
    assert labels[1] == -1


def test_the_elbow_is_where_the_curve_breaks():
    assert elbow(np.array([2, 4, 6, 8, 10]), np.array([100, 60, 20, 18, 16])) == 2


def test_leaders_are_the_best_of_each_cluster():
    found = leaders(np.array([2, 0, -1, 0, 0]), np.array([1, 5, 9, 7, 6]), 2)
    assert [rows.tolist() for rows in found] == [[3, 4], [], [0]]


def test_clusters_are_as_tight_as_those_of_scikit_learn():
    from sklearn.cluster import KMeans

    random = np.random.default_rng(0)
    points = random.normal(size=(40, 16))[random.integers(40, size=2000)]
    points = unit_rows(points + random.normal(size=points.shape) / 2)
    labels = clusters_of(points, 20)
    inertia = sum(points[labels == k].var(axis=0).sum() * np.sum(labels == k) for k in range(20))
    assert inertia < 1.05 * KMeans(20, n_init=1, random_state=0).fit(points).inertia_


def test_a_new_first_point_moves_few_others_even_where_there_are_no_groups():
    points = unit_rows(np.random.default_rng(0).normal(size=(3001, 20)))
    keys = np.arange(3001, dtype=np.uint64)
    before, after = cluster(points[1:], keys[1:], 20, 0), cluster(points, keys, 20, 0)[1:]
    assert len(set(before)) == 20
    assert np.mean(before != after) < 0.02
