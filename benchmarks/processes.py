"""Times a whole process, and measures the memory of it and all its children together."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
ADAPTDIV = [sys.executable, "-m", "adaptdiv_spark"]


class Measurement(NamedTuple):
    seconds: float
    gigabytes: float
    """The peak of the summed resident sets. Pages that processes share count once for each."""

    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:7.1f} s {self.gigabytes:5.1f} GB {self.cpu_seconds:6.0f} CPU s"


def spark_environment():
    """What a user has after activating this Python's environment. Spark stays on loopback."""
    tools = Path(sys.executable).parent
    return os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"}


def measure(command, environment=None):
    with tempfile.TemporaryFile("w+") as log:
        start, peak, used = time.perf_counter(), 0, {}
        process = psutil.Popen(
            list(map(str, command)), stdout=log, stderr=log, cwd=ROOT, env=environment
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                used |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.02 if time.perf_counter() - start < 5 else 0.25)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return Measurement(seconds, peak / 1e9, sum(used.values()))
