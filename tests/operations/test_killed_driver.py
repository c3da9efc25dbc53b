"""The driver is stopped for real, in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from pandas.testing import assert_frame_equal

from tests.shop import latest_run, published, write_config, write_shop

# `adaptdiv run`, which waits for its end when it comes to write a file of the given name.
DRIVER = """
import sys, time
from adaptdiv_spark import cli
from adaptdiv_spark.engine.arrow_storage import ArrowStorage as Files

def write(files, path, text, write=Files.write):
    write(files, path, text)
    if path.rpartition("/")[2].startswith(sys.argv[1]):
        print(sys.argv[1], flush=True)
        time.sleep(600)

Files.write = write
sys.exit(cli.main(["run", *sys.argv[2:]]))
"""


def test_an_error_raised_while_unwinding_is_still_an_interrupt(adaptdiv, monkeypatch):
    def cut_off(_):
        try:
            raise KeyboardInterrupt
        finally:
            raise BrokenPipeError

    monkeypatch.setattr("adaptdiv_spark.commands.run.main", cut_off)
    done = adaptdiv("run", "any.toml")
    assert (done.status, done.err) == (1, "adaptdiv: interrupted\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "moment", "left_behind"),
    [
        (signal.SIGTERM, "count: done", 0),
        (signal.SIGTERM, "_SUCCESS", 0),
        (signal.SIGKILL, "count: done", 0),
        (signal.SIGKILL, "_SUCCESS", 1),
        (signal.SIGKILL, ".LATEST", 1),
    ],
)
def test_latest_still_names_the_last_whole_run(
    adaptdiv, publish_to, tmp_path, how, moment, left_behind
):
    config, out = write_config(tmp_path, write_shop(tmp_path)), tmp_path / "out"
    first, lists = publish_to(out), published(out)
    endless = ["--set", "candidates.als.iterations=9999"] * (moment == "count: done")
    driver = psutil.Popen(
        [sys.executable, "-c", DRIVER, moment, config, *endless],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    assert any(line.startswith(moment) for line in driver.stdout)
    time.sleep(0.5)
    children = driver.children(recursive=True)
    driver.send_signal(how)
    said = driver.stdout.read()

    assert driver.wait() == (1 if how == signal.SIGTERM else -how)
    assert "Traceback" not in said
    _, remaining = psutil.wait_procs(children, timeout=15)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining)
    assert latest_run(out).name == first.id
    assert len(list(out.glob("runs/*"))) == 1 + left_behind

    assert adaptdiv("run", config).status == 0
    assert latest_run(out).name != first.id
    assert_frame_equal(published(out), lists)
