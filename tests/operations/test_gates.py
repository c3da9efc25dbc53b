import json
from pathlib import Path

import pytest

from adaptdiv_spark import GateError, InputError, check
from adaptdiv_spark.publishing import gates
from tests.shop import latest_run, write_config, write_shop


def as_if_larger(run, rows=1, users=1):
    """Rewrite a run's record as if it had had so many times the rows and users."""
    path = Path(run.folder, "run.json")
    record = json.loads(path.read_text())
    record["rows"]["interactions"]["kept"] *= rows
    record["users"]["served"] *= users
    path.write_text(json.dumps(record))


def test_by_default_a_fall_by_more_than_half_is_refused(publish_to, tmp_path):
    first = publish_to(tmp_path)
    as_if_larger(first, rows=4, users=5)

    with pytest.raises(GateError) as refusal:
        publish_to(tmp_path)

    assert "75.0% fewer rows than in the last run; gates.max_row_drop is 0.5" in str(refusal.value)
    assert "80.0% fewer users" in str(refusal.value)
    assert [path.name for path in tmp_path.glob("runs/*")] == [first.id]
    allowed = publish_to(tmp_path, {"max_row_drop": 0.75, "max_user_drop": 1})
    assert latest_run(tmp_path).name == allowed.id


def test_the_share_of_popular_lists(publish_to, finished, tmp_path):
    users = finished.result.summary["users"]
    share = users["popular"] / users["total"]
    with pytest.raises(GateError, match="get popular items only"):
        publish_to(tmp_path, {"max_popular_share": share * 0.99})
    assert not (tmp_path / "LATEST").exists()
    run = publish_to(tmp_path, {"max_popular_share": share})
    assert run.record["gates"]["popular_share"] == share


def test_short_and_changed_lists_exit_with_3(adaptdiv, publish_to, tmp_path):
    publish_to(tmp_path / "out")
    same = publish_to(tmp_path / "out", {"max_list_change": 0})
    config = write_shop(
        tmp_path,
        candidates={"model": "random"},
        rules={"eligible": "category = 'Drone' AND title LIKE '%1'"},
        gates={"max_list_change": 0.5, "max_short_share": 0.5},
    )

    refused = adaptdiv("run", write_config(tmp_path, config))

    assert refused.status == 3
    assert "100.0% of users get a short list or none; gates.max_short_share" in refused.err
    assert "items are new since the last run; gates.max_list_change" in refused.err
    assert latest_run(tmp_path / "out").name == same.id


def test_list_change_counts_new_items_of_users_in_both_runs():
    old = spark.sql("FROM VALUES (1, 'a'), (1, 'b'), (2, 'a'), (3, 'z') AS t(user, item)")
    new = spark.sql(
        "FROM VALUES ('1', 'b'), ('1', 'c'), ('2', 'a'), ('2', 'b'), ('2', 'c'), ('4', 'y') "
        "AS t(user, item)"
    )
    assert gates.list_change(old, new) == pytest.approx(3 / 5)
    assert gates.list_change(old, new.where("user = '4'")) == 1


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


def test_the_age_gate_needs_a_time_column(tmp_path):
    config = write_shop(tmp_path, interactions={"time": None}, gates={"max_age_hours": 1})
    with pytest.raises(InputError, match="Set interactions.time"):
        check(None, config)
