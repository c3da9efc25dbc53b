import json
import shutil
from itertools import combinations
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import pytest

from adaptdiv_spark import InputError, readout, rollback, run
from adaptdiv_spark.experiments import activity
from tests.shop import write_config

DAY = 86_400
START = 1_704_067_200  # 2024-01-01
ARMS = {"control": {"share": 0.5, "rerank": {"method": "none"}}, "varied": {"share": 0.5}}
KINDS = {f"i{n}": f"k{n % 4}" for n in range(40)}


def rows_of(users, counts, first_day, days, random):
    users = np.repeat(users, counts)
    times = START + first_day * DAY + random.integers(0, days * DAY, len(users))
    items, paid = random.choice(list(KINDS), len(users)), random.integers(-4, 9, len(users))
    return pd.DataFrame({"user": users, "item": items, "at": times, "paid": paid})


class Shop:
    """A log that grows between runs. Each run is dated by `as_of`."""

    def __init__(self, folder, users, seed=0):
        self.folder, self.random = folder, np.random.default_rng(seed)
        self.users = np.array([f"u{n}" for n in range(users)])
        self.log = rows_of(self.users, self.random.integers(1, 12, users), -30, 30, self.random)
        catalogue = pd.DataFrame({"item": list(KINDS), "kind": list(KINDS.values())})
        catalogue.to_csv(folder / "items.csv", index=False)
        self.config = {
            "interactions": {"path": str(folder / "log.csv"), "time": "at"},
            "items": {"path": str(folder / "items.csv")},
            "attributes": {"kind": {"column": "kind"}},
            "candidates": {"model": "popularity"},
            "experiment": {"name": f"test-{seed}", "arms": ARMS},
            "output": {"path": str(folder / "out")},
        }

    def add(self, users, counts, day, days=1):
        self.log = pd.concat([self.log, rows_of(users, counts, day, days, self.random)])

    def on(self, day=None, **sections):
        self.log.to_csv(self.folder / "log.csv", index=False)
        as_of = {} if day is None else {"as_of": f"2024-01-{day + 1:02}T00:00:00"}
        return self.config | {"interactions": self.config["interactions"] | as_of} | sections

    def run(self, day, **sections):
        lists = pd.read_parquet(run(None, self.on(day, **sections)).lists)
        return lists.astype({"user": str, "item": str, "arm": str} if "arm" in lists else str)


def stated(log, lists_by_day, arm):
    """An arm's users and figures, one user and one row at a time."""
    lists = {
        (day, user): set(own["item"])
        for day, rows in lists_by_day.items()
        for user, own in rows[rows["arm"] == arm].groupby("user")
    }
    users, hits, varieties, spent = {user for _, user in lists}, [], [], []
    for user in users:
        first = min(day for day in lists_by_day if (day, user) in lists)
        own = log[(log["user"] == user) & (log["at"] >= START + first * DAY)]
        spent.append(own["paid"].sum() / 2)
        for item, at in zip(own["item"], own["at"], strict=True):
            live = max(day for day in lists_by_day if START + day * DAY <= at)
            hits.append(item in lists.get((live, user), ()))
        if pairs := list(combinations(set(own["item"]), 2)):
            varieties.append(mean(KINDS[a] != KINDS[b] for a, b in pairs))
    return len(users), {
        "value": mean(spent),
        "positive_rows": len(hits) / len(users),
        "conversion": np.mean(np.array(spent) > 0),
        "recommended_share": mean(hits),
        "chosen_ild": mean(varieties),
    }


@pytest.mark.parametrize("at_once", [1, 10**6])
def test_the_figures_are_as_stated(session, tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(activity, "_PLACES_A_CORE", at_once)
    shop = Shop(tmp_path, 150)
    shop.config["output"]["keep_runs"] = 1
    lists = {0: shop.run(0)}
    newcomers = np.array([f"new{n}" for n in range(20)])
    shop.add(np.r_[shop.users[:80], newcomers], shop.random.poisson(2, 100), day=0, days=2)
    # From here on, only recent users are served. The others still count, and so do strangers.
    pd.DataFrame({"user": [*shop.users[:60], *newcomers, "stranger1", "stranger2"]}).to_csv(
        tmp_path / "users.csv", index=False
    )
    lists[2] = shop.run(2, users={"path": str(tmp_path / "users.csv")})
    shop.add(np.r_[shop.users[30:100], newcomers], shop.random.poisson(2, 90), day=2, days=2)
    found = readout(session, shop.on(readout={"value": "paid / 2"}))
    for arm in ARMS:
        users, figures = stated(shop.log, lists, arm)
        assert found.arms[arm]["users"] == users
        assert found.arms[arm]["metrics"] == pytest.approx(figures)
    assert sum(arm["users"] for arm in found.arms.values()) == 172

    def users_in(group):
        return sum(arm["groups"][group]["users"] for arm in found.arms.values())

    first = json.loads(Path(tmp_path, "out/runs", found.record["runs"][0], "run.json").read_text())
    assert [users_in(f"kind: quadrant {n}") for n in (1, 2, 3, 4)] == first["quadrants"]["kind"]
    assert users_in("cold") == 22


@pytest.mark.parametrize(
    ("lift", "said"),
    [(1.3, "varied beats control"), (0.7, "control does best"), (1, "No arm clearly beats")],
)
def test_a_planted_effect_is_found(adaptdiv, tmp_path, lift, said):
    shop = Shop(tmp_path, 3_000)
    arms = shop.run(0).groupby("user")["arm"].first()
    rates = shop.random.gamma(1, 1.5, len(arms)) * np.where(arms == "varied", lift, 1)
    shop.add(arms.index, shop.random.poisson(rates), day=0)
    config = write_config(tmp_path, shop.on())
    assert adaptdiv("readout", config).out.startswith(said)
    found = json.loads(adaptdiv("readout", config, "--json").out)["arms"]["varied"]
    test = found["against_control"]["positive_rows"]
    planted = rates[arms == "varied"].mean() - rates[arms == "control"].mean()
    assert test["low"] < planted < test["high"]
    assert test["margin"] < test["detectable"] < 0.25
    assert said in next(tmp_path.glob("out/readouts/*/report.html")).read_text()


def test_neither_a_bot_nor_rows_from_the_future_turn_the_verdict(tmp_path):
    shop = Shop(tmp_path, 400)
    arms = shop.run(0).groupby("user")["arm"].first()
    shop.add(arms.index, shop.random.poisson(np.where(arms == "varied", 1.4, 2)), day=0)
    clean = readout(None, shop.on()).arms["varied"]["against_control"]["positive_rows"]
    shop.add(arms.index[arms == "varied"][:1], 1_500, day=0)
    shop.add(arms.index, 5, day=30_000)
    found = readout(None, shop.on())
    test = found.arms["varied"]["against_control"]["positive_rows"]
    assert test["difference"] == pytest.approx(clean["difference"], abs=0.04)
    assert found.verdict.startswith("control does best")
    assert found.record["until"].startswith("2024-01-01")


def test_the_verdict_rests_on_the_value_and_earlier_spending_narrows_it(tmp_path):
    shop = Shop(tmp_path, 600)
    arms = shop.run(0).groupby("user")["arm"].first()
    shop.add(arms.index, np.where(arms == "varied", 1, 2), day=0)
    wealth = dict(zip(shop.users, shop.random.lognormal(3, 0.5, 600), strict=True))
    is_new, rows = shop.log["at"] >= START, shop.log.groupby("user")["at"].transform("size")
    is_varied = shop.log["user"].map(arms) == "varied"
    own_rows = np.where(is_new, 2 - is_varied, rows - 2 + is_varied)
    shop.log["paid"] = shop.log["user"].map(wealth) / own_rows * (1 + 0.05 * (is_new & is_varied))
    assert readout(None, shop.on()).verdict.startswith("control does best")
    found = readout(None, shop.on(readout={"value": "paid"}))
    assert found.verdict.startswith("varied beats control: paid per user rose by ")
    gain = found.arms["varied"]["against_control"]["value"]["difference"]
    assert gain / found.arms["control"]["estimates"]["value"] == pytest.approx(0.05, abs=0.005)
    with pytest.raises(InputError, match="readout.value, on .*log.csv with the columns"):
        readout(None, shop.on(readout={"value": "price"}))


def test_rows_are_counted_for_the_shelf_that_held_their_item(session, tmp_path):
    shop = Shop(tmp_path, 40)
    arms = {"control": {"share": 0.5, "shelves": {}}, "varied": {"share": 0.5}}
    shelves = {"top": {"rerank": {"count": 1}}, "more": {"rerank": {"count": 3}}}
    shop.config |= {"shelves": shelves, "experiment": {"name": "x", "arms": arms}}
    lists = shop.run(0)
    shop.log = pd.concat([shop.log, lists[["user", "item"]].assign(at=START + 9)])
    found = readout(session, shop.on()).arms
    assert found["varied"]["shelves"] == {"top": 0.25, "more": 0.75}
    assert found["control"]["shelves"] == {"top": 0, "more": 0}
    assert [arm["metrics"]["recommended_share"] for arm in found.values()] == [1, 1]


def test_a_pause_deletes_nothing_and_the_nights_that_are_lacking_are_named(tmp_path):
    shop = Shop(tmp_path, 40)
    shop.config["output"]["keep_runs"] = 1
    for day in range(5):
        shop.run(day, **({"experiment": None} if day in (2, 3) else {}))
        shop.add(shop.users, 1, day)
    assert len(readout(None, shop.on()).record["runs"]) == 3
    shutil.rmtree(min(tmp_path.glob("out/runs/*")))
    found = readout(None, shop.on())
    assert found.record["began"].startswith("2024-01-01")
    assert found.arms["control"]["metrics"]["positive_rows"] == 2
    assert [note.partition("nights ")[2] for note in found.record["notes"]] == [
        "whose runs have been deleted: 2024-01-01.",
        "that did not have the experiment: 2024-01-03, 2024-01-04.",
    ]


def test_only_the_time_of_the_experiment_counts(tmp_path):
    shop = Shop(tmp_path, 40)
    shop.run(0)
    shop.run(1)
    rollback(None, shop.on())
    shop.run(3, experiment=None)
    shop.add(shop.users, 2, day=0, days=3)
    shop.add(shop.users, 5, day=3)
    found = readout(None, shop.on())
    assert (len(found.record["runs"]), found.record["until"][:10]) == (1, "2024-01-04")
    assert [arm["metrics"]["positive_rows"] for arm in found.arms.values()] == [2, 2]
    assert found.verdict.startswith("It is too early to tell.")


def test_an_arm_that_lost_users_is_no_fair_comparison(tmp_path):
    shop = Shop(tmp_path, 400)
    arms = shop.run(0).groupby("user")["arm"].first()
    kept = arms[(arms == "control") | (np.arange(400) < 200)].reset_index()
    kept.to_csv(tmp_path / "users.csv", index=False)
    shop.config["output"]["path"] = str(tmp_path / "other")
    shop.run(0, users={"path": str(tmp_path / "users.csv")})
    shop.add(shop.users, 1, day=0)
    assert readout(None, shop.on()).verdict.startswith("The arms' sizes are off")


def test_what_cannot_be_read_out_is_refused(tmp_path):
    shop = Shop(tmp_path, 40)
    shop.run(0)
    other_shares = {"control": {"share": 0.9}, "varied": {"share": 0.1}}
    for experiment, said in [
        (None, r"Add \[experiment\]"),
        ({"name": "other", "arms": ARMS}, "has the experiment 'other'"),
        ({"name": "test-0", "arms": other_shares}, "other arms or shares"),
        (shop.config["experiment"], "no row from the time of the experiment"),
    ]:
        with pytest.raises(InputError, match=said):
            readout(None, shop.on(experiment=experiment))
