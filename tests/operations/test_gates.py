import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from adaptdiv_spark import GateError, InputError, check, rollback, run
from adaptdiv_spark.publishing import gates as list_change
from tests.shop import latest_run, published, write_config, write_shop


def as_if_larger(run, rows=1, users=1, items=1):
    """Rewrite a run's record as if it had had so many times the rows, users and items."""
    path = Path(run.folder, "run.json")
    record = json.loads(path.read_text())
    record["rows"]["interactions"]["kept"] *= rows
    record["users"]["served"] *= users
    record["items"]["eligible"] *= items
    path.write_text(json.dumps(record))


def test_by_default_a_fall_by_more_than_half_is_refused(publish_to, tmp_path):
    first = publish_to(tmp_path)
    as_if_larger(first, rows=4, users=5, items=10)

    with pytest.raises(GateError) as refusal:
        publish_to(tmp_path)

    assert "75.0% fewer rows than in the last run; gates.max_row_drop is 0.5" in str(refusal.value)
    assert "80.0% fewer users" in str(refusal.value)
    assert "90.0% fewer items are eligible" in str(refusal.value)
    assert [path.name for path in tmp_path.glob("runs/*")] == [first.id]
    allowed = publish_to(tmp_path, {"max_row_drop": 0.75, "max_user_drop": 1, "max_item_drop": 0.9})
    assert latest_run(tmp_path).name == allowed.id


def test_the_share_of_popular_lists(publish_to, finished, tmp_path):
    users = finished.result.summary["users"]
    share = users["popular"] / users["total"]
    with pytest.raises(GateError, match="get popular items only"):
        publish_to(tmp_path, {"max_popular_share": share * 0.99})
    assert not (tmp_path / "LATEST").exists()
    allowed = publish_to(tmp_path, {"max_popular_share": share})
    assert allowed.record["gates"]["popular_share"] == share


def test_short_and_changed_lists_exit_with_3(adaptdiv, publish_to, tmp_path):
    publish_to(tmp_path / "out")
    same = publish_to(tmp_path / "out", {"max_list_change": 0})
    config = write_shop(
        tmp_path,
        candidates={"model": "random"},
        rules={"eligible": "category = 'Drone' AND title LIKE '%1'"},
        gates={"max_list_change": 0.5, "max_short_share": 0.5, "max_item_drop": 1},
    )

    refused = adaptdiv("run", write_config(tmp_path, config))

    assert refused.status == 3
    assert "100.0% of users get a short list or none; gates.max_short_share" in refused.err
    assert "items are new since the last run; gates.max_list_change" in refused.err
    assert latest_run(tmp_path / "out").name == same.id


def test_a_cut_catalogue_is_refused(adaptdiv, publish_to, tmp_path):
    first, config = publish_to(tmp_path / "out"), write_config(tmp_path, write_shop(tmp_path))
    offers = tmp_path / "offers.csv"
    offers.write_text("".join(offers.read_text().splitlines(keepends=True)[:100]))

    refused = adaptdiv("run", config)

    assert (refused.status, "gates.max_item_drop is 0.5" in refused.err) == (3, True)
    assert latest_run(tmp_path / "out").name == first.id


def test_list_change_counts_new_items_of_users_in_both_runs():
    old = np.array([(1, 7), (1, 8), (2, 7), (3, 9)], np.uint64)
    new = np.array([(1, 8), (1, 6), (2, 7), (2, 8), (2, 6), (4, 5)], np.uint64)
    assert list_change.list_change(old, new) == pytest.approx(3 / 5)
    assert list_change.list_change(old, new[-1:]) == 1


@pytest.mark.parametrize("has_sample", [True, False])
def test_every_record_has_the_change_of_the_lists(session, tmp_path, has_sample):
    first = run(None, write_shop(tmp_path))
    old = published(tmp_path / "out")
    if not has_sample:
        Path(first.folder, list_change.SAMPLE).write_bytes(b"\x93NUMPY")

    second = run(session, write_shop(tmp_path, candidates={"model": "popularity"}))

    new = published(tmp_path / "out")
    expected = 1 - len(new.merge(old, on=["user", "item"])) / len(new)
    assert 0 < expected < 1
    assert first.record["list_change"] is None
    assert second.record["list_change"] == pytest.approx(expected)


def test_a_sample_is_small_and_the_same_from_blocks_and_files(publish_to, tmp_path, monkeypatch):
    monkeypatch.setattr(list_change, "_SAMPLED_USERS", 60)
    stored = Path(publish_to(tmp_path).folder, list_change.SAMPLE)
    assert 40 < len(np.unique(np.load(stored)[:, 0])) < 80
    stored.unlink()
    assert publish_to(tmp_path).record["list_change"] == 0


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("../../LATEST", lambda _: b"", "LATEST is empty"),
        ("../../LATEST", lambda data: data[:9], "not a finished run"),
        ("../../LATEST", lambda _: b"\xff\x00", "not a finished run"),
        ("../../LATEST", None, "LATEST is missing"),
        ("run.json", None, "not a finished run"),
        ("run.json", lambda data: data[:200], "cut short"),
        ("run.json", lambda _: b"[]", "no record"),
        ("run.json", lambda data: data.replace(b'"kept"', b'"k"'), "rows.interactions.kept"),
        ("run.json", lambda data: data.replace(b'"format": 3', b'"format": 9'), "Upgrade"),
    ],
)
def test_damage_never_turns_the_gates_off(publish_to, finished, tmp_path, file, damage, cause):
    first = publish_to(tmp_path)
    path = Path(publish_to(tmp_path).folder, file)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()

    with pytest.raises(InputError, match=f"{cause}.*rollback CONFIG --to ID.*{first.id}"):
        publish_to(tmp_path)

    rollback(None, finished.config | {"output": {"path": str(tmp_path)}}, to=first.id)
    assert publish_to(tmp_path).record["gates"]["row_drop"] == 0


@pytest.mark.parametrize("times", [["2024-01-01", "2024-01-02", "2097-04-09"], ["{soon}"] * 3])
def test_rows_from_the_future_make_no_log_fresh(session, adaptdiv, tmp_path, times):
    times = [time.format(soon=datetime.now(UTC) + timedelta(hours=2)) for time in times]
    rows = [f"u{number},a{number},{time}" for number, time in enumerate(times)]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time", *rows, ""]))
    config = {
        "interactions": {"path": "log.csv", "time": "time"},
        "rerank": {"method": "none"},
        "gates": {"max_age_hours": 26},
    }
    refused = adaptdiv("run", write_config(tmp_path, config))
    assert (refused.status, "gates.max_age_hours" in refused.err) == (3, True)


def test_stale_input_is_refused_before_training(adaptdiv, tmp_path):
    config = write_config(tmp_path, write_shop(tmp_path, gates={"max_age_hours": 26}))
    refused = adaptdiv("run", config)
    assert refused.status == 3
    assert "hours old; gates.max_age_hours is 26" in refused.err
    assert "train:" not in refused.err


def test_a_backfill_is_judged_against_as_of_and_not_against_a_later_run(publish_to, tmp_path):
    whole = publish_to(tmp_path / "out")
    config = write_shop(tmp_path, interactions={"as_of": "2016-10-04"}, gates={"max_age_hours": 1})

    profile = check(None, config)

    assert profile["newest_row"].startswith("2016-10-03T23")
    kept = profile["rows"]["interactions"]["kept"]
    assert kept < whole.record["rows"]["interactions"]["kept"] / 2


def test_a_backfill_is_compared_with_the_last_run_that_saw_no_later_row(tmp_path):
    as_if_larger(run(None, write_shop(tmp_path, interactions={"as_of": "2016-10-03"})), rows=100)
    run(None, write_shop(tmp_path, gates={"max_row_drop": 1}))
    with pytest.raises(GateError, match="fewer rows"):
        check(None, write_shop(tmp_path, interactions={"as_of": "2016-10-04"}))


def test_the_age_gate_needs_a_time_column(tmp_path):
    config = write_shop(tmp_path, interactions={"time": None}, gates={"max_age_hours": 1})
    with pytest.raises(InputError, match="Set interactions.time"):
        check(None, config)
