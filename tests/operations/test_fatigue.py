from pathlib import Path

import pyarrow as pa
import pytest

from adaptdiv_spark import api
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.hashing import hash_ids
from tests.shop import published, record_of


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Gives one user's list for a night. The candidates a to e have relevance 1, 0.75 and so on."""
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("user,item,time\nu,e,2024-01-01\nv,a,2024-01-01\n")
    Path("scores.csv").write_text("user,item,score\nu,a,4\nu,b,3\nu,c,2\nu,d,1\nu,e,0\n")

    def night(day, **sections):
        night.config = {
            "interactions": {"path": "log.csv", "time": "time", "as_of": f"2024-01-{day:02}"},
            "candidates": {"model": "file", "file": {"path": "scores.csv"}, "exclude": "none"},
            "rerank": {"method": "none", "count": 2},
            "fatigue": {"runs": 2, "penalty": 0.3},
        } | sections
        api.run(None, night.config)
        return "".join(published("out").query("user == 'u'")["item"])

    return night


def test_ignored_items_sink_and_come_back(tiny):
    assert [tiny(day) for day in (2, 3, 4, 5)] == ["ab", "ac", "ba", "ba"]
    picks = api.explain(None, tiny.config, "u").picks
    assert [pick.gains["fatigue"] for pick in picks] == pytest.approx([-0.3, -0.6])


def test_fatigue_follows_rollback_and_as_of(tiny):
    assert [tiny(2), tiny(3), tiny(3)] == ["ab", "ac", "ac"]
    api.rollback(None, tiny.config)
    api.rollback(None, tiny.config)
    assert [tiny(4), tiny(2)] == ["ac", "ab"]


def test_a_positive_row_answers_the_showings_before_it(tiny):
    barring = {"runs": 3, "penalty": 0, "max_shown": 1}
    assert tiny(2, fatigue=barring) == "ab"
    with Path("log.csv").open("a") as log:
        log.write("u,a,2024-01-02 12:00\nu,b,2024-01-01 12:00\n")
    assert [tiny(3, fatigue=barring), tiny(4, fatigue=barring)] == ["ac", "de"]


def test_fatigue_from_a_table_of_impressions(tiny):
    rows = [
        "u,a,2024-01-02",
        "u,a,2024-01-03",
        "u,b,2024-01-09",
        "u,e,2023-12-31",
        "w,a,2024-01-02",
    ]
    Path("shown.csv").write_text("\n".join(["user,item,time", *rows]))
    shown = {"path": "shown.csv", "time": "time"}
    assert tiny(5, fatigue={"shown": shown, "penalty": 0.2}) == "ba"
    assert record_of("out")["rules"]["fatigue"]["ignored_pairs"] == 1
    assert tiny(6, fatigue={"shown": shown, "max_shown": 2}) == "bc"
    assert tiny(7, fatigue={"shown": shown | {"window_days": 4.5}, "max_shown": 2}) == "ab"


@pytest.mark.parametrize(("runs", "expected"), [(0, "ab"), (1, "ba"), (2, "bd")])
def test_an_arm_has_its_own_fatigue(tiny, runs, expected):
    assert [tiny(2), tiny(3)] == ["ab", "ac"]
    arms = {
        "all": {"share": 1, "fatigue": {"runs": runs, "penalty": 0.45}},
        "other": {"share": 1e-6},
    }
    assert tiny(4, experiment={"name": "a", "arms": arms}) == expected


def test_a_users_arm_depends_on_the_name_and_the_id_alone():
    keys = hash_ids(pa.array([str(user) for user in range(20_000)]))
    arms = {"b": {"share": 0.8}, "a": {"share": 0.2}}
    first = Experiment(name="variety-1", arms=arms).arms_of(keys)
    assert "".join(map(str, first[:24])) == "101111011111111011111011"  # in every version
    assert (
        first == Experiment(name="variety-1", arms=dict(sorted(arms.items()))).arms_of(keys)
    ).all()
    second = Experiment(name="variety-2", arms=arms).arms_of(keys)
    assert (first.mean(), second[first == 0].mean()) == pytest.approx((0.8, 0.8), abs=0.02)
