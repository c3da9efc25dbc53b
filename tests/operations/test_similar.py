from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import sparse

from adaptdiv_spark import GateError, InputError, api, load_config, rollback, similar
from adaptdiv_spark.candidates import lookalikes
from adaptdiv_spark.items.attributes import Attribute, lay_out
from adaptdiv_spark.users.rows import Rows
from tests.operations.test_export import read
from tests.shop import latest_run, write_config, write_shop

PLAIN = {"rerank": {"method": "none", "novelty_weight": 0}}


def lists_of(run):
    rows = pq.read_table(run.lists).to_pandas().sort_values(["item", "rank"])
    return rows.groupby("item")["similar"].agg(list).to_dict()


def write_clubs(folder, **sections):
    """Items 0 to 39 are in four clubs, by their last digits, and a user keeps to one club. Their
    shelf cuts across the clubs. Items 40 to 43 have no history. Users' ids are items' too."""
    chance = np.random.default_rng(0)
    pairs = [(u, 4 * n + u % 4) for u in range(200) for n in chance.choice(10, 5, replace=False)]
    (folder / "log.csv").write_text("user,item\n" + "".join(f"{u + 1},{i}\n" for u, i in pairs))
    items = (f"{i},s{i // 8 % 5},b{i % 3},{int(i != 4)},{int(i == 7)}\n" for i in range(44))
    (folder / "items.csv").write_text("item,shelf,brand,in_stock,margin\n" + "".join(items))
    config = {
        "interactions": {"path": str(folder / "log.csv")},
        "items": {"path": str(folder / "items.csv")},
        "attributes": {"shelf": {"column": "shelf", "importance": 2}, "brand": {"column": "brand"}},
        "rerank": {"count": 4},
        "output": {"path": str(folder / "out")},
    }
    return config | {name: config.get(name, {}) | keys for name, keys in sections.items()}


@pytest.mark.parametrize(
    "candidates", [{}, {"model": "bpr", "bpr": {"factors": 4, "epochs": 200}}], ids=["blend", "bpr"]
)
def test_items_are_similar_by_their_users_or_else_by_their_attributes(tmp_path, candidates):
    lists = lists_of(similar(None, write_clubs(tmp_path, candidates=candidates, **PLAIN)))

    assert set(lists) == set(map(str, range(44)))
    for item, others in lists.items():
        own, others = int(item), set(map(int, others))
        assert len(others - {own}) == 4
        if own < 40:
            assert {other % 4 for other in others} == {own % 4}
        else:
            assert {other // 8 % 5 for other in others} == {0}


def test_the_rules_on_items_hold_and_those_on_users_do_not(session, tmp_path):
    (tmp_path / "users.csv").write_text("user,item,shelf\n1,7,s1\n")
    rules = {
        "eligible": "in_stock = 1",
        "max_per_value": {"shelf": 1},
        "reserve": [{"where": "item = '9'", "ranks": [2]}],
        "blocked": {"path": str(tmp_path / "users.csv")},
        "match": {"shelf": "shelf"},
    }
    others = {
        "users": {"path": str(tmp_path / "users.csv")},
        "fatigue": {"runs": 1},
        "shelves": {"again": {"candidates": {"among": "history"}}, "new": {}},
        "experiment": {"name": "e", "arms": {"a": {"share": 0.5}, "b": {"share": 0.5}}},
    }
    config = write_clubs(tmp_path, rules=rules, **others)

    run = similar(session, config)

    assert pq.read_table(run.lists).column_names == ["item", "similar", "rank", "score"]
    lists = lists_of(run)
    assert len(lists) == 44
    for item, others in lists.items():
        assert not {item, "4"} & set(others)
        assert len({int(other) // 8 % 5 for other in others}) == 4
        assert others[1] == "9" or item == "9"
    assert lists == lists_of(similar(None, config))


def test_a_boost_lifts_an_item_and_a_cap_holds_it_down(tmp_path):
    def shown(**sections):
        config = write_clubs(tmp_path, candidates={"model": "als"}, **sections)
        return Counter(item for one in lists_of(similar(None, config)).values() for item in one)

    boost = {"boost": "0.9 * margin"}
    assert shown()["7"] < 9 <= shown(rules=boost)["7"] < 16  # its club has 9 others
    assert shown(rules=boost, exposure={"max_share": 1})["7"] > 16
    assert max(shown(rules=boost, exposure={"max_share": 0.3}).values()) <= 14


def test_similar_items_are_published_apart_and_as_safely(adaptdiv, publish_to, tmp_path):
    users = publish_to(tmp_path / "out")
    config = write_shop(tmp_path, output={"keep_runs": 2})
    path, out = write_config(tmp_path, config), tmp_path / "out" / "similar"
    assert adaptdiv("similar", path, "--model", f"{users.folder}/model").status == 0
    first, second = similar(None, config), similar(None, config)

    assert (second.record["list_change"], second.record["notes"]) == (0, [])
    assert {run.name for run in out.glob("runs/*")} == {first.id, second.id}
    with pytest.raises(GateError, match="fewer items are eligible"):
        similar(None, config | {"rules": {"eligible": "category = 'Drone'"}})
    assert rollback(None, config, similar=True).id == latest_run(out).name == first.id
    assert latest_run(tmp_path / "out") == Path(users.folder)
    api.export(None, config, tmp_path / "similar.jsonl", similar=True)
    rows = read(tmp_path / "similar.jsonl")
    assert {row["item"]: row["similar"] for row in rows} == lists_of(first)


@pytest.mark.parametrize("rerank", [{}, {"relevance_weight": 0.2}, {"count": 12}])
def test_a_best_seller_that_was_never_bought_with_an_item_stays_out(tmp_path, rerank):
    config = write_clubs(tmp_path, rerank=rerank)
    with (tmp_path / "log.csv").open("a") as log:
        log.writelines(f"{user + 1},41\n" for user in range(200) if user % 4)
    lists = lists_of(similar(None, config))
    for item in range(8, 40, 4):  # of the one club that never buys it, and on another shelf
        assert "41" not in lists[str(item)]
        assert {int(other) % 4 for other in lists[str(item)][:4]} == {0}


def test_a_half_life_and_a_budget_are_for_users_alone(tmp_path):
    keys = {"candidates": {"half_life_days": 10}, "rerank": {"max_loss": 0.1}}
    lists = lists_of(similar(None, write_shop(tmp_path, **keys)))
    assert lists == lists_of(similar(None, write_shop(tmp_path)))


def test_sizes_of_one_product_are_one_item(tmp_path):
    config = write_clubs(tmp_path, items={"product": "parent"})
    rows = (f"{item},p{item % 20},s{item % 5},b{item % 2}\n" for item in range(44))
    (tmp_path / "items.csv").write_text("item,parent,shelf,brand\n" + "".join(rows))
    lists = lists_of(similar(None, config))
    assert set(lists) == {f"p{number}" for number in range(20)}
    assert all(len(set(others) - {item}) == 4 for item, others in lists.items())


def test_candidates_from_a_file_give_no_similar_items(tmp_path):
    config = write_clubs(tmp_path, candidates={"model": "file", "file": {"path": "a"}})
    with pytest.raises(InputError, match="name a model.* --set candidates.model=blend"):
        similar(None, config)
    assert len(lists_of(similar(None, load_config(config, ["candidates.model=blend"])))) == 44


def test_lookalikes_of_a_common_value_are_its_most_popular_items(monkeypatch):
    monkeypatch.setattr(lookalikes, "MOST_COMPARED", 4)
    attributes = lay_out([Attribute(sparse.csr_matrix(np.ones((30, 1))))], 30, 0)
    index = lookalikes.Lookalikes.of(attributes, np.ones(1), np.arange(30), np.arange(30)[::-1])
    itself = Rows.of_padded(np.array([[28]]))
    pool = lookalikes.LookalikeSource(index, itself).pool(np.arange(1), itself, 10)
    assert pool.items[0, : pool.sizes[0]].tolist() == [29, 27, 26, 25]


@pytest.mark.parametrize("seed", range(3))
def test_lookalikes_against_a_plain_statement(seed):
    chance, items = np.random.default_rng(seed), 60
    holds = [chance.random((items, values)) < 1.5 / values for values in (90, 5)]
    vectors = chance.normal(size=(items, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    attributes = [
        Attribute(sparse.csr_matrix(one * 1.0), own)
        for one, own in zip(holds, (None, vectors), strict=True)
    ]
    popularity, (eligible, allowed) = chance.permutation(items), chance.random((2, items)) < 0.8
    ranked = np.array([item for item in np.argsort(-popularity) if eligible[item]])
    barred = (chance.random((items, items)) < 0.2) | np.eye(items, dtype=bool)
    index = lookalikes.Lookalikes.of(
        lay_out(attributes, items, 0), np.array([3.0, 1.0]), popularity, ranked
    )
    source = lookalikes.LookalikeSource(index, Rows.of_padded(np.arange(items)[:, None]))
    bars, mask = Rows.of_pattern(sparse.csr_matrix(barred)), allowed

    pool = source.pool(np.arange(items), bars, 8, mask)

    def score(a, b):
        jaccard = (holds[0][a] & holds[0][b]).sum() / max((holds[0][a] | holds[0][b]).sum(), 1)
        pair = [jaccard, (1 + vectors[a] @ vectors[b]) / 2]
        known = [one[a].any() and one[b].any() for one in holds]
        pair = np.where(known, pair, index.attributes.mean_similarity)
        return pair @ [0.75, 0.25] + 1e-3 * popularity[b] / popularity.max()

    both = np.hstack(holds)
    for own in range(items):
        offered = eligible & allowed & ~barred[own] & (both & both[own]).any(axis=1)
        best = sorted(np.flatnonzero(offered), key=lambda other: -score(own, other))[:8]
        assert pool.items[own, : pool.sizes[own]].tolist() == best
        assert pool.scores[own, : len(best)] == pytest.approx([score(own, b) for b in best], 1e-5)
