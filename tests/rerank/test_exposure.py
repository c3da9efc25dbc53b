"""The solver, through whole runs. Every figure is counted again from the lists themselves."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from adaptdiv_spark import recommend
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.exposure import solver
from adaptdiv_spark.lists import making

OWN_ORDER = {"method": "none"}
PROBABILITIES = {"model": "file", "file": {"probabilities": True}}


def world(users, items, offered, clicking=1.0, skew=1.0, scale=1, seed=0):
    """Tables. Those who click want much the same items, and the others get popular lists."""
    random = np.random.default_rng(seed)
    appeal = 1 / np.arange(1, items + 1) ** skew
    warm = np.flatnonzero(random.random(users) < clicking)
    scores = scale * appeal * random.lognormal(size=(len(warm), items))
    best = np.argsort(-scores, axis=1)[:, :offered]
    candidates = {"user": np.repeat(warm, best.shape[1]), "item": best.ravel()}
    candidates["score"] = np.take_along_axis(scores, best, axis=1).ravel()
    clicked = random.choice(items, users, p=appeal / appeal.sum())
    genres = random.choice(6, items, p=[0.6, 0.2, 0.1, 0.05, 0.03, 0.02])
    return {
        "interactions": pd.DataFrame({"user": range(users), "item": clicked}),
        "candidates": pd.DataFrame(candidates),
        "items": pd.DataFrame({"item": range(items), "genre": genres.astype(str)}),
    }


def likely_world(users=400, **keys):
    """Its scores are probabilities."""
    tables = world(users, 120, 40, skew=0.7, **keys)
    tables["candidates"]["score"] /= 1 + tables["candidates"]["score"]
    return tables


def lists_of(tables, session=None, count=5, given=None, **sections):
    """The lists, and the run's summary."""
    config = {"attributes": {"genre": {"column": "genre"}}, **sections}
    config["rerank"] = config.get("rerank", {}) | {"count": count}
    config |= {"candidates": given} if given else {}
    with recommend(session, config, **tables) as result:
        return result.list_table().collect().to_pandas(), result.summary


def counted(lists, tables):
    """Spread and variety by their definitions."""
    genres = tables["items"].set_index("item")["genre"]
    shown = np.sort(lists["item"].value_counts().reindex(genres.index, fill_value=0))
    standing = np.arange(len(shown), 0, -1) / (len(shown) + 1)
    by_user = lists["item"].map(genres).groupby(lists["user"]).agg(list)
    unlike = [a != b for own in by_user for a, b in combinations(own, 2)]
    return {
        "coverage": np.mean(shown > 0),
        "gini_equity": 2 * standing @ shown / shown.sum(),
        "max_share": shown[-1] / len(by_user),
        "ild": np.mean(unlike),
    }


def before_and_after(tables, rerank=None, **keys):
    own = keys | {"exposure": keys.get("exposure", {}) | {"strength": 0}}
    before = lists_of(tables, rerank=OWN_ORDER, **own)[0]
    return counted(before, tables), counted(
        lists_of(tables, rerank=rerank or {}, **keys)[0], tables
    )


def keeps_spread(before, after):
    wider = all(after[name] >= before[name] - 1e-12 for name in ("coverage", "gini_equity"))
    return wider and after["max_share"] <= before["max_share"]


def expected_dcg(lists):
    return (lists["score"] / np.log2(lists["rank"] + 1)).sum()


@pytest.mark.parametrize(
    ("rerank", "sections"),
    [
        ({}, {}),
        ({"max_loss": 0.01, "method": "dpp"}, {}),
        ({"max_loss": 0.1}, {"rules": {"boost": "item / 200", "max_per_value": {"genre": 3}}}),
        ({}, {"exposure": {"max_share": 0.2}}),
    ],
)
def test_a_run_spends_its_budget_against_the_same_rules(rerank, sections):
    tables = likely_world()
    before = lists_of(tables, given=PROBABILITIES, rerank=OWN_ORDER, **sections)[0]
    after, summary = lists_of(tables, given=PROBABILITIES, rerank=rerank, **sections)
    loss, budget = 1 - expected_dcg(after) / expected_dcg(before), rerank.get("max_loss", 0.05)
    assert 0.95 * budget <= loss <= budget
    assert summary["budget"]["expected_loss"] == pytest.approx(loss, rel=1e-4)
    assert counted(after, tables)["ild"] > counted(before, tables)["ild"]


def test_a_sample_solves_for_everybody_who_then_get_one_pass(monkeypatch):
    passes, make = [], making._make_lists
    monkeypatch.setattr(solver, "_SAMPLE_USERS", 1000)
    monkeypatch.setattr(making, "_make_lists", lambda *given: passes.append(1) or make(*given))
    tables = likely_world(4000, clicking=0.8)
    after, summary = lists_of(tables, given=PROBABILITIES)
    assert passes == [1]
    before = lists_of(tables, given=PROBABILITIES, rerank=OWN_ORDER)[0]
    assert 1 - expected_dcg(after) / expected_dcg(before) == pytest.approx(0.05, rel=0.1)
    assert keeps_spread(counted(before, tables), counted(after, tables))
    assert summary["budget"]["narrowed"] == {}


def test_a_weight_that_is_set_is_used_on_probabilities_over_their_mean():
    tables, keys = likely_world(), {"exposure": {"strength": 0}}
    lists, summary = lists_of(tables, given=PROBABILITIES, rerank={"relevance_weight": 0.3}, **keys)
    own = lists_of(tables, given=PROBABILITIES, rerank=OWN_ORDER)[0]
    assert summary["budget"]["relevance_weight"] == 0.3
    loss = 1 - expected_dcg(lists) / expected_dcg(own)
    assert summary["budget"]["expected_loss"] == pytest.approx(loss, rel=1e-4)
    tables["candidates"]["score"] /= float(f"{own['score'].mean():.5g}")
    by_hand = lists_of(tables, rerank={"relevance_weight": 0.3, "scaling": "none"}, **keys)[0]
    assert lists["item"].tolist() == by_hand["item"].tolist()


@pytest.mark.parametrize(
    ("rerank", "given", "cause"),
    [
        ({}, None, "needs scores that are probabilities"),
        ({"relevance_weight": 0.5}, PROBABILITIES, "which is set too"),
        (OWN_ORDER, PROBABILITIES, "buys no variety"),
    ],
)
def test_a_budget_without_effect_stops_the_run(rerank, given, cause):
    tables = likely_world(20)
    with pytest.raises(InputError, match=cause):
        lists_of(tables, given=given, rerank=rerank | {"max_loss": 0.1})
    assert len(lists_of(tables, given=given, rerank=rerank)[0]) == 100


def test_default_lists_keep_their_weight_and_the_spread_however_small_the_input():
    random, narrowed, varied = np.random.default_rng(0), 0, 0
    for seed in range(12):
        users, items = random.integers(2, 40), random.integers(4, 40)
        clicking, skew = random.choice([0.5, 1]), random.choice([0, 1])
        tables = world(users, items, random.integers(4, 40), clicking, skew, seed=seed)
        before = counted(lists_of(tables, count=3, rerank=OWN_ORDER)[0], tables)
        lists, summary = lists_of(tables, count=3)
        assert keeps_spread(before, after := counted(lists, tables))
        assert summary["budget"]["relevance_weight"] == 0.35
        varied += after["ild"] > before["ild"]
        unpenalised, summary = lists_of(tables, count=3, exposure={"strength": 0})
        is_narrow = not keeps_spread(before, counted(unpenalised, tables))
        assert bool(summary["budget"]["narrowed"]) == is_narrow
        narrowed += is_narrow
    assert narrowed >= 4
    assert varied >= 10


@pytest.mark.parametrize(("clicking", "skew"), [(1, 0), (1, 1), (0.1, 1), (0.002, 1)])
def test_default_lists_gain_variety_and_keep_the_spread(clicking, skew):
    """Without skew the candidates' order is nearly even already, which is the hardest to keep."""
    before, after = before_and_after(world(2000, 200, 50, clicking, skew))
    assert keeps_spread(before, after)
    assert after["ild"] > before["ild"]


def test_a_varied_user_gets_more_variety_than_a_narrow_one_from_the_same_scores():
    genres = np.arange(160) // 20
    random, history = np.random.default_rng(0), [(0, item) for item in range(8)]
    history += [(1, 20 * genre) for genre in range(8)]
    history += [(2 + n // 8, 20 * random.integers(4) + n % 8) for n in range(400)]
    offered = [item for item in range(160) if item % 20 >= 10]
    scores = [(user, item, -item) for user in (0, 1) for item in offered]
    tables = {
        "interactions": pd.DataFrame(history, columns=["user", "item"]),
        "candidates": pd.DataFrame(scores, columns=["user", "item", "score"]),
        "items": pd.DataFrame({"item": range(160), "genre": genres.astype(str)}),
    }
    lists = lists_of(tables, count=10, exposure={"strength": 0})[0]
    narrow, varied = (counted(lists[lists["user"] == user], tables)["ild"] for user in (0, 1))
    assert varied > narrow + 0.05


def test_penalties_do_not_fight_a_pinned_item():
    pin = {"reserve": [{"where": "item = 99", "ranks": [1]}]}
    before, after = before_and_after(world(300, 100, 30), rules=pin)
    assert after["max_share"] == before["max_share"] > 0.98
    assert after["ild"] > before["ild"]


@pytest.mark.parametrize("rerank", [OWN_ORDER, {"relevance_weight": 1}])
def test_no_weight_on_variety_means_no_penalty(rerank):
    lists = lists_of(world(50, 40, 20), rerank=rerank)[0]
    assert lists.groupby("user")["score"].is_monotonic_decreasing.all()


@pytest.mark.parametrize("exposure", [{}, {"max_share": 0.2}])
def test_a_row_for_a_new_item_moves_few_slots(exposure):
    tables = world(1000, 200, 50)
    lists = lists_of(tables, exposure=exposure)[0]
    tables["items"].loc[200], tables["interactions"].loc[1000] = (-1, "0"), (0, -1)
    tables["candidates"].loc[50_000] = (0, -1, 99)
    again = lists_of(tables, exposure=exposure)[0]
    assert len(lists.merge(again, on=["user", "rank", "item"])) >= 0.98 * len(lists)


@pytest.mark.parametrize("method", ["none", "xquad"])
@pytest.mark.parametrize(("users", "cap"), [(3000, 0.3), (3000, 0.02), (100, 0.05)])
def test_the_cap_holds_when_nine_users_in_ten_have_no_click(users, cap, method):
    keys = {"rerank": {"method": method}, "exposure": {"max_share": cap, "strength": 0}}
    lists = lists_of(world(users, 400, 400, clicking=0.1), **keys)[0]
    assert len(lists) == 5 * users
    assert 0.85 * cap <= lists["item"].value_counts().max() / users <= 1.1 * cap


def test_a_cap_that_the_sample_misjudges_is_corrected_on_everybody(monkeypatch):
    monkeypatch.setattr(solver, "_MOST_CANDIDATES", 200 * 60)
    lists = lists_of(world(2000, 200, 200), exposure={"max_share": 0.05})[0]
    assert lists["item"].value_counts().max() <= 1.1 * 0.05 * 2000


def test_the_cap_holds_on_unscaled_scores(session):
    keys = {"rerank": {"scaling": "none"}, "exposure": {"max_share": 0.4}}
    lists = lists_of(world(200, 100, 100, scale=1000), session, **keys)[0]
    assert lists["item"].value_counts().max() <= 0.44 * 200


def test_a_cap_that_the_users_own_items_rule_out_stops_the_run():
    tables = world(100, 50, 5)
    blocked = pd.DataFrame(
        [(u, i) for u in range(60) for i in range(5, 50)], columns=["user", "item"]
    )
    with pytest.raises(InputError, match="cannot be met: .* stays in"):
        lists_of(tables | {"blocked": blocked}, exposure={"max_share": 0.2})


def test_more_strength_spreads_exposure_further():
    tables = world(500, 400, 50, clicking=0.7)
    found = [lists_of(tables, exposure={"strength": one})[0] for one in (0, 0.3, 1)]
    assert (np.diff([counted(lists, tables)["gini_equity"] for lists in found]) > 0).all()
