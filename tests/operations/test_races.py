"""Runs, rollbacks and clean-ups on the local disk, interleaved at every call of storage."""

import random
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from adaptdiv_spark import AdaptdivError
from adaptdiv_spark.dataset.job import new_id
from adaptdiv_spark.engine.process import ProcessEngine
from adaptdiv_spark.io.storage import ArrowStorage
from adaptdiv_spark.publishing import runs
from adaptdiv_spark.publishing.nights import delete_old_runs
from adaptdiv_spark.publishing.publish import publish_folder
from adaptdiv_spark.publishing.settings import Output
from tests.operations.test_runs import PART, add_line, record_for


class Killed(BaseException):
    pass


class Actor(ArrowStorage):
    """A job on a thread, and its storage, which waits for its turn before each call."""

    def __init__(self, work, deletes_first):
        self.deletes_first = deletes_first
        self.go, self.waits = threading.Semaphore(0), threading.Semaphore(0)
        self.killed = self.done = False
        self.next_path = self.outcome = None
        threading.Thread(target=self._act, args=[work], daemon=True).start()
        self.waits.acquire()

    def step(self):
        self.go.release()
        self.waits.acquire()

    def _act(self, work):
        engine = ProcessEngine(1)
        engine.storage = self
        try:
            work(engine)
        except BaseException as error:
            self.outcome = error
        self.done = True
        self.waits.release()

    def _call(self, method, *arguments):
        self.next_path = Path(arguments[0])
        if not self.killed:
            self.waits.release()
            self.go.acquire()
        if self.killed:
            raise Killed
        return getattr(ArrowStorage(), method)(*arguments)

    def entry(self, path):
        return self._call("entry", path)

    def entries(self, folder):
        return self._call("entries", folder)

    def read(self, path):
        return self._call("read", path)

    def write(self, path, data):
        self._call("write", path, data)

    def replace(self, path, data):
        if self.deletes_first:
            self._call("delete", path)
        self._call("replace", path, data)

    def delete(self, path):
        for file in Path(path).glob("*/*"):  # a folder does not go in one step
            self._call("delete", str(file))
        self._call("delete", path)


def run_into(output):
    def work(engine):
        name, storage = new_id(), engine.storage

        def write(folder):
            storage.write(f"{folder}/{PART}", b"lists")
            last = runs.find_latest(storage, output.path)
            assert last, "the gates would have had nothing to compare with"
            return record_for(name, last.id)

        publish_folder(engine, output, name, write)

    return work


def interleave(folder, seed, deletes_first):
    """Returns how each job ended."""
    chance, output = random.Random(seed), Output(path=str(folder), keep_runs=1)
    old = add_line(folder, [{}] * 2)
    jobs = [
        lambda engine: runs.rollback(engine, output, old[0]),
        lambda engine: delete_old_runs(engine.storage, output.path, 1),
        lambda engine: runs.rollback(engine, output),
        run_into(output),
        run_into(output),
    ]
    actors = [Actor(job, deletes_first) for job in [*jobs[:2], *chance.choices(jobs, k=seed % 3)]]
    while living := [actor for actor in actors if not actor.done]:
        actor = chance.choice(living)
        actor.killed = chance.random() < 0.01
        # A job is stopped anywhere, but most often before it comes to LATEST or the marks.
        while not actor.done:
            actor.step()
            if (folder / "LATEST").exists() or not deletes_first:
                named = folder / "runs" / (folder / "LATEST").read_text().strip()
                assert all((named / file).exists() for file in ("run.json", PART)), seed
            if chance.random() < (
                0.4 if folder in (actor.next_path, actor.next_path.parent) else 0.03
            ):
                break
    for actor in actors:
        with suppress(Killed, AdaptdivError):
            if actor.outcome:
                raise actor.outcome
    return [type(actor.outcome).__name__ for actor in actors]


@pytest.mark.parametrize(("deletes_first", "seeds"), [(False, 200), (True, 60)])
def test_latest_always_names_a_whole_run(tmp_path, monkeypatch, deletes_first, seeds):
    """With `deletes_first`, as on Azure, a replaced file is missing for a moment."""
    monkeypatch.setattr(runs, "_PAUSES", (0, 0))
    rollbacks = Counter(
        interleave(tmp_path / str(seed), seed, deletes_first)[0] for seed in range(seeds)
    )
    # It won, it met a clean-up at work, and it came too late.
    assert min(rollbacks[end] for end in ("NoneType", "AdaptdivError", "InputError")) > 0
