import numpy as np
import pandas as pd
import pytest

from adaptdiv_spark import recommend
from adaptdiv_spark.errors import InputError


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


def lists_of(tables, session=None, count=5, **sections):
    """The lists, and the figures of the candidates' order and of the re-ranked lists."""
    config = {"attributes": {"genre": {"column": "genre"}}, **sections}
    config["rerank"] = config.get("rerank", {}) | {"count": count}
    with recommend(session, config, **tables) as result:
        lists = result.list_table().collect().to_pandas()
        figures = result.summary["diversity"]
    return lists, figures["candidates"], figures["reranked"]


def keeps_spread(before, after):
    wider = all(after[name] >= before[name] - 1e-12 for name in ("coverage", "gini_equity"))
    return wider and after["max_share"] <= before["max_share"]


def test_default_lists_never_narrow_the_catalogue_however_small_the_input():
    random, narrowed, varied = np.random.default_rng(0), 0, 0
    for seed in range(16):
        users, items = random.integers(2, 40), random.integers(4, 40)
        clicking, skew = random.choice([0.5, 1]), random.choice([0, 1])
        tables = world(users, items, random.integers(4, 40), clicking, skew, seed=seed)
        _, before, after = lists_of(tables, count=3)
        assert keeps_spread(before, after)
        varied += after["ild"] > before["ild"]
        narrowed += not keeps_spread(*lists_of(tables, count=3, exposure={"strength": 0})[1:])
    assert narrowed >= 6
    assert varied >= 13


@pytest.mark.parametrize(("clicking", "skew"), [(1, 0), (1, 1), (0.1, 1), (0.002, 1)])
def test_default_lists_gain_variety_and_keep_the_spread(clicking, skew):
    """Without skew the candidates' order is nearly even already, which is the hardest to keep."""
    _, before, after = lists_of(world(2000, 200, 50, clicking, skew))
    assert keeps_spread(before, after)
    assert after["ild"] > before["ild"]


def test_prices_do_not_fight_a_pinned_item():
    tables, pin = world(300, 100, 30), {"reserve": [{"where": "item = 99", "ranks": [1]}]}
    _, before, after = lists_of(tables, rules=pin)
    assert after["max_share"] == before["max_share"] > 0.98
    assert after["ild"] > lists_of(tables, rules=pin, rerank={"method": "none"})[2]["ild"]


@pytest.mark.parametrize("rerank", [{"method": "none"}, {"relevance_weight": 1}])
def test_no_weight_on_variety_means_no_price(rerank):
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
    lists, before, after = lists_of(world(users, 400, 400, clicking=0.1), **keys)
    assert len(lists) == 5 * users
    assert before["max_share"] <= 1.1 * cap
    assert 0.85 * cap <= after["max_share"] <= 1.1 * cap


def test_the_cap_holds_on_unscaled_scores(session):
    keys = {"rerank": {"scaling": "none"}, "exposure": {"max_share": 0.4}}
    assert lists_of(world(200, 100, 100, scale=1000), session, **keys)[2]["max_share"] <= 0.44


def test_a_cap_that_the_users_own_items_rule_out_stops_the_run():
    tables = world(100, 50, 5)
    blocked = pd.DataFrame(
        [(u, i) for u in range(60) for i in range(5, 50)], columns=["user", "item"]
    )
    with pytest.raises(InputError, match="cannot be met: .* stays in"):
        lists_of(tables | {"blocked": blocked}, exposure={"max_share": 0.2})


def test_more_strength_spreads_exposure_further():
    tables = world(500, 400, 50, clicking=0.7)
    found = [lists_of(tables, exposure={"strength": one})[2] for one in (0, 0.3, 1)]
    assert (np.diff([figures["gini_equity"] for figures in found]) > 0).all()
