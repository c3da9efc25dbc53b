"""An output folder over many nights, against a plain account of what users were served."""

import json
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from adaptdiv_spark import GateError, InputError, api, load_config
from tests.shop import latest_run, published, write_config

USERS = [f"u{n}" for n in range(16)]
DESIGNS = [
    {"control": {"share": 0.5, "fatigue": {"runs": 0}}, "tired": {"share": 0.5}},
    {"control": {"share": 0.2, "fatigue": {"runs": 0}}, "tired": {"share": 0.8}},
    {"control": {"share": 0.5}, "tired": {"share": 0.5, "fatigue": {"runs": 0}}},
]


def shop_in(folder, **sections):
    """Users have one row each, before the first night. So they ignore all that they are shown."""
    log = pd.DataFrame({"user": USERS, "item": "old", "time": "2023-12-01 12:00"})
    stock = pd.DataFrame({"user": "others", "item": range(9), "time": "2023-12-01 12:00"})
    pd.concat([log, stock]).to_csv(folder / "log.csv", index=False)
    pd.DataFrame({"user": USERS}).to_csv(folder / "users.csv", index=False)
    return {
        "interactions": {"path": str(folder / "log.csv"), "time": "time"},
        "users": {"path": str(folder / "users.csv")},
        "candidates": {"model": "popularity"},
        "rerank": {"method": "none", "count": 2},
        "output": {"path": str(folder / "out")},
    } | sections


def on(day, config, *keys):
    return load_config(config, [f"interactions.as_of=2024-01-{day:02}T03:00:00Z", *keys])


@dataclass(eq=False)
class Publication:
    id: str
    day: int
    experiment: str | None
    lists: pd.DataFrame
    model: int
    """Models are numbered in the order of their training."""
    trained: bool
    before: list["Publication"]


@dataclass
class Account:
    """What should be true, kept in plain lists."""

    live: list[Publication] = field(default_factory=list)
    saved_models: list[int] = field(default_factory=list)
    trained_at: dict[int, str] = field(default_factory=dict)
    designs: dict[str, int] = field(default_factory=dict)
    arms: dict[tuple[str, str], str] = field(default_factory=dict)

    def served(self, before_day=99):
        nights = []
        for run in (run for run in self.live if run.day < before_day):
            if not nights or run.day > nights[-1].day:
                nights.append(run)
            elif run.day == nights[-1].day:
                nights[-1] = run
            else:
                same = (run.day, run.experiment)
                nights = [run if (old.day, old.experiment) == same else old for old in nights]
        return nights


def stamp(model_folder):
    return json.loads(Path(model_folder, "model.json").read_text())["trained_at"]


def live_through(adaptdiv, folder, seed, steps):
    chance, account, out, seen = random.Random(seed), Account(), folder / "out", Counter()
    today, experiment, design, keep = 5, "a", 0, None

    def is_kept(run):
        return (out / "runs" / run.id).exists()

    def publish(command, day):
        """Returns whether it was published."""
        config = shop_in(folder, fatigue={"runs": 2, "max_shown": 1, "penalty": 0})
        config["output"] |= {"keep_runs": keep} if keep else {}
        config |= (
            {"experiment": {"name": experiment, "arms": DESIGNS[design]}} if experiment else {}
        )
        kept = [run for run in account.live if is_kept(run)]
        shown = [run for run in account.served(day)[-2:] if is_kept(run)]
        models = account.saved_models + [run.model for run in kept]
        arguments = (write_config(folder, config), "--as-of", f"2024-01-{day:02}")
        status = adaptdiv(command, *arguments).status
        has_changed = account.designs.get(experiment, design) != design
        assert status == (2 if has_changed or (command == "recommend" and not models) else 0)
        if status:
            return False

        lists, trains = published(out), command == "run"
        model = len(account.trained_at) if trains else max(models)
        used = stamp(latest_run(out) / "model")
        assert account.trained_at.setdefault(model, used) == used
        for user, own in lists.groupby("user"):
            arm = own["arm"].iloc[0] if experiment else None
            assert account.arms.setdefault((experiment, user), arm) == arm
            is_tired = not arm or "fatigue" not in DESIGNS[design][arm]
            barred = {
                item
                for run in shown * is_tired
                for item in run.lists["item"][run.lists["user"] == user]
            }
            assert list(own["item"]) == [item for item in "012345678" if item not in barred][:2]
        account.designs |= {experiment: design} if experiment else {}
        run = Publication(latest_run(out).name, day, experiment, lists, model, trains, account.live)
        account.live = [*account.live, run]

        if keep:  # nothing that is needed goes, and nothing else stays beyond `keep`
            needed = account.live[-keep:] + account.served()[-2:] + shown
            needed += [one for one in account.live if one.experiment]
            assert all(is_kept(one) for one in needed if one in (*kept, run))
            assert len(list(out.glob("runs/*"))) <= len({one.id for one in needed}) + 2 * keep
        return True

    for _ in range(steps):
        step = chance.choice(
            ["night"] * 4
            + ["retry", "backfill", "rollback", "train", "config", "config", "readout"]
        )
        command, config = chance.choice(["run", "recommend"]), shop_in(folder)
        if step in ("night", "retry", "backfill"):
            today += step == "night"
            day = chance.randint(1, today - 1) if step == "backfill" else today
            if not publish(command, day):
                step, design = "refused", account.designs.get(experiment, design)
        elif step == "train":
            assert adaptdiv("train", write_config(folder, config)).status == 0
            account.saved_models.append(len(account.trained_at))
            account.trained_at[len(account.trained_at)] = stamp(max(out.glob("models/*")))
        elif step == "rollback":
            can = len(account.live) > 1 and is_kept(account.live[-2])
            assert adaptdiv("rollback", write_config(folder, config)).status == (0 if can else 2)
            account.live = account.live[-1].before if can else account.live
        elif step == "config":
            experiment, keep = chance.choice(["a", "b", None]), chance.choice([None, 1, 2])
            design = chance.randrange(len(DESIGNS))
        elif nights := [run for run in account.served() if run.experiment == "a"]:
            log = pd.read_csv(folder / "log.csv")
            firsts = [run.lists[run.lists["rank"] == 1] for run in nights]
            times = [f"2024-01-{run.day:02} 12:00" for run in nights]
            log = pd.concat([log, *(a.assign(time=b) for a, b in zip(firsts, times, strict=True))])
            config["experiment"] = {"name": "a", "arms": DESIGNS[account.designs["a"]]}
            found = api.readout(None, config, interactions=log[["user", "item", "time"]])
            assert found.record["runs"] == [run.id for run in nights]
            assert found.record["began"][:10] == times[0][:10]
            for name, arm in found.arms.items():
                assert arm["users"] == sum(account.arms["a", user] == name for user in USERS)
                assert arm["metrics"]["recommended_share"] == 1
                assert arm["metrics"]["positive_rows"] == len(nights)
        seen[step] += 1
        assert not account.live or latest_run(out).name == account.live[-1].id
    return seen


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 7))]
)
def test_the_life_of_an_output_folder(adaptdiv, tmp_path, seed):
    assert len(live_through(adaptdiv, tmp_path, seed, steps=36)) >= 6


def test_the_newest_model_goes_by_its_own_record_and_not_by_its_folder(adaptdiv, tmp_path):
    config, models = write_config(tmp_path, shop_in(tmp_path)), tmp_path / "out" / "models"
    adaptdiv("train", config)
    old = next(models.iterdir())
    adaptdiv("train", config)
    shutil.copytree(old, models / "backup")
    new = max(models.glob("2*")).rename(models / "1")
    assert adaptdiv("recommend", config, "--model", old).status == 0
    assert adaptdiv("recommend", config).status == 0
    assert stamp(latest_run(tmp_path / "out") / "model") == stamp(new) != stamp(old)


@pytest.mark.parametrize(
    ("key", "is_refused"),
    [
        ("experiment.arms.tired.fatigue.penalty=0.5", True),
        ("fatigue.runs=1", True),
        ("rules.blocked.path={folder}/log.csv", False),
        ("rerank.count=3", False),
    ],
)
def test_what_arms_are_compared_on_is_fixed_and_the_rest_may_change(tmp_path, key, is_refused):
    config = shop_in(tmp_path, fatigue={"runs": 2}, experiment={"name": "a", "arms": DESIGNS[0]})
    api.run(None, config)
    changed = load_config(config, [key.format(folder=tmp_path)])
    if is_refused:
        with pytest.raises(InputError, match=f"{key.partition('=')[0]} was .*experiment.name"):
            api.run(None, changed)
        changed = load_config(changed, ["experiment.name=b"])
    assert api.run(None, changed).record["previous"]


def test_off_is_off_where_showings_come_from_a_table(session, tmp_path):
    config = shop_in(
        tmp_path, fatigue={"max_shown": 1}, experiment={"name": "a", "arms": DESIGNS[0]}
    )
    shown = pd.DataFrame({"user": USERS, "item": "0"})
    lists = pd.read_parquet(api.run(session, config, shown=shown).lists)
    assert lists.groupby("arm")["item"].agg(set).to_dict() == {
        "control": {"0", "1"},
        "tired": {"1", "2"},
    }


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_a_date_alone_answers_that_days_showings_and_counts_for_its_list(session, tmp_path, zone):
    experiment = {"name": "a", "arms": {"a": {"share": 0.5}, "b": {"share": 0.5}}}
    config = shop_in(tmp_path, fatigue={"runs": 1, "max_shown": 1}, experiment=experiment)
    config["interactions"]["time_zone"], config["candidates"]["exclude"] = zone, "none"
    log = pd.read_csv(tmp_path / "log.csv").assign(time="2023-12-01")
    for day in (1, 2):
        lists = pd.read_parquet(api.run(None, on(day, config), interactions=log).lists)
        firsts = lists.loc[lists["rank"] == 1, ["user", "item"]]
        log = pd.concat([log, firsts.assign(time=f"2024-01-{day:02}")])
    assert set(lists["item"]) == {"old", "1"}  # "old" was bought, and "0" ignored
    for arm in api.readout(session, config, interactions=log).arms.values():
        assert (arm["metrics"]["positive_rows"], arm["metrics"]["recommended_share"]) == (2, 1)


def test_a_row_before_the_window_still_answers_a_showing(tmp_path):
    config = shop_in(tmp_path, fatigue={"max_shown": 1, "shown": {"time": "time"}})
    config["candidates"]["exclude"] = "none"
    shown = pd.DataFrame({"user": ["u0", "u1"], "item": "old", "time": "2023-11-01 10:00"})
    log = pd.read_csv(tmp_path / "log.csv")
    log["time"] = np.where(log["user"] == "u0", log["time"], "2024-01-01 10:00")
    found = api.run(
        None, on(2, config, "interactions.window_days=7"), interactions=log, shown=shown
    )
    assert found.record["rules"]["fatigue"]["ignored_pairs"] == 0


def test_a_block_list_that_lost_its_rows_and_a_shelf_that_emptied_are_gated(tmp_path):
    config = shop_in(tmp_path, shelves={"first": {}, "second": {}})
    everything = pd.DataFrame({"user": np.repeat(USERS, 7), "item": list(range(7)) * len(USERS)})
    api.run(None, config, blocked=everything[:10])
    with pytest.raises(GateError, match="rules.blocked has 100.0% fewer rows") as refusal:
        api.run(None, config, blocked=everything[:0])
    advice = str(refusal.value).rpartition("--set ")[2].rstrip(".")
    api.run(None, load_config(config, [advice]), blocked=everything[:0])
    with pytest.raises(GateError, match="100.0% fewer users get the shelf 'second'"):
        api.run(None, config, blocked=everything)
