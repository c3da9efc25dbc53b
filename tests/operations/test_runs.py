"""`LATEST`, rollback and retention, on run folders that hold only what these look at."""

import json
import threading

import pytest

from adaptdiv_spark import InputError, rollback
from adaptdiv_spark.data.job import new_id
from adaptdiv_spark.engine.arrow_storage import ArrowStorage
from adaptdiv_spark.publishing import runs
from tests.shop import latest_run


def add_run(output, day, previous=None, whole=True, marked=False, latest=True):
    """`day` is of January 2020, or None for now."""
    name = f"202001{day:02}T000000000Z-abcdef" if day else new_id()
    folder = output / "runs" / name
    (folder / "recommendations").mkdir(parents=True)
    (folder / "recommendations" / "_SUCCESS").touch()
    if marked:
        (folder / runs.IN_PROGRESS).touch()
    if whole:
        record = {"format": 1, "id": name, "previous": previous}
        (folder / "run.json").write_text(json.dumps(record))
    if whole and latest:
        (output / "LATEST").write_text(name + "\n")
    return name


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
    emptied = add_run(place.folder, 3, latest=False)
    (place.folder / "runs" / emptied / "recommendations" / "_SUCCESS").unlink()

    for name in (unfinished, emptied, "absent", f"../runs/{present}"):
        with pytest.raises(InputError, match="is not a whole run"):
            rollback(place.session, config_for(place), to=name)
    assert latest_run(place.folder).name == present


@pytest.mark.parametrize(
    ("keep", "days"), [(1, [2]), (2, [1, 2]), (3, [1, 2, 5]), (9, range(1, 6))]
)
def test_retention_keeps_what_rollback_reaches_and_then_the_newest(storage, place, keep, days):
    made = {0: None}
    for day in range(1, 6):
        made[day] = add_run(place.folder, day, previous=made[day - 1], latest=day == 2)

    runs.delete_old_runs(storage, place.path, keep)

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

    assert runs.delete_old_runs(storage, place.path, 1) == [old, abandoned]
    assert names(place.folder) == before - {old, abandoned}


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
