import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from adaptdiv_spark import InputError, api, load_config
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.io.storage import ArrowStorage
from adaptdiv_spark.publishing import runs
from tests.shop import latest_run, published, write_config

ARMS = {"control": {"share": 0.5, "rerank": {"method": "none"}}, "varied": {"share": 0.5}}
USERS = [f"o'<{n}>@example.org" for n in range(12)]


def shop_in(folder, output):
    random = np.random.default_rng(0)
    rows = {"user": np.repeat(USERS, 8), "item": random.integers(0, 30, 96)}
    days = [f"2024-01-{day:02} 12:00" for day in range(1, 9)]
    pd.DataFrame(rows | {"time": days * 12}).to_csv(folder / "log.csv", index=False)
    pd.DataFrame({"item": range(30), "kind": list("abc") * 10}).to_csv(folder / "items.csv")
    return {
        "interactions": {"path": str(folder / "log.csv"), "time": "time"},
        "items": {"path": str(folder / "items.csv")},
        "attributes": {"kind": {"column": "kind"}},
        "candidates": {"model": "bpr", "bpr": {"factors": 2, "epochs": 1}},
        "rerank": {"count": 3},
        "fatigue": {"runs": 2},
        "experiment": {"name": "x", "arms": ARMS},
        "output": {"path": str(output), "profiles": True, "report_user_ids": True},
    }


def night(config, day, session=None):
    return api.run(session, load_config(config, [f"interactions.as_of=2024-01-{day:02}"]))


def holding(folder, users):
    """The files that hold one of the ids, in any spelling, or its hash."""
    signs = [user.partition("<")[2].partition(">")[0] for user in users]
    signs = [f"{left}{n}{right}@" for n in signs for left, right in ("<>", ("&lt;", "&gt;"))]
    keys = hash_ids(pa.array(users))
    wanted = [text.encode() for text in (*signs, *map(str, keys))] + [key.tobytes() for key in keys]

    def content(path):
        unpacked = str(pq.read_table(path).to_pydict()) if path.suffix == ".parquet" else ""
        return path.read_bytes() + unpacked.encode()

    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path for path in files if any(sign in content(path) for sign in wanted)}


def test_no_file_holds_the_users_and_every_command_still_works(session, adaptdiv, tmp_path):
    out = tmp_path / "out"
    config = shop_in(tmp_path, out)
    path, first, second = write_config(tmp_path, config), night(config, 5), night(config, 6)
    for command in ("train", "similar", "readout"):
        assert adaptdiv(command, path).status == 0
    api.evaluate(None, {key: config[key] for key in config.keys() - {"experiment", "fatigue"}})
    shutil.copytree(first.folder, out / "runs" / "copy")
    shutil.copytree(first.lists, out / "runs/20240101T000000000Z-abcdef/recommendations")
    (out / f"_scratch-{first.id}").mkdir()
    (out / f"_scratch-{first.id}" / "block").write_text(USERS[0])
    note = {"notes": [f"The user {USERS[1]!r} has many rows, and so has {USERS[11]!r}."]}
    runs.write_record(ArrowStorage(), second.folder, second.record | note)
    (out / "mail.csv").write_text("theirs")
    gone, before = USERS[:9], published(out)
    kinds = {file.name.partition("-")[0] for file in holding(out, gone)}
    assert kinds == {"part", "sample.npy", "arrays.npz", "report.html", "run.json", "block"}
    pd.DataFrame({"user": [*gone, "never seen"]}).to_csv(tmp_path / "gone.csv", index=False)

    done = adaptdiv("forget", path, "--users", "gone.csv")

    assert done.out.startswith("Forgot 10 users: 9 had lists")
    assert all(place in done.out for place in ("The log", "exports", "mail.csv"))
    assert not holding(out, gone)
    assert_frame_equal(published(out), before[~before["user"].isin(gone)].reset_index(drop=True))
    assert USERS[11] in json.loads((latest_run(out) / "run.json").read_text())["notes"][0]
    assert api.forget(session, config, gone).files == 0

    log = pd.read_csv(tmp_path / "log.csv")
    log[~log["user"].isin(gone)].to_csv(tmp_path / "log.csv", index=False)
    assert api.export(session, config, tmp_path / "lists.csv") == 3
    assert sum(arm["users"] for arm in api.readout(session, config).arms.values()) == 3
    assert len(api.explain(session, config, USERS[11]).picks) == 3
    assert adaptdiv("recommend", path, "--set", "gates.max_row_drop=1").status == 0
    assert api.rollback(session, config, first.id).record["users"]["served"] == 3
    assert not holding(out, gone)


def test_killed_at_any_write_it_leaves_the_run_valid_and_can_be_repeated(tmp_path, monkeypatch):
    night(config := shop_in(tmp_path, tmp_path / "whole"), 5)
    replace, left = ArrowStorage.replace, [0]

    def until_killed(storage, path, data):
        left[0] -= 1
        if not left[0]:
            Path(path).with_name(f".{Path(path).name}-{'0' * 32}").write_bytes(data)
            raise KeyboardInterrupt
        replace(storage, path, data)

    monkeypatch.setattr(ArrowStorage, "replace", until_killed)
    for writes in range(1, 7):
        out = shutil.copytree(tmp_path / "whole", tmp_path / str(writes))
        config["output"]["path"], left[0] = str(out), writes
        with pytest.raises(KeyboardInterrupt):
            api.forget(None, config, USERS[:10])
        assert api.export(None, config, tmp_path / "lists.csv") in (2, 12)
        api.forget(None, config, USERS[:11])
        assert not holding(out, USERS[:11])
        run = runs.latest_run(ArrowStorage(), str(out))
        assert (run.facts.forgetting, run.facts.recommendations) == (False, 3)
        assert api.export(None, config, tmp_path / "lists.csv") == 1


def test_on_any_store_and_past_a_damaged_run(place, tmp_path):
    config = shop_in(tmp_path, place.path)
    damaged, _ = night(config, 5, place.session), night(config, 6, place.session)
    part = next(place.folder.glob(f"runs/{damaged.id}/recommendations/part-*"))
    part.write_bytes(part.read_bytes()[:-9])

    with pytest.raises(InputError, match=f"{damaged.id}/recommendations is damaged.*delete"):
        api.forget(place.session, config, pd.DataFrame({"user": USERS[:5]}))

    assert not holding(latest_run(place.folder), USERS[:5])
    shutil.rmtree(part.parents[1])
    assert api.forget(place.session, config, USERS).found == 7
    assert not holding(place.folder, USERS)
    assert night(config, 7, place.session).record["users"]["served"] == 12


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_in_a_run_of_an_earlier_format(adaptdiv, tmp_path, name):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / name, tmp_path, dirs_exist_ok=True)
    users = published("published")["user"].unique()
    assert api.forget(None, "config.toml", list(users[:2])).found == 2
    assert api.export(None, "config.toml", "lists.csv") == 10
    assert set(published("published")["user"]) == set(users[2:])
