"""`trending` and `ranked`, on logs in which what they should learn is planted."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.special import expit

import adaptdiv_spark
from adaptdiv_spark.candidates import learning, training
from adaptdiv_spark.candidates.ranker import NEW
from adaptdiv_spark.models.ranked import KNOTS
from adaptdiv_spark.models.trending import FadedCounts, Pace, Trending, Trends
from adaptdiv_spark.testing.model_contract import InMemory, Values
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows
from tests.shop import published, write_config

DAY, START = 86_400, 1_700_006_400
PLAIN = {
    "interactions": {"time": "time"},
    "rerank": {"method": "none", "count": 3},
    "exposure": {"strength": 0},
}


def news(days, users=400):
    """Each day has six new articles in two sections. Readers mostly keep to one, and to today."""
    random = np.random.default_rng(0)
    day = np.repeat(np.arange(days), 3 * users // 2)
    user = random.integers(users, size=len(day))
    section = (user + (random.random(len(day)) < 0.1)) % 2
    time = day + random.random(len(day))
    # An article appears at noon, so a list made at midnight can know it.
    issue = np.floor(time + 0.5) - (random.random(len(day)) < 0.1)
    item = 6 * (issue + 1) + 2 * random.integers(3, size=len(day)) + section
    return pd.DataFrame({"user": user, "item": item.astype(int), "time": START + time * DAY})


def lists_of(rows, config=PLAIN, *overrides, model=None, **tables):
    config = adaptdiv_spark.load_config(config, list(overrides))
    with adaptdiv_spark.recommend(None, config, model=model, interactions=rows, **tables) as made:
        return made.lists


def share_taken(lists, later):
    return len(lists.merge(later[["user", "item"]].drop_duplicates())) / later["user"].nunique()


def test_ranked_offers_todays_articles_of_a_readers_section_and_knows_how_likely_they_are():
    rows = news(16)
    before, later = rows[rows["time"] < START + 15 * DAY], rows[rows["time"] >= START + 15 * DAY]
    ranked, trending, blend = (
        lists_of(before, PLAIN, f"candidates.model={model}")
        for model in ("ranked", "trending", "blend")
    )
    taken = share_taken(ranked, later)
    assert taken > 1.15 * max(share_taken(trending, later), share_taken(blend, later))
    expected = (
        ranked.loc[ranked["user"].isin(later["user"]), "score"].sum() / later["user"].nunique()
    )
    assert expected == pytest.approx(taken, rel=0.3)  # so few users leave it shrunk


def test_a_saved_model_reads_the_trends_of_the_night_that_it_serves():
    rows = news(16)
    early = rows[rows["time"] < START + 12 * DAY]
    model = adaptdiv_spark.train(None, PLAIN, interactions=early)
    firsts = lists_of(rows, model=model).query("rank == 1")
    assert (firsts["item"] >= 6 * 16).mean() > 0.9
    assert (firsts["source"] == "model").all()


def test_a_repeat_is_offered_when_it_is_due_under_any_exclusion():
    """Each user buys each of their four staples every fourth week, and one other item weekly."""
    random = np.random.default_rng(1)
    staples = np.array([random.choice(40, 4, replace=False) for _ in range(150)])
    user, week = np.indices((150, 30)).reshape(2, -1)
    items = np.r_[staples[user, week % 4], random.integers(40, 400, len(user))]
    rows = pd.DataFrame({"user": np.tile(user, 2), "item": items})
    rows["time"] = START + np.tile(week, 2) * 7 * DAY
    config = PLAIN | {"candidates": {"ranked": {"horizon_days": 7}}}
    model = adaptdiv_spark.train(None, config, interactions=rows)
    free, own, new = (
        lists_of(rows, config, f"candidates.{key}", model=model)
        for key in ("exclude=none", "among=history", "exclude=all")
    )
    for lists in (free, own):
        firsts = lists.query("rank == 1")
        assert np.mean(firsts["item"] == staples[firsts["user"], 30 % 4]) > 0.9
    assert new.merge(rows).empty
    both = free.merge(own, on=["user", "item"])
    np.testing.assert_allclose(both["score_x"], both["score_y"], rtol=1e-4)


def test_with_nothing_to_learn_from_the_order_is_that_of_blend():
    rows = news(6, users=30).drop(columns="time")
    config = PLAIN | {"interactions": {}}
    model = adaptdiv_spark.train(None, config, interactions=rows)
    model.model.effects[:] = 0
    first_stage = training.first_stage_of(model)
    ranked, blend = (lists_of(rows, config, model=one)["item"] for one in (model, first_stage))
    assert np.mean(ranked == blend) > 0.98  # sums in another order may turn a near tie


def test_newtons_method_finds_the_minimum_of_the_penalised_loss():
    random, knots = np.random.default_rng(2), np.arange(KNOTS + 1)
    places, start = random.uniform(1, KNOTS, 3000).astype(np.float32), random.normal(-1, 1, 3000)
    labels, weights = (
        random.random(3000) < expit(start + np.sin(places)),
        random.uniform(1, 2, 3000),
    )

    def loss(both):
        constant, effect = both[0], np.r_[0, both[1:]]
        log_odds = start + constant + np.interp(places, knots, effect)
        prior = 3 * np.sum(np.diff(effect[1:]) ** 2) + 70 * np.sum(np.diff(effect[1:], 2) ** 2)
        return weights @ (np.logaddexp(0, log_odds) - labels * log_odds) + prior / 2

    best = optimize.minimize(loss, np.zeros(KNOTS + 1)).x
    features = {"": np.ones_like(places), "x": places}
    names, effects = learning._fitted(
        Values([[learning._Examples(NEW, features, start, labels, weights, weights)]])
    )
    assert names == ["", "x"]
    np.testing.assert_allclose(
        effects[NEW, 0, 1] + effects[NEW, 1, 1:], best[0] + best[1:], atol=0.02
    )


def one_row_each(items, times):
    count = len(items)
    rows = (np.asarray(items, np.int32), np.ones(count, np.float32), np.ones(count, bool))
    return Rows(np.arange(count + 1), *rows, np.asarray(times, float))


def test_the_pace_follows_how_fast_items_come_and_go():
    random = np.random.default_rng(3)
    days = random.uniform(0, 200, 20_000)

    def half_life_in_days(items, start=START):
        users = Users(
            np.arange(len(days), dtype=np.uint64), one_row_each(items, start + days * DAY)
        )
        return Trending().fit(InMemory(users, 500)).half_life / DAY

    lasting = random.zipf(1.5, len(days)) % 300
    fast = half_life_in_days(days // 2 * 4 + lasting % 4)
    slow = half_life_in_days(days * 2 + random.uniform(0, 99, len(days)))
    assert fast < 2 < slow < 25 < half_life_in_days(lasting)
    assert half_life_in_days(lasting, start=0) == 0  # such times are no dates


def test_counts_halve_with_each_half_life():
    rows, pace = one_row_each([0, 0, 1], [START, START - 2 * DAY, START - DAY]), Pace(START, DAY)
    trends = Trends.of(FadedCounts.of(rows, np.full(3, -1), pace, 0, 3), pace)
    assert trends.counts[[0, -1]].tolist() == [[1.25, 0.5, 0], [2, 1, 0]]
    assert trends.ages.tolist() == [DAY, DAY, 0]


@pytest.mark.parametrize(("differ", "least", "most"), [(False, 0, 0.3), (True, 0.6, 1)])
def test_a_segment_counts_by_how_much_segments_differ(differ, least, most):
    random = np.random.default_rng(4)
    segments = random.integers(20, size=4000)
    items = random.integers(30, size=4000) + differ * segments % 2 * 30
    sums = FadedCounts.of(one_row_each(items, np.zeros(4000)), segments, Pace(), 20, 60)
    own = Trends.of(sums, Pace()).extras[0].sum()
    assert least <= own / (own + 4000) <= most


@pytest.mark.parametrize(("fill", "expected"), [("trending", "b c b"), ("popular", "a a a")])
def test_a_new_user_gets_what_is_selling_now_in_their_segment(fill, expected, adaptdiv, tmp_path):
    sales = [("a", 300, 365, "uk"), ("b", 200, 3, "uk"), ("c", 100, 3, "fr")]
    rows = pd.DataFrame(
        [
            (f"{item}{n}", item, START - (age - n / users) * DAY, country)
            for item, users, age, country in sales
            for n in range(users)
        ],
        columns=["user", "item", "time", "country"],
    )
    rows.to_csv(tmp_path / "log.csv")
    new = pd.DataFrame({"user": ["x", "y", "z"], "country": ["uk", "fr", None]})
    pd.concat([rows, new]).to_csv(tmp_path / "users.csv")
    config = {
        "interactions": {"path": "log.csv", "time": "time"},
        "users": {"path": "users.csv", "segment": "country"},
        "rerank": {"method": "none", "count": 1, "fill": fill},
        "output": {"path": "out"},
    }
    done = adaptdiv("run", write_config(tmp_path, config))
    assert done.status == 0, done.err
    lists = published(tmp_path / "out").set_index("user").loc[new["user"]]
    assert lists["item"].tolist() == expected.split()
    assert set(lists["source"]) == {"popular"}


@pytest.mark.parametrize("model", ["ranked", "blend"])
def test_a_history_that_links_to_nothing_gets_the_fill(model):
    lone = pd.DataFrame({"user": [-1, -2, -2, -3, -4], "item": [900, 901, 902, 903, 903]})
    rows = pd.concat([news(5, users=40), lone.assign(time=START + np.arange(5))])
    lists = lists_of(rows, PLAIN, f"candidates.model={model}")
    assert ((lists["source"] == "popular") == (lists["user"] < 0)).all()


def test_a_saved_model_refuses_other_settings_and_gives_the_record_its_own(adaptdiv, tmp_path):
    news(4, users=30).to_csv(tmp_path / "log.csv")
    config = PLAIN | {"interactions": {"path": "log.csv"}, "output": {"path": "out"}}
    path = write_config(tmp_path, config)
    own = ["--set", "candidates.model=blend", "--set", "candidates.blend.factors=8"]
    assert adaptdiv("train", path, *own).status == 0
    for key in (
        "candidates.blend.factors=16",
        "candidates.model=als",
        "candidates.ranked.horizon_days=1",
    ):
        done = adaptdiv("recommend", path, "--set", key)
        assert (done.status, key.split("=")[0] in done.err) == (2, True)
    assert adaptdiv("recommend", path).status == 0
    record = json.loads(next(tmp_path.glob("out/runs/*/run.json")).read_text())["config"]
    assert (record["candidates"]["model"], record["candidates"]["blend"]["factors"]) == ("blend", 8)


def test_a_cap_on_a_common_value_takes_no_memory_by_user():
    random, user = np.random.default_rng(5), np.repeat(np.arange(400), 10)
    rows = pd.DataFrame({"user": user, "item": 5 * random.integers(300, size=len(user)) + user % 5})
    items = pd.DataFrame({"item": np.arange(100_000), "dept": np.arange(100_000) % 5})
    config = PLAIN | {"interactions": {}, "items": {}, "attributes": {"dept": {"column": "dept"}}}
    keys = ("candidates.model=graph", "rerank.count=10", "rules.max_per_value.dept=2")
    lists_of(rows[:50], config, *keys, items=items[:1500])  # kernels are loaded before the count
    tracemalloc.start()
    lists = lists_of(rows, config, *keys, items=items)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lists.groupby(["user", lists["item"] % 5]).size().tolist() == [2] * 2000
    assert peak < 100e6
