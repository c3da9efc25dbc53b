import numpy as np
import pytest

from adaptdiv_spark.items import attributes
from adaptdiv_spark.items.attributes import mean_similarity
from tests import formulas
from tests.world import attribute_of, random_attribute


def test_missing_data_gets_the_mean_over_all_ordered_pairs():
    sets = [{"a"}, {"a", "b"}, set(), {"c"}]
    assert mean_similarity(attribute_of(sets), seed=0) == pytest.approx((3 + 2 * 0.5) / 9)


def test_the_mean_of_a_large_catalogue_is_sampled_closely(monkeypatch):
    sets = random_attribute(np.random.default_rng(0), 120, 10, 3, missing=0)
    monkeypatch.setattr(attributes, "EXACT_MEAN_ITEMS", 100)
    exact = np.mean(formulas.similarities(sets))
    assert mean_similarity(attribute_of(sets), seed=0) == pytest.approx(exact, rel=0.01)
