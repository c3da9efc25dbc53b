"""`LATEST`, rollback and retention, on run folders that hold only what these look at."""

import json
import threading
from datetime import UTC, datetime, timedelta

import pytest

from adaptdiv_spark import AdaptdivError, InputError, rollback
from adaptdiv_spark.dataset.job import new_id
from adaptdiv_spark.io.storage import ArrowStorage
from adaptdiv_spark.publishing import nights, runs
from adaptdiv_spark.publishing.nights import delete_old_runs
from adaptdiv_spark.publishing.runs import put_lock
from tests.shop import latest_run

PART = "recommendations/part-00000.parquet"


def record_for(name, previous, **config):
    return {
        "format": 2,
        "id": name,
        "previous": previous,
        "trained": True,
        "started": f"{name[:4]}-{name[4:6]}-{name[6:8]}T00:00:00Z",
        "newest_row": None,
        "recommendations": 1,
        "parts": {"part-00000.parquet": len(b"lists")},
        "rows": {"interactions": {"kept": 1}},
        "items": {"eligible": 1},
        "users": {"served": 1},
        "config": config,
    }


def add_run(output, day, previous=None, whole=True, marked=False, latest=True, **config):
    """`day` is of January 2020, or None for now."""
    name = f"202001{day:02}T000000000Z-abcdef" if day else new_id()
    folder = output / "runs" / name
    (folder / "recommendations").mkdir(parents=True)
    (folder / PART).write_bytes(b"lists")
    if marked:
        (folder / runs.IN_PROGRESS).touch()
    if whole:
        nights.save_history(ArrowStorage(), str(output), name, previous)
        (folder / "run.json").write_text(json.dumps(record_for(name, previous, **config)))
    if whole and latest:
        (output / "LATEST").write_text(name + "\n")
    return name


def add_line(output, configs):
    """A run a day, each replacing the one before."""
    made = [None]
    for day, config in enumerate(configs, 1):
        made.append(add_run(output, day, previous=made[-1], **config))
    return made[1:]


def names(output):
    return {path.name for path in output.glob("runs/[!.]*")}


def config_for(place):
    return {"interactions": {"path": "unread.csv"}, "output": {"path": place.path}}


def test_rollback_returns_to_the_run_that_was_replaced(storage, place):
    good = add_run(place.folder, 1)
    bad = add_run(place.folder, 2, previous=good)
    assert rollback(place.session, config_for(place)).id == good
    add_run(place.folder, 3, previous=good)

    assert rollback(place.session, config_for(place)).id == good
    with pytest.raises(InputError, match=f"replaced none.*{bad}"):
        rollback(place.session, config_for(place))
    assert latest_run(place.folder).name == good
    rollback(place.session, config_for(place), to=bad)
    assert runs.latest_run(storage, place.path).id == bad


def test_rollback_names_only_whole_runs(storage, place):
    with pytest.raises(InputError, match="no published run"):
        rollback(place.session, config_for(place))
    present, unfinished = add_run(place.folder, 1), add_run(place.folder, 2, whole=False)
    emptied, cut, added = (add_run(place.folder, day, latest=False) for day in (3, 4, 5))
    (place.folder / "runs" / emptied / PART).unlink()
    (place.folder / "runs" / cut / PART).write_bytes(b"li")
    (place.folder / "runs" / added / PART.replace("00000", "00001")).write_bytes(b"lists")

    for name in (unfinished, emptied, cut, added, "absent", f"../runs/{present}"):
        with pytest.raises(InputError, match=f"is not a whole run.*: {present}.$"):
            rollback(place.session, config_for(place), to=name)
    assert latest_run(place.folder).name == present


@pytest.mark.parametrize(
    ("keep", "days"), [(1, [2]), (2, [1, 2]), (3, [1, 2, 5]), (9, range(1, 6))]
)
def test_retention_keeps_what_rollback_reaches_and_then_the_newest(storage, place, keep, days):
    made = {0: None}
    for day in range(1, 6):
        made[day] = add_run(place.folder, day, previous=made[day - 1], latest=day == 2)

    delete_old_runs(storage, place.path, keep)

    assert names(place.folder) == {made[day] for day in days}


def test_retention_spares_runs_in_progress_and_folders_of_others(storage, place):
    old, copied = add_run(place.folder, 1), add_run(place.folder, 2)
    abandoned = add_run(place.folder, 3, whole=False, marked=True)
    add_run(place.folder, 4, whole=False)
    add_run(place.folder, None, whole=False, marked=True)
    add_run(place.folder, None, marked=True, latest=False)
    add_run(place.folder, 5, marked=True)  # its driver died just after moving LATEST
    folder = place.folder / "runs"
    (folder / copied).rename(folder / copied.replace("abcdef", "000000"))
    (folder / "notes").mkdir()
    before = names(place.folder)

    assert delete_old_runs(storage, place.path, 1) == [old, abandoned]
    assert names(place.folder) == before - {old, abandoned}


def on_day(day, experiment=None):
    as_of = datetime(2019, 1, 1, tzinfo=UTC) + timedelta(day)
    return {"interactions": {"as_of": as_of.isoformat()}, "experiment": {"name": experiment}}


@pytest.mark.parametrize(
    ("configs", "keep", "fatigue_runs", "kept"),
    [
        ([{}] * 6, 1, 3, [2, 3, 4, 5]),
        ([{}] * 6, 2, 2, [2, 3, 4, 5]),
        ([on_day(day) for day in (1, 2, 3, 4, 4, 4)], 1, 2, [1, 2, 5]),
        ([{"experiment": {"name": name}} for name in "aabbbb"], 2, 0, range(6)),
        ([on_day(1, "a"), on_day(2, "a"), on_day(3), on_day(4), on_day(32)], 1, 0, [0, 1, 4]),
        ([on_day(1, "a"), on_day(2, "a"), on_day(3), on_day(4), on_day(33)], 1, 0, [4]),
    ],
)
def test_retention_starves_neither_fatigue_nor_readout(tmp_path, configs, keep, fatigue_runs, kept):
    made, storage = add_line(tmp_path, configs), ArrowStorage()
    moment = runs.latest_run(storage, str(tmp_path)).live_from.timestamp()
    shown = nights.shown_runs(storage, str(tmp_path), fatigue_runs, moment)

    delete_old_runs(storage, str(tmp_path), keep, fatigue_runs)

    assert names(tmp_path) == {made[place] for place in kept}
    assert nights.shown_runs(storage, str(tmp_path), fatigue_runs, moment) == shown
    assert len(shown) == fatigue_runs


def test_shown_runs_follow_rollback_and_time_and_are_whole(tmp_path):
    made, storage = add_line(tmp_path, [{}] * 5), ArrowStorage()
    (tmp_path / "LATEST").write_text(made[3])

    def shown(day):
        before = datetime(2020, 1, day, tzinfo=UTC).timestamp()
        return [run.id for run in nights.shown_runs(storage, str(tmp_path), 2, before)]

    assert (shown(9), shown(3), shown(1)) == ([made[3], made[2]], [made[1], made[0]], [])
    (tmp_path / "runs" / made[2] / PART).unlink()
    with pytest.raises(InputError, match="part-00000.parquet.*Fatigue reads"):
        shown(9)


def test_what_a_killed_clean_up_left_is_never_served_and_goes_next_time(tmp_path):
    half, marked, present = add_line(tmp_path, [{}] * 3)
    storage, config = ArrowStorage(), {"interactions": {}, "output": {"path": str(tmp_path)}}
    for name in (half, marked):
        put_lock(storage, str(tmp_path), "deleting", name)
    (tmp_path / "runs" / half / "run.json").unlink()
    (tmp_path / f"_restoring_{marked}_20200101T000000-0").touch()

    with pytest.raises(AdaptdivError, match="is deleting"):
        rollback(None, config)
    assert delete_old_runs(storage, str(tmp_path), 1) == [half, marked]

    assert names(tmp_path) == {present}
    assert {path.name for path in tmp_path.iterdir()} == {"LATEST", "runs"}


def test_a_reader_never_finds_latest_empty_or_missing(tmp_path):
    files, path, seen, done = ArrowStorage(), tmp_path / "LATEST", set(), threading.Event()
    files.replace(str(path), b"0\n")

    def watch():
        while not done.wait(0.0002):
            seen.add(path.read_text() if path.exists() else None)

    watcher = threading.Thread(target=watch)
    watcher.start()
    for number in range(20):
        files.replace(str(path), f"{number % 2}\n".encode())
    done.set()
    watcher.join()

    assert seen == {"0\n", "1\n"}
    assert list(tmp_path.iterdir()) == [path]
