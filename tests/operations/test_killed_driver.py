"""The driver is stopped for real, in a process of its own."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
from pandas.testing import assert_frame_equal

from tests import servers
from tests.shop import latest_run, published, write_config, write_shop

# `adaptdiv run`, which waits for its end when it comes to write a file of the given name.
DRIVER = """
import contextlib, sys, time
from adaptdiv_spark import cli
from adaptdiv_spark.io.storage import ArrowStorage

def wait_at(name):
    if name == sys.argv[1]:
        print(name, flush=True)
        time.sleep(600)

def write(storage, path, data, write=ArrowStorage.write):
    write(storage, path, data)
    wait_at(path.rpartition("/")[2])

@contextlib.contextmanager
def drafted(storage, path, drafted=ArrowStorage.drafted):
    with drafted(storage, path) as file:
        yield file
        wait_at("." + path.rpartition("/")[2])

ArrowStorage.write, ArrowStorage.drafted = write, drafted
sys.exit(cli.main(["run", *sys.argv[2:]]))
"""
STARTING, TRAINING = "starting", "count: done"


def test_an_error_raised_while_unwinding_is_still_an_interrupt(adaptdiv, monkeypatch):
    def cut_off(_):
        try:
            raise KeyboardInterrupt
        finally:
            raise BrokenPipeError

    monkeypatch.setattr("adaptdiv_spark.cli.dispatch", cut_off)
    done = adaptdiv("run", "any.toml")
    assert (done.status, done.err) == (1, "adaptdiv: interrupted\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "how", "moment", "status", "left_behind"),
    [
        ("process", signal.SIGTERM, TRAINING, 1, 0),
        ("process", signal.SIGTERM, "_SUCCESS", 1, 0),
        ("process", signal.SIGKILL, "_SUCCESS", -9, 1),
        ("process", signal.SIGKILL, ".LATEST", -9, 1),
        ("spark", signal.SIGTERM, STARTING, 1, 0),
        ("spark", signal.SIGTERM, TRAINING, 1, 0),
        ("spark", signal.SIGKILL, TRAINING, -9, 0),
        ("submit", signal.SIGTERM, STARTING, 143, 0),
        ("submit", signal.SIGTERM, TRAINING, 143, 0),
        ("submit", signal.SIGTERM, "_SUCCESS", 143, 0),
    ],
)
def test_latest_still_names_the_last_whole_run(
    adaptdiv, tmp_path, engine, how, moment, status, left_behind
):
    config, out = write_config(tmp_path, write_shop(tmp_path)), tmp_path / "out"
    assert adaptdiv("run", config).status == 0
    first, lists = latest_run(out), published(out)
    (tmp_path / "driver.py").write_text(DRIVER)
    program = [servers.spark_submit()] if engine == "submit" else [sys.executable]
    options = [] if engine == "submit" else ["--set", f"engine={engine}"]
    options += ["--set", "candidates.als.iterations=9999999"] * (moment == TRAINING)
    driver = psutil.Popen(
        [*program, "driver.py", moment, config, *options],
        env=servers.submit_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    if moment == STARTING:
        awaited = "python" if engine == "submit" else "java"
        while not any(name.startswith(awaited) for name in names_below(driver)):
            time.sleep(0.01)
    else:
        assert any(line.startswith(moment) for line in driver.stdout)
    time.sleep(0.3)
    children = driver.children(recursive=True)
    driver.send_signal(how)
    said = driver.stdout.read()

    assert driver.wait() == status
    assert "Traceback" not in said
    _, remaining = psutil.wait_procs(children, timeout=15)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining)
    assert latest_run(out) == first
    assert len(list(out.glob("runs/*"))) == 1 + left_behind

    assert adaptdiv("run", config).status == 0
    assert latest_run(out) != first
    assert_frame_equal(published(out), lists)


def names_below(process):
    try:
        return [child.name() for child in process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
