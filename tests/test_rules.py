"""Match, boost, reserves, fatigue and experiments, from the config to the published run."""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import adaptdiv_spark as api
from adaptdiv_spark.config import load_config
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.hashing import hash_ids
from tests.shop import latest_run, published, record_of, shop_tables, write_config, write_shop

PLAIN = {"method": "none", "novelty_weight": 0}
HALVES = {"control": {"share": 0.5, "rerank": PLAIN}, "varied": {"share": 0.5}}


def write_ruled_shop(folder, **sections):
    """The shop with markets, margins, and eight new offers that have no history."""
    config = write_shop(folder, **sections)
    log, offers = (table.to_pandas() for table in shop_tables())
    new = offers[:8].assign(offerId=[f"new-{n}" for n in range(8)], age_days=3)
    offers = pd.concat([offers.assign(age_days=90), new], ignore_index=True)
    offers["markets"] = [["UK", "DE", "UK|DE"][row % 3] for row in offers.index]
    offers["margin"] = offers.index % 5 / 4
    offers.to_csv(folder / "offers.csv", index=False)
    users = pd.DataFrame({"user": log["userId"].unique()})
    users["country"] = ["FR", None, *(["uk", "DE"][row % 2] for row in users.index[2:])]
    users.to_csv(folder / "users.csv", index=False)
    return config | {"users": {"path": str(folder / "users.csv")}}, offers, users


def test_all_rules_hold_together_night_after_night(session, tmp_path):
    rules = {
        "match": {"country": "markets"},
        "boost": "0.2 * margin",
        "max_per_value": {"brand": 2},
        "reserve": [{"where": "age_days < 30", "ranks": [3]}, {"where": "margin = 0", "count": 2}],
    }
    varied = {
        "share": 0.5,
        "rerank": {"count": 8, "min_profile": 2},
        "exposure": {"max_share": 0.4},
    }
    config, offers, users = write_ruled_shop(
        tmp_path,
        rules=rules,
        fatigue={"runs": 2, "max_shown": 1},
        experiment={"name": "a", "arms": HALVES | {"varied": varied}},
        output={"profiles": True},
    )
    nights = []
    for _ in range(2):
        run = api.run(session, config)
        nights.append(published(tmp_path / "out"))
        lists = nights[-1].merge(offers, left_on="item", right_on="offerId").merge(users)
        assert all(c.upper() in m for c, m in zip(lists["country"], lists["markets"], strict=True))
        assert set(lists["user"]) == set(users["user"][2:])
        assert lists.groupby(["user", "brand"]).size().max() <= 2
        assert (lists.query("rank == 3")["age_days"] == 3).all()
        assert (
            lists.query("margin == 0").groupby("user").size().reindex(users["user"][2:]).min() >= 2
        )
        assert (lists["score"].isna() == (lists["source"] != "model")).all()
        lengths = lists.groupby(["arm", "user"]).size()
        assert (set(lengths["control"]), set(lengths["varied"])) == ({10}, {8})
        in_varied = lists.query("arm == 'varied'")["item"].value_counts()
        assert in_varied.max() <= 1.1 * 0.4 * len(lengths["varied"])
    assert nights[0].merge(nights[1], on=["user", "item"]).empty
    assert pd.concat(nights).groupby("user")["arm"].nunique().max() == 1
    assert len(published(tmp_path / "out", "profiles")) == 3 * len(users)

    record = record_of(tmp_path / "out")
    counted, new = record["rules"], lists.query("age_days == 3")["item"].value_counts()
    assert (record["users"]["without_list"], counted["match"]["users_with_unknown_value"]) == (2, 2)
    assert counted["boost"] == {"raised": sum(lists["margin"] > 0), "lowered": 0}
    assert counted["fatigue"]["runs"] == [run.record["previous"]]
    assert counted["fatigue"]["barred_pairs"] == len(nights[0])
    assert counted["reserve"][0] == {
        "where": "age_days < 30",
        "items": 8,
        "new_items": 8,
        "items_served": 8,
        "places": new.sum(),
        "places_reserved": lists.query("source == 'reserve' and age_days == 3 and rank == 3").shape[
            0
        ],
        "top_item_share": new.max() / new.sum(),
        "lists_unmet": 0,
    }
    assert {arm: own["users"] for arm, own in record["arms"].items()} == dict(
        lists.groupby("arm")["user"].nunique()
    )

    user = lists.query("source == 'model' and arm == 'varied'")["user"].iloc[0]
    found, own = api.explain(session, config, user), lists.query("user == @user")
    assert (found.arm, found.picks[2].reserve) == ("varied", "age_days < 30")
    assert [pick.gains.get("boost", 0) for pick in found.picks] == pytest.approx(
        0.2 * own["margin"]
    )
    outside = ~offers["markets"].str.contains(own["country"].iloc[0].upper())
    assert found.barred == {"match": outside.sum(), "fatigue": 8}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Gives one user's list for a night. The candidates a to e have relevance 1, 0.75 and so on."""
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("user,item,time\nu,e,2024-01-01\nv,a,2024-01-01\n")
    Path("scores.csv").write_text("user,item,score\nu,a,4\nu,b,3\nu,c,2\nu,d,1\nu,e,0\n")

    def night(day, **sections):
        night.config = {
            "interactions": {"path": "log.csv", "time": "time", "as_of": f"2024-01-{day:02}"},
            "candidates": {"model": "file", "file": {"path": "scores.csv"}, "exclude": "none"},
            "rerank": PLAIN | {"count": 2},
            "fatigue": {"runs": 2, "penalty": 0.3},
        } | sections
        api.run(None, night.config)
        return "".join(published("out").query("user == 'u'")["item"])

    return night


def test_ignored_items_sink_and_come_back(tiny):
    assert [tiny(day) for day in (2, 3, 4, 5)] == ["ab", "ac", "ba", "ba"]
    picks = api.explain(None, tiny.config, "u").picks
    assert [pick.gains["fatigue"] for pick in picks] == pytest.approx([-0.3, -0.6])


def test_fatigue_follows_rollback_and_as_of(tiny):
    assert [tiny(2), tiny(3), tiny(3)] == ["ab", "ac", "ac"]
    api.rollback(None, tiny.config)
    api.rollback(None, tiny.config)
    assert [tiny(4), tiny(2)] == ["ac", "ab"]


def test_a_positive_row_answers_the_showings_before_it(tiny):
    barring = {"runs": 3, "penalty": 0, "max_shown": 1}
    assert tiny(2, fatigue=barring) == "ab"
    with Path("log.csv").open("a") as log:
        log.write("u,a,2024-01-02 12:00\nu,b,2024-01-01 12:00\n")
    assert [tiny(3, fatigue=barring), tiny(4, fatigue=barring)] == ["ac", "de"]


def test_fatigue_from_a_table_of_impressions(tiny):
    rows = [
        "u,a,2024-01-02",
        "u,a,2024-01-03",
        "u,b,2024-01-09",
        "u,e,2023-12-31",
        "w,a,2024-01-02",
    ]
    Path("shown.csv").write_text("\n".join(["user,item,time", *rows]))
    shown = {"path": "shown.csv", "time": "time"}
    assert tiny(5, fatigue={"shown": shown, "penalty": 0.2}) == "ba"
    assert record_of("out")["rules"]["fatigue"]["ignored_pairs"] == 1
    assert tiny(6, fatigue={"shown": shown, "max_shown": 2}) == "bc"
    assert tiny(7, fatigue={"shown": shown | {"window_days": 4.5}, "max_shown": 2}) == "ab"


@pytest.mark.parametrize(("runs", "expected"), [(0, "ab"), (1, "ba"), (2, "bd")])
def test_an_arm_has_its_own_fatigue(tiny, runs, expected):
    assert [tiny(2), tiny(3)] == ["ab", "ac"]
    arms = {
        "all": {"share": 1, "fatigue": {"runs": runs, "penalty": 0.45}},
        "other": {"share": 1e-6},
    }
    assert tiny(4, experiment={"name": "a", "arms": arms}) == expected


def test_a_users_arm_depends_on_the_name_and_the_id_alone():
    keys = hash_ids(pa.array([str(user) for user in range(20_000)]))
    arms = {"b": {"share": 0.8}, "a": {"share": 0.2}}
    first = Experiment(name="variety-1", arms=arms).arms_of(keys)
    assert "".join(map(str, first[:24])) == "101111011111111011111011"  # in every version
    assert (
        first == Experiment(name="variety-1", arms=dict(sorted(arms.items()))).arms_of(keys)
    ).all()
    second = Experiment(name="variety-2", arms=arms).arms_of(keys)
    assert (first.mean(), second[first == 0].mean()) == pytest.approx((0.8, 0.8), abs=0.02)


def test_other_shares_need_another_name(tiny):
    tiny(2, experiment={"name": "a", "arms": HALVES})
    tiny(3)
    uneven = {"control": {"share": 0.1}, "varied": {"share": 0.9}}
    with pytest.raises(api.InputError, match="move users between arms"):
        tiny(4, experiment={"name": "a", "arms": uneven})
    tiny(4, experiment={"name": "b", "arms": uneven})


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"rules": {"reserve": [{"where": "a", "count": 6}] * 2}}, "needs lists of 12"),
        ({"rules": {"reserve": [{"where": "a", "ranks": [11]}]}}, "needs lists of 11"),
        ({"rules": {"reserve": [{"where": "a", "ranks": [1]}] * 2}}, "rank 1 twice"),
        ({"rules": {"reserve": [{"where": "a", "ranks": [1, 2], "count": 1}]}}, "raise count"),
        ({"rules": {"match": {"a": "b"}}}, "add [users]"),
        ({"fatigue": {"max_shown": 2}}, "counts no showings"),
        ({"fatigue": {"runs": 2, "max_shown": 3}}, "never show an item 3 times"),
        ({"fatigue": {"runs": 11}, "rerank": {"count": 100}}, "the limit is 1,000"),
        ({"experiment": {"name": "a", "arms": {"a": {"share": 0.9}}}}, "add up to 0.9"),
        (
            {"experiment": {"name": "a", "arms": {"a": {"share": 1, "rerank": {"cont": 1}}}}},
            "experiment.arms.a.rerank.cont: unknown key",
        ),
        (
            {
                "rules": {"reserve": [{"where": "a", "ranks": [5]}]},
                "experiment": {"name": "a", "arms": {"a": {"share": 1, "rerank": {"count": 4}}}},
            },
            "experiment.arms.a: rules.reserve needs lists of 5",
        ),
    ],
)
def test_rules_that_cannot_hold_are_refused_with_the_config(sections, words):
    with pytest.raises(api.InputError) as refusal:
        load_config({"interactions": {"path": "log.csv"}, "items": {"path": "i.csv"}, **sections})
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"rules": {"match": {"country": "brand"}}}, "No value of column 'country'"),
        ({"rules": {"match": {"land": "markets"}}}, "rules.match.land"),
        (
            {"rules": {"reserve": [{"where": "age_days < 30"}]}, "exposure": {"max_share": 0.1}},
            "would each be in 0.125",
        ),
    ],
)
def test_rules_that_the_data_cannot_meet_stop_before_training(adaptdiv, tmp_path, sections, words):
    refused = adaptdiv("run", write_config(tmp_path, write_ruled_shop(tmp_path, **sections)[0]))
    assert (refused.status, words in refused.err, "train:" in refused.err) == (2, True, False)


def test_a_bar_wins_over_a_pin_and_the_run_counts_it(adaptdiv, tmp_path):
    rules = {
        "match": {"country": "markets"},
        "reserve": [{"where": "offerId = 'new-0'", "ranks": [1]}],
    }
    config, _, users = write_ruled_shop(tmp_path, rules=rules)
    done = adaptdiv("run", write_config(tmp_path, config))
    pinned = published("out").query("item == 'new-0'")
    assert (set(pinned["user"]), set(pinned["rank"])) == (set(users["user"][2::2]), {1})
    assert record_of("out")["rules"]["reserve"][0]["lists_unmet"] == 149
    assert "149 lists do not meet the reserve" in done.out
    assert "Reserves not met" in adaptdiv("explain", "config.toml", "--user", users["user"][3]).out


def test_evaluate_keeps_the_rules(tmp_path):
    """With every place reserved for items that nobody has had, no list can hit."""
    rules = {"match": {"country": "markets"}, "reserve": [{"where": "age_days < 30", "count": 3}]}
    config = write_ruled_shop(tmp_path, rules=rules, rerank={"count": 3}, fatigue={"runs": 1})[0]
    metrics = api.evaluate(None, config).metrics
    assert metrics["candidates"]["precision"] > 0 == metrics["reranked"]["precision"]


def test_tune_keeps_the_rules_and_the_experiment(tmp_path):
    """Both places are reserved for two items, so no setting can show any other."""
    pins = [{"where": f"offerId = 'new-{n}'", "ranks": [n + 1]} for n in range(2)]
    config = write_ruled_shop(
        tmp_path,
        rules={"reserve": pins},
        rerank={"count": 2},
        tune={"step": 0.5, "methods": ["mmr"]},
        experiment={"name": "a", "arms": HALVES},
    )[0]
    tuning = api.tune(None, config)
    assert tuning.results.value("coverage", 1) == 2 / 248
    assert tuning.config.experiment.shares == {"control": 0.5, "varied": 0.5}


def test_explain_needs_only_the_users_own_rows(tmp_path):
    config = write_shop(tmp_path, rerank={"adaptation": "fuzzy"})
    api.run(None, config)
    user = published(tmp_path / "out").query("source == 'model'")["user"].iloc[0]
    run, alone = latest_run(tmp_path / "out"), api.explain(None, config, user)
    assert any(pick.because for pick in alone.picks)

    shutil.move(run / "counts.arrow", tmp_path / "counts.arrow")
    from_everybody = api.explain(None, config, user)
    assert from_everybody.tastes == alone.tastes
    assert [p.relevance for p in from_everybody.picks] == pytest.approx(
        [p.relevance for p in alone.picks], abs=1e-5
    )
    shutil.move(tmp_path / "counts.arrow", run / "counts.arrow")
    log = pd.read_csv(tmp_path / "log.csv", dtype=str)
    log.query("userId == @user").to_csv(tmp_path / "log.csv", index=False)
    assert api.explain(None, config, user) == alone


def test_without_popular_fill_a_list_holds_only_candidates():
    candidates = pd.DataFrame({"user": [1, 1, 2], "item": [7, 8, 9], "score": [0.1, 0.2, 0.3]})
    log = pa.table({name: pa.array([], pa.string()) for name in ("user", "item")})
    config = {"rerank": PLAIN | {"fill": "none"}}
    with api.recommend(None, config, interactions=log, candidates=candidates) as result:
        rows = sorted(tuple(row.values()) for row in result.lists.to_pylist())
    assert rows == [(1, 7, 2, 0.1, "model"), (1, 8, 1, 0.2, "model"), (2, 9, 1, 0.3, "model")]
