"""The statistics of a readout, on simulated users."""

from dataclasses import fields, replace

import numpy as np
import pytest
from scipy import stats

from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.experiments.comparison import OUTCOMES, Activity, compare


def simulate(seed, users=2_000, share=0.5, lift=1.0, sigma=1.5, mean=1.0, bot=0, earlier=True):
    """Users differ widely in activity, spending and trust, and most never come back."""
    random = np.random.default_rng(seed)
    arms = (random.random(users) < share).astype(int)
    rates = mean * random.lognormal(-(sigma**2) / 2, sigma, users)
    rows = random.poisson(np.c_[rates * np.where(arms, lift, 1), rates * earlier])
    rows[0, 0] += bot
    totals = np.stack([rows, rows * random.lognormal(2, 0.7, rows.shape)], axis=-1)
    followed = random.binomial(rows[:, 0], random.beta(1, 3, users))[:, None]
    ild = np.where(rows[:, 0] > 1, random.beta(5, 2, users), np.nan)
    return Activity(arms, np.zeros(users, bool), np.zeros((users, 0), int), totals, followed, ild)


def compared(did, share=0.5, outcomes=tuple(OUTCOMES)):
    shares = {"control": 1 - share, "varied": share}
    return compare(lambda work, shared: work(did, shared), shares, [], [], outcomes)


def against_control(did, outcomes=tuple(OUTCOMES)):
    return compared(did, outcomes=outcomes)["arms"]["varied"]["against_control"]


def verdicts(trials, keys=("value", "positive_rows"), **world):
    """By outcome, the shares of experiments in which the arm clearly wins, and clearly loses."""
    wanted = [*keys, "recommended_share"]
    found = [against_control(simulate(seed, **world), wanted) for seed in range(trials)]
    return {
        key: tuple(np.mean([(one[key]["low"] > 0, one[key]["high"] < 0) for one in found], axis=0))
        for key in keys
    }


def test_without_a_past_the_test_is_scipys_permutation_test_of_capped_totals():
    did = replace(simulate(0, earlier=False), arms=1 * (np.arange(2_000) < 200))
    record = compared(did, share=0.11)
    found, cap = record["arms"]["varied"], record["caps"]["value"]["cap"]
    spent = np.sort(did.value[did.value > 0])
    assert 1 <= cap / spent[-1 - len(spent) // 100] < 1.05
    assert found["metrics"]["value"] == pytest.approx(did.value[:200].mean())
    for key, values in (("value", np.minimum(did.value, cap)), ("conversion", did.value > 0.0)):
        test = stats.permutation_test(
            (values[:200], values[200:]),
            lambda own, control, axis: own.mean(axis) - control.mean(axis),
            n_resamples=3_000,
            random_state=0,
        )
        own = found["against_control"][key]
        assert own["difference"] == pytest.approx(test.statistic)
        assert own["p_value"] == pytest.approx(test.pvalue, abs=0.05)
    expected = stats.chisquare([1800, 200], [1780, 220]).pvalue
    assert record["sizes_p_value"] == pytest.approx(expected)


def test_blocks_add_up():
    did = simulate(1)
    halves = [
        Activity(*(getattr(did, field.name)[part] for field in fields(did)))
        for part in np.s_[:700, 700:]
    ]

    def total(work, shared):
        return add(*(work(half, shared) for half in halves))

    found = compare(total, {"control": 0.5, "varied": 0.5}, [], [], list(OUTCOMES))
    for key, test in against_control(did).items():
        assert found["arms"]["varied"]["against_control"][key] == pytest.approx(test)


def test_the_past_narrows_the_interval_and_takes_out_a_chance_imbalance():
    did = simulate(2, mean=5)
    forgotten = replace(did, totals=did.totals * [[1], [0]])
    margins = [against_control(one)["positive_rows"]["margin"] for one in (did, forgotten)]
    assert margins[0] < 0.4 * margins[1]
    busier = replace(did, arms=np.where(did.totals[:, 1, 0] > 20, 1, did.arms))
    arms = compared(busier)["arms"]
    assert (
        arms["varied"]["metrics"]["positive_rows"] > 2 * arms["control"]["metrics"]["positive_rows"]
    )
    test = arms["varied"]["against_control"]["positive_rows"]
    assert test["low"] < 0 < test["high"]


@pytest.mark.parametrize("share", [0.05, pytest.param(0.5, marks=pytest.mark.slow)])
def test_false_winners_and_losers_come_at_the_stated_rate_and_an_effect_is_found(share):
    world = {"users": 3_000, "share": share, "bot": 20_000, "earlier": share == 0.5}
    rates = verdicts(400, **world)
    assert np.mean(list(rates.values()), axis=0) == pytest.approx([0.025, 0.025], abs=0.015)
    assert verdicts(10, **world | {"users": 20_000}, lift=1.6)["value"] == (1, 0)


def test_the_interval_covers_a_large_effect_in_a_small_arm():
    def difference(seed, users):
        did = simulate(seed, users, 0.05, lift=2, sigma=0.7, earlier=False)
        return against_control(did, ["positive_rows", "recommended_share"])["positive_rows"]

    true, found = difference(0, 200_000)["difference"], [difference(n, 3_000) for n in range(200)]
    assert np.mean([one["low"] < true < one["high"] for one in found]) == pytest.approx(
        0.95, abs=0.04
    )


def test_a_change_of_the_detectable_size_is_found_about_four_times_in_five():
    world = {"users": 3_000, "sigma": 0.5}
    least = against_control(simulate(0, **world))["positive_rows"]["detectable"]
    wins, _ = verdicts(100, ["positive_rows"], lift=1 + least, **world)["positive_rows"]
    assert wins == pytest.approx(0.8, abs=0.12)


if __name__ == "__main__":
    for share in (0.05, 0.5):
        found = verdicts(1_000, users=4_000, share=share, sigma=2, bot=20_000)["value"]
        print(f"An arm of {share:.0%} falsely wins {found[0]:.1%}, and loses {found[1]:.1%}.")
