"""The rules, from the config to the published run."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import adaptdiv_spark as api
from adaptdiv_spark.config import load_config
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


def random_shop(seed):
    """Tables for 30 users and 24 products, each in one to three sizes."""
    random = np.random.default_rng(seed)
    product = np.repeat(np.arange(24), random.integers(1, 4, 24))
    items = pd.DataFrame({"item": [f"s{row}" for row in range(len(product))]})
    items["product"], items["brand"], items["age"] = (
        [f"p{n}" for n in product],
        product % 7,
        product,
    )
    items["stock"] = random.integers(-1, 4, len(items))
    items["markets"] = random.choice(["UK", "DE", "UK|DE", "DE,UK"], len(items))
    users = pd.DataFrame({"user": [f"u{n}" for n in range(30)]})
    users["country"] = random.choice(["UK", "DE"], len(users))

    def pairs(rows):
        columns = {"user": users["user"], "item": items["item"]}
        return pd.DataFrame({name: random.choice(own, rows) for name, own in columns.items()})

    scores = users[["user"]].merge(items[["item"]], how="cross")
    return {
        "items": items,
        "users": users,
        "log": pairs(150).assign(day=random.integers(1, 29, 150)),
        "blocked": pairs(60),
        "also_blocked": pairs(60),
        "scores": scores.assign(score=random.permutation(len(scores))),
    }


@pytest.mark.parametrize("seed", range(2))
def test_rules_hold_with_shelves_products_and_arms_together(session, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    shop = random_shop(seed)
    shop["log"]["time"] = [f"2024-02-{day:02}" for day in shop["log"]["day"]]
    for name, table in shop.items():
        table.to_csv(f"{name}.csv", index=False)
    from_file = {
        "share": 0.5,
        "candidates": {"model": "file", "file": {"path": "scores.csv"}},
        "rules": {"blocked": {"path": "also_blocked.csv"}},
        "rerank": PLAIN,
        "exposure": {"strength": 0},
    }
    window = {"time": "time", "as_of": "2024-03-01", "window_days": 20}
    config = {
        "interactions": {"path": "log.csv"} | window,
        "items": {"path": "items.csv", "product": "product"},
        "users": {"path": "users.csv"},
        "attributes": {"brand": {"column": "brand", "kind": "values"}},
        "candidates": {"model": "als", "als": {"iterations": 2}},
        "rerank": {"count": 3},
        "rules": {"eligible": "stock", "blocked": {"path": "blocked.csv"}},
        "shelves": {
            "empty": {"rules": {"eligible": "age > 99"}},
            "young": {"rules": {"eligible": "stock > 0 AND age < 8"}},
            "local": {"rules": {"match": {"country": "markets"}}},
            "mixed": {
                "rules": {
                    "max_per_value": {"brand": 1},
                    "reserve": [{"where": "age > 15", "ranks": [1]}],
                }
            },
        },
        "experiment": {"name": "a", "arms": {"file": from_file, "model": {"share": 0.5}}},
    }
    api.run(session, config)

    lists, items = published("out"), shop["items"]
    product_of = dict(zip(items["item"], items["product"], strict=True))
    on_sale, brands = items.query("stock > 0"), items.groupby("product")["brand"].first()
    assert set(lists["arm"]) == {"file", "model"}
    assert set(lists["shelf"]) == {"young", "local", "mixed"}
    for user, country in shop["users"].itertuples(index=False):
        own = {name: one[one["user"] == user] for name, one in shop.items() if name != "items"}
        page = lists[lists["user"] == user]
        [arm] = set(page["arm"])
        blocked = own["also_blocked" if arm == "file" else "blocked"]
        barred = {product_of[item] for item in [*own["log"]["item"], *blocked["item"]]}
        scores = own["scores"].groupby(own["scores"]["item"].map(product_of))["score"].max()
        for shelf, rows in {
            "young": on_sale.query("age < 8"),
            "local": on_sale[on_sale["markets"].str.contains(country)],
            "mixed": on_sale,
        }.items():
            got, allowed = list(page.query("shelf == @shelf")["item"]), {*rows["product"]} - barred
            assert len(allowed & {*got}) == len(got)
            if shelf == "mixed":
                assert len({*brands[got]}) == len(got) == min(3, len({*brands[[*allowed]]}))
                old = allowed & {*items.query("age > 15")["product"]}
                assert not old or got[0] in old
            elif arm == "file":
                assert got == list(scores[[*allowed]].nlargest(3).index)
            else:
                assert len(got) == min(3, len(allowed))
            barred |= {*got}
    read = record_of("out")["rows"]
    assert {"rules.blocked", "experiment.arms.file.rules.blocked"} <= read.keys()
    explained = api.explain(session, config, user)
    assert sorted(pick.item for pick in explained.picks) == sorted(page["item"])


def list_of_u(log, config=None, **tables):
    """From the candidates a to e, in that order. `log` has rows of `user,item,time,value`."""
    rows = [row.split(",") for row in log.split()]
    log = pd.DataFrame(rows, columns=["user", "item", "time", "value"]).replace("", None)
    config = {"rerank": PLAIN | {"count": 5, "fill": "none"}} | (config or {})
    config["interactions"] = {"time": "time", "value": "value"} | config.get("interactions", {})
    scores = pd.DataFrame({"user": "u", "item": list("abcde"), "score": [5, 4, 3, 2, 1]})
    with api.recommend(None, config, interactions=log, candidates=scores, **tables) as result:
        return "".join(result.lists.query("user == 'u'").sort_values("rank")["item"])


@pytest.mark.parametrize(("exclude", "left"), [("all", "e"), ("positive", "ce"), ("none", "bcde")])
def test_the_window_limits_what_is_learnt_and_never_what_is_barred(exclude, left):
    log = "u,a,2020-01-01,-1 u,b,2020-01-01,2 u,b,2024-01-02,-1 u,c,2020-01-01,0 u,d,,1"
    window = {"as_of": "2024-01-05", "window_days": 10, "value_scale": "log"}
    assert list_of_u(log, {"interactions": window, "candidates": {"exclude": exclude}}) == left


def test_a_row_from_the_future_neither_sets_a_bar_nor_lifts_one():
    assert list_of_u("u,a,2024-01-01,-1 u,a,2099-01-01,1 u,b,2099-01-01,-1") == "bcde"


def test_every_user_of_a_block_list_is_checked_for_its_spelling(monkeypatch):
    monkeypatch.setattr("adaptdiv_spark.io.tally.UserIds.SAMPLE", 5)
    monkeypatch.setattr("adaptdiv_spark.dataset.checks._IDS_A_PASS", 300)
    blocked = pd.DataFrame({"user": ["u", *(f"gone{n}" for n in range(1000))], "item": "b"})
    log = "u,a,2024-01-01,1 v,a,2024-01-01,1"
    assert list_of_u(log, blocked=blocked) == "cde"
    with pytest.raises(api.InputError, match=r"it has 'V' where .* has 'v'"):
        list_of_u(log, blocked=blocked.replace("gone0", "V"))
    with pytest.raises(api.InputError, match="it has 'gone7'"):
        list_of_u(log, blocked=blocked, users=pd.DataFrame({"user": ["u", "GONE7"]}))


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
    for keys, can_hit in (({"rules": {}}, True), ({}, False)):
        metrics = api.evaluate(None, config | keys).metrics
        assert {metrics[row]["precision"] > 0 for row in ("candidates", "reranked")} == {can_hit}


def test_tune_keeps_the_rules_and_the_experiment(tmp_path):
    """Both places are reserved for two items, so no setting can show any other."""
    clicked = shop_tables()[0].to_pandas().query("wasClicked")["offerId"].value_counts().index
    pins = [{"where": f"offerId = '{clicked[n]}'", "ranks": [n + 1]} for n in range(2)]
    config = write_ruled_shop(
        tmp_path,
        rules={"reserve": pins},
        candidates={"exclude": "none"},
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
