import numpy as np
import pytest
from scipy import stats

from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.experiments.comparison import OUTCOMES, Activity, ArmSums
from adaptdiv_spark.experiments.settings import Experiment

SHARES = {"control": 0.5, "varied": 0.5}


def simulate(seed, users=2_000, lift=1.0):
    """Users differ widely in activity and in trust, and most never come back."""
    random = np.random.default_rng(seed)
    arms = {name: {"share": share} for name, share in SHARES.items()}
    arms = Experiment(name=f"test-{seed}", arms=arms).arms_of(np.arange(users, dtype=np.uint64))
    rows = random.poisson(random.lognormal(-1, 1.3, users) * np.where(arms, lift, 1))
    followed = random.binomial(rows, random.beta(1, 3, users))
    return Activity(rows, followed, np.where(rows > 1, random.beta(5, 2, users), np.nan)), arms


def sums_of(did, arms):
    return ArmSums.of(did, arms, 2, np.zeros(len(arms), bool), np.zeros((len(arms), 0), int))


def differences(did, arms):
    return sums_of(did, arms).record(SHARES, "control", [])["arms"]["varied"]["against_control"]


def coverage(trials):
    """By outcome, the share of intervals that cover 0 where the arms are equal."""
    found = [differences(*simulate(seed)) for seed in range(trials)]
    return {
        key: np.mean([abs(one[key]["difference"]) <= one[key]["margin"] for one in found])
        for key in OUTCOMES
    }


def test_means_and_sizes_are_tested_as_scipy_tests_them():
    did, arms = simulate(0, lift=1.2)
    found = differences(did, arms)
    for key, values in (("positive_rows", did.positive_rows), ("chosen_ild", did.ild)):
        test = stats.ttest_ind(
            values[arms == 1], values[arms == 0], equal_var=False, nan_policy="omit"
        )
        low, high = test.confidence_interval()
        expected = {
            "difference": (low + high) / 2,
            "margin": (high - low) / 2,
            "p_value": test.pvalue,
        }
        assert {name: found[key][name] for name in expected} == pytest.approx(expected)
    record = sums_of(did, arms).record({"control": 0.47, "varied": 0.53}, "control", [])
    expected = stats.chisquare(np.bincount(arms), [940, 1060]).pvalue
    assert record["sizes_p_value"] == pytest.approx(expected)


def test_blocks_add_up():
    did, arms = simulate(1)
    halves = [sums_of(Activity(*(c[part] for c in did)), arms[part]) for part in np.s_[:700, 700:]]
    for key, ratio in add(*halves).ratios.items():
        np.testing.assert_allclose(ratio, sums_of(did, arms).ratios[key])


def test_intervals_of_equal_arms_cover_zero_95_times_in_100():
    assert coverage(400) == pytest.approx(dict.fromkeys(OUTCOMES, 0.95), abs=0.03)


def test_a_change_of_the_detectable_size_is_found_about_four_times_in_five():
    def tests(lift):
        return [differences(*simulate(seed, 10_000, lift))["positive_rows"] for seed in range(100)]

    lift = 1 + np.mean([test["detectable"] for test in tests(1)]) / np.exp(-1 + 1.3**2 / 2)
    assert np.mean([test["p_value"] < 0.05 for test in tests(lift)]) == pytest.approx(0.8, abs=0.1)
