import numpy as np
import pytest
from scipy import stats

from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.metrics.results import Moments, Paired


def in_two_blocks(kind, values):
    return add(kind.of(values[:700]), kind.of(values[700:]))


def test_the_interval_is_the_normal_one_over_users_with_a_value():
    values = np.random.default_rng(0).random(2_000)
    values[::7] = np.nan
    moments, present = in_two_blocks(Moments, values), values[~np.isnan(values)]
    interval = stats.norm.interval(0.95, present.mean(), stats.sem(present))
    assert moments.mean + moments.margin * np.array([-1, 1]) == pytest.approx(interval)


@pytest.mark.parametrize("seed", range(3))
def test_wilcoxon_agrees_with_scipy_on_tenths_that_tie_only_after_rounding(seed):
    before, after = np.random.default_rng(seed).binomial(10, [[0.2], [0.21]], (2, 2_000))
    expected = stats.wilcoxon(after - before, method="approx").pvalue
    assert in_two_blocks(Paired, after / 10 - before / 10).p_value() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_wilcoxon_agrees_with_scipy_on_continuous_differences(seed):
    differences = np.random.default_rng(seed).normal(0.0004, 0.01, 2_000)
    expected = stats.wilcoxon(differences, method="approx").pvalue
    assert in_two_blocks(Paired, differences).p_value() == pytest.approx(expected, rel=0.01)


def test_rounding_noise_is_no_difference():
    assert Paired.of(np.full(500, 1e-16)).p_value() == 1
