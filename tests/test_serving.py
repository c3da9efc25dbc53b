"""The online `Reranker` against the lists that a run published."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import adaptdiv_spark
from adaptdiv_spark import InputError, Reranker

USERS, ITEMS = 60, 80


def tables():
    """Some users have too few candidates for a list, or none, and items from 70 are new."""
    random = np.random.default_rng(0)

    def pairs(most, among):
        rows = [
            (f"user-{user}", item)
            for user in range(USERS)
            for item in random.permutation(among)[: random.integers(0, most)]
        ]
        return pd.DataFrame(rows, columns=["user", "item"])

    candidates, log = pairs(45, 70), pairs(14, 70)
    candidates["score"] = np.round(random.beta(1, 9, len(candidates)), 3)
    log["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.random(len(log)), "D")
    items = pd.DataFrame({"item": range(ITEMS), "brand": random.choice([*"abcdef"], ITEMS)})
    items["tags"] = ["|".join(random.choice([*"pqrstuvw"], 3)) for _ in range(ITEMS)]
    items["markets"] = random.choice(["DE|FR", "DE", "FR"], ITEMS)
    users = pd.DataFrame({"user": [f"user-{user}" for user in range(USERS)]})
    users["country"] = random.choice(["DE", "fr"], USERS)
    found = {"interactions": log, "candidates": candidates, "items": items, "users": users}
    return found | {"blocked": pairs(6, ITEMS), "shown": pairs(12, 70)}


def published(folder, **sections):
    """The run, and for each user the arguments of `rerank`."""
    given, paths = tables(), {}
    for name, table in given.items():
        table.to_parquet(path := folder / f"{name}.parquet")
        paths[name] = {"path": str(path)}
    config = {
        "interactions": paths["interactions"] | {"time": "time"},
        "items": paths["items"],
        "users": paths["users"] | {"segment": "country"},
        "attributes": {"brand": {"column": "brand"}, "tags": {"column": "tags", "separator": "|"}},
        "candidates": {
            "model": "file",
            "count": 30,
            "file": paths["candidates"] | {"probabilities": True},
        },
        "output": {"path": str(folder / "out")},
    }
    config |= {name: keys(paths) if callable(keys) else keys for name, keys in sections.items()}
    calls = {}
    for user, country in given["users"].itertuples(index=False):
        own = {name: rows[rows["user"] == user] for name, rows in given.items() if name != "items"}
        history = own["interactions"]["item"].tolist()
        calls[user] = {
            "items": own["candidates"]["item"].to_numpy(),
            "scores": own["candidates"]["score"].tolist(),
            "history": history,
            "user": user,
            "columns": {"country": country},
        }
        if "blocked" in config.get("rules", {}):
            calls[user]["blocked"] = own["blocked"]["item"]
        if "fatigue" in config:
            calls[user]["ignored"] = {
                item: 1 for item in own["shown"]["item"] if item not in history
            }
    return adaptdiv_spark.run(None, config), calls


def every_rule(paths):
    return {
        "blocked": paths["blocked"],
        "match": {"country": "markets"},
        "eligible": "item != 3",
        "boost": "CASE WHEN brand = 'a' THEN 0.3 ELSE 0 END",
        "max_per_value": {"brand": 3},
        "reserve": [{"where": "item >= 65", "ranks": [2]}],
    }


SECTIONS = {
    "default": {},
    "cap": {
        "exposure": {"max_share": 0.25},
        "rerank": {"relevance_weight": 0.4, "length_discount": 0.5, "scaling": "minmax"},
        "rules": lambda paths: {"blocked": paths["blocked"], "max_per_value": {"brand": 3}},
    },
    "rules": {"rules": every_rule, "fatigue": lambda paths: {"shown": paths["shown"]}},
    "page": {
        "shelves": {
            "again": {"rerank": {"count": 3, "adaptation": "fuzzy"}},
            "more": {"rerank": {"count": 4}},
        },
        "experiment": {
            "name": "test",
            "arms": {"a": {"share": 0.5}, "b": {"share": 0.5, "rerank": {"method": "dpp"}}},
        },
    },
}


@pytest.mark.parametrize("name", SECTIONS)
def test_every_user_gets_the_published_list(tmp_path, name):
    run, calls = published(tmp_path, **SECTIONS[name])
    reranker, lists = Reranker.load(run.folder), pd.read_parquet(run.lists).sort_values("rank")
    assert lists["user"].nunique() == USERS
    for user, call in calls.items():
        own, earlier = lists[lists["user"] == user], []
        for shelf in SECTIONS[name].get("shelves", [""]):
            expected = (own[own["shelf"] == shelf] if shelf else own)["item"].tolist()
            assert reranker.rerank(**call, shelf=shelf, earlier=earlier) == expected
            earlier += expected
    assert b"user-" not in Path(run.folder, "serving.npz").read_bytes()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return published(tmp_path_factory.mktemp("plain"))


def test_threads_do_not_disturb_each_other(plain):
    reranker, calls = Reranker.load(plain[0].folder), list(plain[1].values())
    expected = [reranker.rerank(**call) for call in calls]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda call: reranker.rerank(**call), calls * 5)) == expected * 5


def test_ids_as_text_repeats_and_unknown_items_change_nothing(plain):
    reranker = Reranker.load(plain[0].folder)
    call = max(plain[1].values(), key=lambda call: len(call["items"]))
    items, scores = [str(item) for item in call["items"]], call["scores"]
    odd = {"items": [*items, "unknown", items[0]], "scores": [*scores, 1, 0]}
    assert reranker.rerank(**call | odd) == reranker.rerank(**call)
    with pytest.raises(InputError, match="one finite score for each item"):
        reranker.rerank(items, [np.nan, *scores[1:]], user=call["user"])


def test_a_rule_whose_rows_are_not_passed_is_refused(tmp_path):
    run, calls = published(tmp_path, **SECTIONS["rules"])
    reranker = Reranker.load(run.folder)
    assert reranker.needs.keys() == {"blocked", "ignored", "columns", "user"}
    for name in reranker.needs:
        with pytest.raises(InputError, match=f"needs `{name}`"):
            reranker.rerank(**calls["user-0"] | {name: None})


def test_a_folder_that_is_no_run_or_is_damaged_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no serving.npz"):
        Reranker.load(tmp_path)
    (tmp_path / "serving.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(InputError, match="damaged"):
        Reranker.load(tmp_path)
