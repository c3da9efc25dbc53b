"""The main job as its users meet it: commands, files and DataFrames."""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from chispa import assert_df_equality

import adaptdiv_spark as api
from adaptdiv_spark.lists import planning
from adaptdiv_spark.rerank.settings import Rerank
from tests import formulas
from tests.shop import latest_run, published, record_of, shop_tables, write_config, write_shop

ROOT = Path(__file__).parents[1]


def test_run_publishes_lists_profiles_model_and_record(session, adaptdiv, tmp_path):
    done = adaptdiv("run", write_config(tmp_path, write_shop(tmp_path, output={"profiles": True})))
    assert done.status == 0
    run, lists, record = latest_run("out"), published("out"), record_of("out")
    assert all(
        word in done.out for word in ("Served 300 users", "(ild)", "(gini_equity)", run.name)
    )
    assert (run / "model" / "model.json").exists()

    log, catalogue = (table.to_pandas() for table in shop_tables())
    clicked = log[log["wasClicked"]].groupby("userId")["offerId"].agg(set)
    assert list(lists.columns) == ["user", "item", "rank", "score", "source"]
    assert set(lists["user"]) == set(log["userId"])
    assert (lists["score"].isna() == (lists["source"] == "popular")).all()
    for user, rows in lists.groupby("user"):
        assert rows["rank"].tolist() == list(range(1, 11))
        assert len(set(rows["item"]) - clicked.get(user, set())) == 10
        assert set(rows["source"]) == {"model" if user in clicked else "popular"}

    sets = [
        catalogue[name].str.split("|").map(set).tolist()
        for name in ("category", "brand", "keywords")
    ]
    number = {offer: place for place, offer in enumerate(catalogue["offerId"])}
    sims = [formulas.similarities(attribute) for attribute in sets]
    ild = lists.groupby("user")["item"].agg(lambda items: formulas.ild(items.map(number), sims))
    diversity = record["diversity"]
    assert diversity["reranked"]["ild"] == pytest.approx(ild.mean())
    assert diversity["reranked"]["ild"] > diversity["candidates"]["ild"]
    assert diversity["reranked"]["coverage"] == lists["item"].nunique() / len(catalogue)

    brand = published("out", "profiles").query("attribute == 'brand'")
    profiles = [[number[offer] for offer in clicked.get(user, [])] for user in brand["user"]]
    assert brand["length"].tolist() == [len(profile) for profile in profiles]
    assert brand["entropy"].tolist() == pytest.approx(
        [formulas.entropy(sets[1], p) for p in profiles]
    )
    assert brand["weight"].tolist() == pytest.approx(
        formulas.user_weights(sets[1], profiles, Rerank())
    )
    assert record["quadrants"]["brand"] == brand["quadrant"].value_counts().sort_index().tolist()
    assert record["medians"]["length"] == brand.query("length >= 5")["length"].median()


def test_train_then_recommend_equals_run_and_serves_a_new_user(session, adaptdiv, tmp_path):
    config = write_config(tmp_path, write_shop(tmp_path))
    assert adaptdiv("train", config).status == 0
    assert not Path("out/LATEST").exists()
    assert adaptdiv("recommend", config).status == 0
    assert adaptdiv("run", config, "--set", "output.path=whole").status == 0
    pd.testing.assert_frame_equal(published("out"), published("whole"))

    offer = shop_tables()[1]["offerId"][0]
    with Path("log.csv").open("a") as log:
        log.write(f"1,newcomer,1,{offer},true\n1,newcomer,1,unheard-of,true\n")
    assert adaptdiv("recommend", config, "--model", next(Path("out/models").iterdir())).status == 0
    assert published("out").query("user == 'newcomer'")["source"].tolist() == ["model"] * 10
    assert record_of("out")["items"]["outside_catalogue"] == 1


def test_dataframes_in_any_partitioning_give_the_lists_of_the_files(spark, tmp_path):
    config = write_shop(tmp_path)
    api.run(spark, config)
    expected = spark.read.parquet(str(latest_run(tmp_path / "out") / "recommendations"))
    log, catalogue = (spark.createDataFrame(table.to_pandas()) for table in shop_tables())
    for partitions in (1, 4):
        with api.recommend(
            spark, config, interactions=log.repartition(partitions), items=catalogue
        ) as result:
            assert_df_equality(result.lists, expected, ignore_row_order=True)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("rerank.relevance_weight=2", ["rerank.relevance_weight", "1"]),
        ("interactions.user=customer", ["log.csv", "'customer'", "'userId'", "interactions.user"]),
        ("attributes.brand.column=maker", ["offers.csv", "'maker'", "attributes.brand.column"]),
        ("attributes.brand.pattern=zzz", ["offers.csv", "attributes.brand", "0 values"]),
        ("attributes.brand.bucket=10", ["offers.csv", "no number"]),
        ("interactions.path=nowhere.csv", ["nowhere.csv", "does not exist"]),
        ("interactions.path=header.csv", ["header.csv", "no rows"]),
        ("interactions.path=empty.csv", ["empty.csv", "is empty"]),
        ("interactions.value=offerViewId", ["not a flag", "positive_from", "value_scale"]),
        ("interactions.positive_from=2", ["nothing to learn"]),
        ("interactions.query=SELECT nope FROM source", ["interactions.query", "nope"]),
        ("items.item=title", ["No item id of", "log.csv", "offers.csv", "Brand"]),
        ("rules.eligible=colour = 'red'", ["rules.eligible", "colour"]),
        ("rules.eligible=brand = 'none'", ["No item", "rules.eligible"]),
        ("exposure.max_share=0.01", ["cannot be met", "0.0417"]),
    ],
)
def test_bad_input_is_refused_before_training(spark, adaptdiv, tmp_path, override, words):
    config = write_config(tmp_path, write_shop(tmp_path))
    Path("header.csv").write_text("utcDate,userId,offerId,wasClicked\n")
    Path("empty.csv").touch()
    refused = adaptdiv("run", config, "--set", override)
    assert refused.status == 2
    assert [word for word in words if word not in refused.err] == []
    assert "Traceback" not in refused.err
    assert "train:" not in refused.err
    assert [path for path in Path("out").rglob("*") if path.is_file()] == []


def test_rules_and_the_exposure_cap_hold_together(adaptdiv, tmp_path):
    log, catalogue = (table.to_pandas() for table in shop_tables())
    rules = {
        "max_per_value": {"category": 1},
        "eligible": "in_stock AND price < 90",
        "blocked": {"path": "blocked.csv"},
    }
    config = write_shop(tmp_path, rules=rules, exposure={"max_share": 0.15})
    catalogue["in_stock"] = ["no" if row % 5 == 0 else "yes" for row in catalogue.index]
    catalogue["price"] = catalogue.index % 100 + 0.5
    catalogue.to_csv("offers.csv", index=False)
    blocked = pd.merge(log["userId"].drop_duplicates(), catalogue["offerId"][:9], how="cross")
    blocked.set_axis(["user", "item"], axis=1).to_csv("blocked.csv", index=False)

    assert adaptdiv("run", write_config(tmp_path, config)).status == 0
    lists = published("out").merge(catalogue, left_on="item", right_on="offerId")
    assert len(lists) == 3000
    assert not lists.duplicated(["user", "category"]).any()
    assert ((lists["in_stock"] == "yes") & (lists["price"] < 90)).all()
    assert not lists["item"].isin(blocked["offerId"]).any()
    assert lists["item"].value_counts().max() <= 1.1 * 0.15 * 300

    user = lists.query("source == 'model'")["user"].iloc[0]
    explained = adaptdiv("explain", "config.toml", "--user", user)
    assert explained.status == 0
    places = [
        explained.out.rindex(title + " ")
        for title in lists[lists["user"] == user].sort_values("rank")["title"]
    ]
    assert places == sorted(places)


def test_explain_agrees_with_the_published_list_or_says_why_not(session, tmp_path):
    config = write_shop(tmp_path, rerank={"method": "xquad"}, output={"profiles": True})
    api.run(session, config)
    profiles = published(tmp_path / "out", "profiles").dropna()
    user = profiles["user"].iloc[0]
    # The run's own settings count, not today's.
    found = api.explain(session, config | {"rerank": {"method": "dpp"}}, user)
    lists = published(tmp_path / "out").query("user == @user")
    assert [pick.item for pick in found.picks] == lists["item"].tolist()
    weights = profiles.query("user == @user").set_index("attribute")["weight"].to_dict()
    assert {taste.attribute: taste.weight for taste in found.tastes} == weights
    by_score = sorted(found.picks, key=lambda pick: -pick.relevance)
    assert [pick.rank_before for pick in by_score] == sorted(
        pick.rank_before for pick in found.picks
    )

    with pytest.raises(api.InputError, match="no list for user 'nobody'"):
        api.explain(session, config, "nobody")
    with (tmp_path / "log.csv").open("a") as log:
        log.write(f"1,{user},1,{lists['item'].iloc[0]},true\n")
    with pytest.raises(api.InputError, match="has changed since"):
        api.explain(session, config, user)


def test_a_log_alone_gets_diverse_lists(adaptdiv, tmp_path):
    log = write_shop(tmp_path)["interactions"]
    assert adaptdiv("run", write_config(tmp_path, {"interactions": log})).status == 0
    diversity = record_of("out")["diversity"]
    assert diversity["reranked"]["ild"] > diversity["candidates"]["ild"]


def test_the_demo_runs_and_spares_a_folder_that_is_not_its_own(adaptdiv):
    shown = adaptdiv("demo")
    assert shown.status == 0
    Path("mine").mkdir()
    Path("mine/log.csv").write_text("precious")
    assert adaptdiv("demo", "--folder", "mine").status == 2
    assert Path("mine/log.csv").read_text() == "precious"


def test_movielens_small_runs_from_its_example_config(adaptdiv, real_data):
    Path("data").mkdir()
    Path("data/ml-latest-small").symlink_to(real_data("ml-latest-small"))
    assert adaptdiv("run", ROOT / "conf/movielens-small.toml").status == 0
    lists = pq.read_table(latest_run("out/movielens-small") / "recommendations").to_pandas()
    ratings = pd.read_csv("data/ml-latest-small/ratings.csv", dtype=str)
    assert len(lists) == 10 * ratings["userId"].nunique()
    assert lists.merge(ratings, left_on=["user", "item"], right_on=["userId", "movieId"]).empty


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "adaptdiv_spark", *map(str, arguments)],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["run", "absent.toml"], 2)])
def test_help_and_a_config_error_do_not_import_spark(arguments, status):
    done = command(*arguments)
    assert done.returncode == status
    assert "pyspark" not in done.stderr


def test_a_missing_java_says_how_to_install_it(tmp_path):
    done = command(
        "run",
        write_config(tmp_path, write_shop(tmp_path)),
        "--set",
        "engine=spark",
        PATH=str(tmp_path),
    )
    assert done.returncode == 1
    assert "apt install" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_run_of_format_1_is_explained(adaptdiv, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path, dirs_exist_ok=True)
    user, items = next(iter(published("published").groupby("user")["item"]))
    assert [pick.item for pick in api.explain(None, "config.toml", user).picks] == items.tolist()


def test_long_lists_are_made_in_turns_and_kept_small(tmp_path, monkeypatch):
    # A matrix product rounds by its shape, which would swap near-ties. The graph uses none.
    config = write_shop(tmp_path, candidates={"model": "graph", "count": 100}, rerank={"count": 60})
    with api.recommend(None, config) as result:
        at_once, figures = result.lists, result.summary["diversity"]["reranked"]
    monkeypatch.setattr(planning, "PLACES_AT_ONCE", 5_000)
    with api.recommend(None, config) as result:
        pd.testing.assert_frame_equal(result.lists, at_once, atol=1e-5)
        assert result.summary["diversity"]["reranked"] == pytest.approx(figures)
        held = result.blocks.sum(lambda block, _: sum(a.nbytes for a in block.lists[1:4]), None)
    assert held == 7 * len(at_once)
