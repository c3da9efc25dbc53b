"""What earlier versions wrote stays usable. The fixtures are synthetic, and never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from adaptdiv_spark import InputError, explain, export, load_model
from tests.shop import latest_run, published, record_of


@pytest.fixture
def old_output(request, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / getattr(request, "param", "format_1")
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    return tmp_path / "published"


@pytest.mark.parametrize("old_output", ["format_1", "format_2"], indirect=True)
def test_a_model_and_a_run_of_each_format_are_served_from(adaptdiv, old_output):
    first, lists = latest_run(old_output), published(old_output)
    then = record_of(old_output)["config"]
    found = explain(None, "config.toml", "u1")
    assert [pick.item for pick in found.picks] == list(lists["item"][lists["user"] == "u1"])
    assert export(None, "config.toml", "lists.csv") == 12
    keys = [
        f"--set={section}.{key}={json.dumps(value)}"
        for section in ("rerank", "exposure")
        for key, value in then[section].items()
    ]

    assert adaptdiv("recommend", "config.toml", *keys).status == 0

    assert record_of(old_output)["previous"] == first.name
    assert record_of(old_output)["gates"]["item_drop"] == record_of(old_output)["list_change"] == 0
    assert_frame_equal(published(old_output), lists, atol=1e-4)
    assert adaptdiv("rollback", "config.toml").status == 0
    assert latest_run(old_output) == first


@pytest.mark.parametrize("old_output", ["format_3"], indirect=True)
def test_a_run_of_format_3_with_shelves_and_arms_is_served_from(adaptdiv, old_output):
    first, lists = latest_run(old_output), published(old_output)
    picks = explain(None, "config.toml", "u1").picks
    assert {pick.item for pick in picks} == set(lists["item"][lists["user"] == "u1"])
    assert export(None, "config.toml", "lists.csv") == 12

    assert adaptdiv("recommend", "config.toml").status == 0

    assert record_of(old_output)["list_change"] == 0
    assert adaptdiv("run", "config.toml", "--set", "rerank.relevance_weight=0.9").status == 2
    assert adaptdiv("rollback", "config.toml").status == 0
    assert latest_run(old_output) == first


@pytest.mark.parametrize(("size", "cause"), [(None, "0 of 36 rows"), (300, "no whole Parquet")])
def test_a_run_of_format_1_is_checked_by_its_rows(adaptdiv, old_output, size, cause):
    part = latest_run(old_output) / "recommendations" / "part-00000.parquet"
    if size:
        part.write_bytes(part.read_bytes()[:size])
    else:
        part.unlink()
    assert adaptdiv("recommend", "config.toml", "--set", "gates.max_list_change=0.9").status == 2
    assert "change of the lists was not measured" in adaptdiv("recommend", "config.toml").out
    refused = adaptdiv("rollback", "config.toml")
    assert (refused.status, cause in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2, "adaptdiv": "9.0"}, "format 2 from adaptdiv 9.0.*Upgrade"),
        ({"model": "oracle"}, "kind 'oracle'.*Upgrade"),
        ({"constants": {}}, "not a whole saved model"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused_clearly(old_output, change, cause):
    manifest = latest_run(old_output) / "model" / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load_model(None, manifest.parent)


def test_a_model_whose_arrays_are_cut_short_is_refused(adaptdiv, old_output):
    arrays = latest_run(old_output) / "model" / "arrays.npz"
    arrays.write_bytes(arrays.read_bytes()[:200])
    refused = adaptdiv("recommend", "config.toml")
    assert (refused.status, "Train again" in refused.err) == (2, True)
