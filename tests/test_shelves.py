"""Shelves and arms: tables that are laid over the config."""

import json

import pandas as pd
import pytest

import adaptdiv_spark as adaptdiv
from adaptdiv_spark import InputError, load_config
from tests.shop import latest_run, published, write_shop

MINIMAL = {"interactions": {"path": "log.csv"}}
SHELVES = {
    "again": {"candidates": {"among": "history"}, "rerank": {"count": 3}},
    "new": {"candidates": {"exclude": "all"}, "rules": {"eligible": "category <> 'Laptop'"}},
    "hot": {"candidates": {"model": "popularity"}, "rerank": {"count": 4}},
}


def lists_of(session, config):
    with adaptdiv.recommend(session, config) as result:
        lists = result.lists if session is None else result.lists.toPandas()
    return lists.sort_values(["user", "rank"], ignore_index=True)


def pairs(lists):
    return set(zip(lists["user"], lists["item"].astype(str), strict=True))


@pytest.fixture
def shop(tmp_path):
    return write_shop(tmp_path, exposure={"strength": 0})


def test_each_shelf_is_the_list_of_its_config_with_the_earlier_shelves_blocked(
    session, shop, tmp_path
):
    page, earlier = lists_of(session, shop | {"shelves": SHELVES}), tmp_path / "earlier.csv"
    assert not page.duplicated(["user", "item"]).any()
    for number, (variant, config) in enumerate(
        load_config(shop | {"shelves": SHELVES}).variants.items()
    ):
        page[page["shelf"].isin(list(SHELVES)[:number])].to_csv(earlier, index=False)
        alone = lists_of(
            None, load_config(config, [f"rules.blocked.path={earlier}"] * bool(number))
        )
        own = page[page["shelf"] == variant.shelf].drop(columns="shelf").reset_index(drop=True)
        pd.testing.assert_frame_equal(own, alone)


def test_a_page_is_published_explained_and_summed_up_by_shelf(shop, tmp_path):
    config = shop | {"shelves": SHELVES}
    run = adaptdiv.run(None, config)
    page, log = published(tmp_path / "out"), pd.read_csv(tmp_path / "log.csv")
    met = pairs(log.rename(columns={"userId": "user", "offerId": "item"}))
    assert pairs(page[page["shelf"] == "again"]) <= met
    assert not pairs(page[page["shelf"] == "new"]) & met

    sizes = {name: own["recommendations"] for name, own in run.record["shelves"].items()}
    assert list(sizes.items()) == [(name, (page["shelf"] == name).sum()) for name in SHELVES]
    lengths = page.groupby("user").size()
    assert run.record["users"]["served"] == len(lengths)
    assert run.record["users"]["short"] == (lengths < 17).sum()

    assert run.record["diversity"]["candidates"]["max_share"] <= 1

    folders = sorted(latest_run(tmp_path / "out").glob("model*/model.json"))
    assert {json.loads(file.read_text())["model"] for file in folders} == {"als", "popularity"}
    assert len(folders) == 2

    user = lengths.idxmax()
    picks = adaptdiv.explain(None, config, user).picks
    own = page[page["user"] == user]
    assert {(pick.shelf, pick.rank, pick.item) for pick in picks} == set(
        zip(own["shelf"], own["rank"], own["item"].astype(str), strict=True)
    )


def test_an_arm_serves_a_file_beside_an_arm_with_shelves(session, shop, tmp_path):
    theirs = lists_of(None, shop | {"candidates": {"model": "random"}})
    theirs[["user", "item"]].assign(score=1 / theirs["rank"]).to_csv(tmp_path / "theirs.csv")
    control = {
        "share": 0.5,
        "shelves": {},
        "candidates": {"model": "file", "file": {"path": str(tmp_path / "theirs.csv")}},
        "rerank": {"method": "none"},
    }
    arms = {"control": control, "ours": {"share": 0.5, "shelves": {"hot": False}}}
    config = shop | {"shelves": SHELVES, "experiment": {"name": "e", "arms": arms}}
    by_arm = dict(list(lists_of(session, config).groupby("arm")))
    served = by_arm["control"]
    assert pairs(served) == pairs(theirs[theirs["user"].isin(served["user"])])
    assert set(by_arm["ours"]["shelf"]) == {"again", "new"}
    assert served["user"].nunique() + by_arm["ours"]["user"].nunique() == theirs["user"].nunique()


def test_a_shelf_is_laid_over_its_arm_and_that_over_the_config():
    arm = {"share": 1, "rerank": {"count": 7, "method": "dpp"}}
    arm["shelves"] = {"b": {"rerank": {"novelty_weight": 1}}, "c": {}}
    config = MINIMAL | {
        "rerank": {"count": 5, "relevance_weight": 0.9},
        "shelves": {"b": {"rerank": {"count": 2}}, "a": {}},
        "experiment": {"name": "e", "arms": {"x": arm}},
    }
    found = [
        (*variant, own.rerank.count, own.rerank.method, own.rerank.novelty_weight)
        for variant, own in load_config(config).variants.items()
    ]
    assert found == [("x", "b", 2, "dpp", 1), ("x", "a", 7, "dpp", 0), ("x", "c", 7, "dpp", 0)]


def test_a_shelf_inherits_no_key_that_its_own_overrule():
    shelves = {
        "weighed": {"rerank": {"relevance_weight": 0.5}},
        "other": {"candidates": {"model": "popularity"}},
        "same": {},
    }
    config = load_config(MINIMAL | {"rerank": {"max_loss": 0.1}, "shelves": shelves})
    assert [own.rerank.max_loss for own in config.variants.values()] == [None, None, 0.1]


@pytest.mark.parametrize(
    ("shelves", "message"),
    [
        ({"a": {"rerank": {"cont": 3}}}, "shelves.a.rerank.cont: unknown key"),
        ({"a": {"rerank": {"count": 0}}}, "shelves.a.rerank.count"),
        ({"a": {"output": {}}}, "shelves.a.output"),
        ({"a": {"candidates": {"als": {"factors": 8}}}}, r"shelves.a.*\[candidates.als\] has no"),
        ({"": {}}, "empty name"),
    ],
)
def test_a_mistake_names_its_shelf(shelves, message):
    with pytest.raises(InputError, match=message):
        load_config(MINIMAL | {"shelves": shelves})
