import numpy as np
import pytest

from adaptdiv_spark.items import attributes
from adaptdiv_spark.items.attributes import mean_similarity
from tests import formulas
from tests.world import attribute_of, random_attribute


def test_missing_data_gets_the_mean_over_all_ordered_pairs():
    sets = [{"a"}, {"a", "b"}, set(), {"c"}]
    assert mean_similarity(attribute_of(sets), seed=0) == pytest.approx((3 + 2 * 0.5) / 9)


@pytest.mark.parametrize(("values", "most"), [(3, 2), (10, 3), (200, 30)])
def test_the_mean_is_exact(values, most):
    sets = random_attribute(np.random.default_rng(0), 120, values, most)
    exact = np.mean(formulas.similarities(sets))
    assert mean_similarity(attribute_of(sets), seed=0) == pytest.approx(exact, rel=1e-12)


def test_the_mean_of_a_large_catalogue_is_sampled_closely_and_by_id(monkeypatch):
    sets = random_attribute(np.random.default_rng(0), 300, 10, 3, missing=0)
    monkeypatch.setattr(attributes, "SAMPLED_ITEMS", 200)
    keys = np.arange(300, dtype=np.uint64)
    sampled = mean_similarity(attribute_of(sets)._replace(keys=keys), seed=0)
    assert sampled == pytest.approx(np.mean(formulas.similarities(sets)), rel=0.03)
    backwards = attribute_of(sets[::-1])._replace(keys=keys[::-1])
    assert mean_similarity(backwards, seed=0) == pytest.approx(sampled, rel=1e-12)
