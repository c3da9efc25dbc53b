"""Inputs on which `evaluate` could print figures that mean something else than they seem to."""

import json

import pytest

from tests.shop import write_config


def write_case(folder, tables, **sections):
    """Each table is rows apart by spaces. The catalogue is i0 to i19."""
    catalogue = "item,kind " + " ".join(f"i{n},k{n % 3}" for n in range(20))
    for name, rows in {"items.csv": catalogue, **tables}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(rows.replace(" ", "\n") + "\n")
    config = {
        "interactions": {"path": "log.csv"},
        "items": {"path": "items.csv"},
        "attributes": {"kind": {"column": "kind"}},
        "candidates": {"model": "popularity"},
        "rerank": {"count": 1},
    }
    return write_config(folder, config | {k: config.get(k, {}) | v for k, v in sections.items()})


LOG = "user,item,at u,i1,1 u,i2,2 v,i1,1 v,i3,2 w,i3,1"


def test_a_test_table_that_holds_the_log_is_refused(adaptdiv, tmp_path, session):
    tables = {"log.csv": LOG, "test.csv": f"{LOG} u,i3,5"}
    done = adaptdiv("evaluate", write_case(tmp_path, tables, split={"test_path": "test.csv"}))
    assert done.status == 2
    assert "test.csv holds 5 of the 5" in done.err


def test_dated_copies_are_left_out_and_repeats_stay(adaptdiv, tmp_path, session):
    tables = {"log.csv": LOG, "test.csv": "user,item,at u,i2,2 v,i3,2 u,i3,5 w,i3,9"}
    config = write_case(
        tmp_path, tables, split={"test_path": "test.csv"}, interactions={"time": "at"}
    )
    done = adaptdiv("evaluate", config, "--json")
    # u gets i3, their one test item. w has i3 already, and v has nothing left to test.
    assert json.loads(done.out)["candidates"]["recall"] == 1 / 2
    assert "Left out of split.test_path: 2 also in the log." in done.err


def test_a_test_file_in_the_logs_folder_is_refused(adaptdiv, tmp_path):
    tables = {"log/a.csv": LOG, "log/test.csv": "user,item,at u,i3,5"}
    sections = {"split": {"test_path": "log/test.csv"}, "interactions": {"path": "log"}}
    done = adaptdiv("evaluate", write_case(tmp_path, tables, **sections))
    assert done.status == 2
    assert "test.csv is part of both" in done.err


@pytest.mark.parametrize(
    ("test", "sections", "said"),
    [
        ("u,i1,5 u,i3,5", {}, ["50% of the 2 test items", "candidates.exclude"]),
        ("u,gone,5 u,i3,5 v,i2,5 w,i1,5", {}, ["25% of the 4", "1 are outside the catalogue"]),
        ("u,i3,5 v,i2,5", {"rules": {"eligible": "kind <> 'k0'"}}, ["50%", "rules.eligible"]),
        ("u,i3,5", {"candidates": {"among": "history"}}, ["100%", "candidates.among"]),
    ],
)
def test_test_items_that_no_list_can_hold_are_counted(adaptdiv, tmp_path, test, sections, said):
    tables = {"log.csv": LOG, "test.csv": f"user,item,at {test}"}
    dated = {"split": {"test_path": "test.csv"}, "interactions": {"time": "at"}}
    done = adaptdiv("evaluate", write_case(tmp_path, tables, **dated, **sections))
    assert [words for words in said if words not in done.out] == []


def test_repeat_purchases_score_once_they_are_allowed(adaptdiv, tmp_path, session):
    log = "user,item,at " + " ".join(f"u{u},i1,{day}" for u in range(3) for day in range(4))
    config = write_case(tmp_path, {"log.csv": log}, interactions={"time": "at"})
    barred = adaptdiv("evaluate", config)
    assert barred.out.startswith("The cost cannot be measured")
    assert "No list could hold 100%" in barred.out
    allowed = adaptdiv("evaluate", config, "--json", "--set", "candidates.exclude=none")
    assert json.loads(allowed.out)["candidates"]["precision"] == 1
    assert "No list could hold" not in allowed.err


@pytest.mark.parametrize("column", ["score", "rank"])
def test_a_file_made_from_the_whole_log_is_refused(adaptdiv, tmp_path, column):
    pairs = [(f"u{u}", f"i{(u + n) % 20}", n) for u in range(20) for n in range(20)]
    tables = {
        "log.csv": "user,item " + " ".join(f"{u},{i}" for u, i, n in pairs if n < 6),
        "made.csv": f"user,item,{column} "
        + " ".join(f"{u},{i},{n + 0.5}" for u, i, n in pairs if n >= 6),
    }
    if column == "score":
        sections = {"candidates": {"model": "file", "file": {"path": "made.csv"}}}
    else:
        sections = {"evaluate": {"lists": {"path": "made.csv"}}}
    done = adaptdiv("evaluate", write_case(tmp_path, tables, **sections))
    assert done.status == 2
    assert "made.csv has none of its users' test items" in done.err
    assert "whole log" in done.err
