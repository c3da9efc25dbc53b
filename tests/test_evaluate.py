import json
from pathlib import Path
from statistics import mean

import pandas as pd
import pytest
from pyspark.mllib.evaluation import RankingMetrics

from adaptdiv_spark import InputError, evaluate, load_config, metrics, recommend
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from tests import formulas
from tests.shop import shop_tables, write_config, write_shop


def write_cut_shop(folder, **sections):
    """The shop's log in two files, and a config that names both."""
    config = write_shop(folder, split={"test_path": str(folder / "test.csv")}, **sections)
    log = shop_tables()[0].to_pandas()
    cut = len(log) * 7 // 10
    log[:cut].to_csv(folder / "log.csv", index=False)
    log[cut:].to_csv(folder / "test.csv", index=False)
    return config, log[:cut], log[cut:]


def write_lists(folder, lists, test, **sections):
    """Rows such as `u,a,1` apart by spaces. The catalogue is a to e, and two items have kind x."""
    tables = {
        "log": "user,item u,e v,e w,e",
        "test": f"user,item {test}",
        "items": "item,kind a,x b,x c,y d,z e,",
        "lists": f"user,item,rank {lists}",
    }
    for name, rows in tables.items():
        (folder / f"{name}.csv").write_text(rows.replace(" ", "\n") + "\n")
    config = {
        "interactions": {"path": "log.csv"},
        "items": {"path": "items.csv"},
        "attributes": {"kind": {"column": "kind"}},
        "rerank": {"count": 3},
        "split": {"test_path": "test.csv"},
    }
    return ["evaluate", write_config(folder, config | sections), "--lists", "lists.csv", "--json"]


def test_the_figures_are_those_of_the_lists_that_a_run_gives(spark, tmp_path):
    config, training, test = write_cut_shop(tmp_path, rules={"max_per_value": {"category": 2}})
    evaluation = evaluate(spark, config)
    everyone = pd.DataFrame({"user": pd.concat([training, test])["userId"].unique()})
    with recommend(spark, config, users=spark.createDataFrame(everyone)) as result:
        rows = result.lists.toPandas()
    lists = rows.sort_values("rank").groupby("user")["item"].agg(list)
    relevant = test[test["wasClicked"]].groupby("userId")["offerId"].unique()
    pairs = [(lists[user], list(items)) for user, items in relevant.items()]
    oracle = RankingMetrics(spark.sparkContext.parallelize(pairs, 1))

    catalogue = shop_tables()[1].to_pandas().set_index("offerId")
    columns = (catalogue[name].str.split("|").map(set) for name in config["attributes"])
    sims = [formulas.similarities(list(column)) for column in columns]
    expected = {
        "precision": oracle.precisionAt(10),
        "recall": oracle.recallAt(10),
        "ndcg": oracle.ndcgAt(10),
        "map": oracle.meanAveragePrecisionAt(10),
        "ild": mean(formulas.ild(catalogue.index.get_indexer(items), sims) for items in lists),
        "coverage": rows["item"].nunique() / len(catalogue),
    }
    assert list(evaluation.metrics) == ["candidates", "reranked"]
    assert {n: evaluation.metrics["reranked"][n] for n in expected} == pytest.approx(expected)

    users, reranked = evaluation.record["users"], evaluation.record["results"]["reranked"]
    assert users["cold"] == len(set(test["userId"]) - set(training["userId"])) > 0
    assert sum(n for group, n in users.items() if group.startswith("brand")) == len(everyone)
    assert reranked["against"]["candidates"]["ild"]["p_value"] < 0.001
    assert not (tmp_path / "out/LATEST").exists()

    given = evaluate(
        spark, config, lists=spark.createDataFrame(rows.sample(frac=1, random_state=0))
    )
    assert given.metrics["lists"] == pytest.approx(evaluation.metrics["reranked"])


def test_the_verdict_says_when_a_simple_rule_wins(adaptdiv, tmp_path):
    """All 200 users read each day's article. Half also have a favourite that they repeat."""
    rows = [(user, f"day{day}", day) for user in range(200) for day in range(10)]
    rows += [(user, f"old{n}", 0) for user in range(300) for n in range(3)]
    rows += [(user, f"own{user}", day) for user in range(100) for day in range(11)]
    rows += [(user, "day9", 10) for user in range(100, 300)]
    log = pd.DataFrame(rows, columns=["user", "item", "at"])
    log.assign(at=START + log["at"] * DAY).to_csv(tmp_path / "log.csv", index=False)
    config = {
        "interactions": {"path": "log.csv", "time": "at"},
        "candidates": {"model": "popularity", "exclude": "none"},
        "rerank": {"method": "none", "count": 1},
        "split": {"test_days": 1},
    }
    done = adaptdiv("evaluate", write_config(tmp_path, config))
    assert done.out.startswith('The simple rule "trending" beats these lists on accuracy')
    [record] = tmp_path.glob("out/evaluations/*/evaluation.json")
    results = json.loads(record.read_text())["results"]
    found = {name: result["metrics"]["precision"] for name, result in results.items()}
    stated = {"candidates": 0, "reranked": 0, "trending": 2 / 3, "popular": 0, "own items": 2 / 3}
    assert found == pytest.approx(stated)


def test_each_shelf_is_measured_on_the_lists_that_a_run_gives(tmp_path):
    shelves = {"first": {"rerank": {"count": 3}}, "next": {"candidates": {"model": "popularity"}}}
    config, training, test = write_cut_shop(tmp_path, shelves=shelves)
    evaluation = evaluate(None, config)
    everyone = pd.DataFrame({"user": pd.concat([training, test])["userId"].unique()})
    with recommend(None, config, users=everyone) as result:
        rows = result.lists.astype({"item": str})
    liked = test[test["wasClicked"]].astype({"offerId": str}).drop_duplicates(["userId", "offerId"])
    hits = rows.merge(liked, left_on=["user", "item"], right_on=["userId", "offerId"])["shelf"]
    assert list(evaluation.metrics) == list(shelves)
    for name, count in (("first", 3), ("next", 10)):
        stated = (hits == name).sum() / count / liked["userId"].nunique()
        assert evaluation.metrics[name]["reranked"]["precision"] == pytest.approx(stated)
        assert f"Shelf: {name}" in Path(evaluation.folder, "report.html").read_text()


def test_edited_test_rows_change_no_list(tmp_path):
    config, _, test = write_cut_shop(tmp_path)
    before = evaluate(None, config)
    edited = test.assign(offerId=test["offerId"].to_numpy()[::-1], wasClicked=True)
    edited.to_csv(tmp_path / "test.csv", index=False)
    after = evaluate(None, config)
    assert (before.results.sums.ranks == after.results.sums.ranks).all()
    assert before.metrics["reranked"]["precision"] != after.metrics["reranked"]["precision"]


def test_given_lists_follow_their_ranks_and_missing_lists_score_0(adaptdiv, tmp_path):
    command = write_lists(tmp_path, "u,c,3 u,a,1 u,d,9 u,b,2 v,a,5 v,other,7", "u,a u,d u,gone w,a")
    done = adaptdiv(*command)
    found = json.loads(done.out)["lists"]
    assert set(found) == set(metrics.METRICS) - {"eild", "miscalibration", "variety_fit"}
    # An unknown item is as like any other as two catalogue items are on average: 6 pairs of 16.
    expected = {"mrr": 1 / 2, "recall": 1 / 6, "coverage": 3 / 5, "ild": (2 / 3 + 10 / 16) / 2}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_candidates_from_a_file_are_measured_before_and_after(adaptdiv, tmp_path):
    candidates = {
        "model": "file",
        "file": {"path": "lists.csv", "score": "rank", "lower_is_better": False},
    }
    rerank = {"count": 2, "adaptation": "none"}
    command = write_lists(
        tmp_path, "u,a,9 u,b,8 u,c,7", "u,c", candidates=candidates, rerank=rerank
    )
    found = json.loads(adaptdiv(*command[:2], "--json").out)
    assert (found["candidates"]["mrr"], found["reranked"]["mrr"]) == (0, 1 / 2)


def test_given_lists_need_no_catalogue(adaptdiv, tmp_path):
    command = write_lists(tmp_path, "u,a,1 u,b,2 v,a,1 v,c,2 w,d,1 w,e,2", "u,b")
    write_config(
        tmp_path, {"interactions": {"path": "log.csv"}, "split": {"test_path": "test.csv"}}
    )
    found = json.loads(adaptdiv(*command).out)["lists"]
    assert (found["mrr"], found["personalization"]) == pytest.approx((1 / 2, 5 / 6))
    assert "ild" not in found


@pytest.mark.parametrize(
    ("lists", "test", "said"),
    [
        ("u,a,1 u,a,2", "u,a", "item 'a' twice in the list of user 'u'"),
        ("x,a,1", "u,a", "No user id of lists.csv"),
        ("u,sku-a,1", "u,a", "No item id of lists.csv"),
    ],
)
def test_bad_lists_are_refused(adaptdiv, tmp_path, lists, test, said):
    done = adaptdiv(*write_lists(tmp_path, lists, test))
    assert (done.status, done.out) == (2, "")
    assert said in done.err


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("split.method=time", "needs a time column"),
        ("split.method=file", "split.test_path"),
        ("evaluate.models=['alz']", "'alz'"),
        ("evaluate.grids.als.alpha=[-1]", "evaluate.grids.als"),
        ("tune.diversity=variety", "choose among ild"),
    ],
)
def test_bad_settings_are_refused_before_reading(adaptdiv, tmp_path, setting, said):
    config = write_config(tmp_path, {"interactions": {"path": "absent.csv"}})
    done = adaptdiv("evaluate", config, "--set", setting)
    assert done.status == 2
    assert said in done.err


def timed_log(rows, **split):
    frame = pd.DataFrame(rows, columns=["user", "item", "time", "click"])
    config = {"interactions": {"time": "time", "value": "click"}, "split": split}
    return Job.of(None, config, {"interactions": frame})


def test_a_global_cut_is_one_instant_among_users_with_a_click():
    times = [1, 2, 3, 4, 5_000, 5_001, 5_002, 5_002, 5_002, 9_000]
    rows = [("u", f"i{n}", time, 1) for n, time in enumerate(times)] + [("v", "i0", 0, 0)] * 20
    with timed_log(rows, method="time", users="positive") as job:
        dataset = read_split(job, keep_log=True)
        assert (dataset.cut.instant, dataset.sizes) == (5_002, (6, 4, 1))
        assert dataset.for_validation(keep_log=False).sizes == (4, 2, 1)


DAY, START = 86_400, 20_000 * 86_400


@pytest.mark.parametrize(
    ("a_day", "start", "split", "method", "days"),
    [
        (500, START, {}, "time", 1),
        (130, START, {}, "time", 4),
        (30, START, {}, "time", 4),  # nearly a fifth of the log, and the most that return
        (30, START, {"test_days": 3}, "time", 3),
        (10, START, {}, "user_time", None),
        (500, 0, {}, "user_time", None),
    ],
)
def test_the_default_split_is_in_time_where_enough_users_return(a_day, start, split, method, days):
    """Every user has a row at the start, and one on one of 20 days. A stray row is years later."""
    firsts = [(f"u{n}", "a", start, 1) for n in range(20 * a_day)]
    returns = [(f"u{n}", "b", start + (n % 20 + 1) * DAY - 1, 1) for n in range(20 * a_day)]
    stray = [("u19", "c", start + 900 * DAY, 1)] * (a_day > 30)
    with timed_log(firsts + returns + stray, **split) as job:
        test = read_split(job, keep_log=True)
        assert (test.cut.method, test.cut.days) == (method, days)
        if days:
            assert test.cut.instant == start + (20 - days) * DAY
            assert test.sizes.tested_users == days * a_day
            assert test.for_validation(False).cut.instant == test.cut.instant - days * DAY


def test_tied_times_are_split_alike_in_any_order_of_rows():
    rows, learnt = [(f"u{n % 7}", f"i{n % 10}", n % 2, 1) for n in range(70)], []
    for step in (1, -1):
        with timed_log(rows[::step]) as job:
            dataset = read_split(job, keep_log=False)
            assert dataset.sizes == (49, 21, 7)
            learnt.append(dataset.counts.seen.tolist())
    assert learnt[0] == learnt[1]


@pytest.mark.parametrize(
    ("rows", "said"), [(b"", "no rows to use"), (b"ann,a,soon\n", "The time must be")]
)
def test_a_bad_log_is_refused_before_it_is_split(tmp_path, rows, said):
    (tmp_path / "log.csv").write_bytes(b"user,item,at\n" + rows)
    config = {
        "interactions": {"path": str(tmp_path / "log.csv"), "time": "at"},
        "rerank": {"method": "none"},
        "output": {"path": str(tmp_path / "out")},
    }
    with pytest.raises(InputError, match=said):
        evaluate(None, config)


def test_a_split_with_nothing_to_learn_from_is_refused():
    with timed_log([("u", "a", 1, 1)]) as job, pytest.raises(InputError, match="0 rows"):
        read_split(job, keep_log=False)


def test_pandors_protocol_compares_models_chosen_on_validation(tmp_path):
    log = write_shop(tmp_path)["interactions"]["path"]
    overrides = [
        f"interactions.path={log}",
        f"output.path={tmp_path}/out",
        "evaluate.models=['random', 'als']",
        "evaluate.grids={als={iterations=[1], half_life_items=[0, 0.1]}}",
        "candidates.among=history",
    ]
    config = load_config(Path(__file__).parents[1] / "conf/pandor-protocol.toml", overrides)
    evaluation = evaluate(None, config)
    assert list(evaluation.metrics) == ["random", "als"]
    assert {"map_hits@1", "map@5", "eild"} < set(evaluation.metrics["als"]["candidates"])
    als = evaluation.record["models"]["als"]
    best = max(als["validation"], key=lambda row: 1 / (1 / row["map_hits"] + 1 / row["eild"]))
    assert als["chosen"] == {"iterations": 1, "half_life_items": best["half_life_items"]}
    assert "random candidates" in evaluation.record["results"]["als candidates"]["against"]
    assert "click-through rate" in Path(evaluation.folder, "report.html").read_text()


def test_lists_are_measured_within_the_exposure_cap(tmp_path):
    found = evaluate(None, write_shop(tmp_path, exposure={"max_share": 0.15})).record["results"]
    after, uncapped = (found[name]["metrics"]["max_share"] for name in ("reranked", "popular"))
    assert after <= 0.165 < uncapped


@pytest.mark.parametrize("source", ["other attributes", "features", "embedding"])
def test_a_cap_on_a_clustered_attribute_counts_clusters(tmp_path, source):
    """With two clusters and one item of each allowed, no list can be longer than 2."""
    brands = sorted(set(shop_tables()[1]["brand"].to_pylist()))
    features = pd.DataFrame({"value": brands, "feature": [len(name) % 2 for name in brands]})
    features.to_csv(tmp_path / "features.csv", index=False)
    brand = {
        "other attributes": {"column": "brand"},
        "features": {"column": "brand", "features": {"path": str(tmp_path / "features.csv")}},
        "embedding": {"embedding": True},
    }[source]
    config = write_shop(
        tmp_path,
        attributes={"brand": brand | {"clusters": 2}},
        rules={"max_per_value": {"brand": 1}},
        candidates={"model": "popularity"},
    )
    if source == "embedding":  # an item that nobody met has no vector, and so no cluster
        config["attributes"] = {"brand": config["attributes"]["brand"]}
        del config["items"]
    with recommend(None, config) as result:
        lists = result.lists
    assert set(lists.groupby("user").size()) == {2}
    if source == "features":
        brand_of = shop_tables()[1].to_pandas().set_index("offerId")["brand"]
        odd = lists["item"].map(brand_of).str.len() % 2
        assert set(odd.groupby(lists["user"]).sum()) == {1}


def test_every_models_limits_are_checked_before_any_training(adaptdiv, tmp_path):
    config = write_shop(tmp_path, evaluate={"models": ["popularity", "bpr"]})
    config["evaluate"]["grids"] = {"bpr": {"factors": [8, 512]}}
    ids = pd.DataFrame({"offerId": range(700_000)})
    pd.concat([shop_tables()[1].to_pandas(), ids]).to_csv(tmp_path / "offers.csv", index=False)
    done = adaptdiv("evaluate", write_config(tmp_path, config))
    assert done.status == 2
    assert "past the limit" in done.err
    assert "train: " not in done.err
