"""Finds or starts a job's session, and checks in seconds that it can run the job."""

import atexit
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import pyspark
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import adaptdiv_spark
from adaptdiv_spark import __version__
from adaptdiv_spark.engine import machine
from adaptdiv_spark.engine.spark.tasks import SPARK_ERRORS, cause_of, quietly
from adaptdiv_spark.errors import AdaptdivError, InputError

OLDEST_SPARK, FIRST_UNKNOWN_SPARK = (3, 5), (5, 0)
EXECUTOR_LIBRARIES = ("numba", "numpy", "pandas", "pyarrow", "pydantic", "scipy", "threadpoolctl")

_BYTES_A_FETCH = 2**26
"""More than one job brings to a classic driver, however large the model is."""
_SHIP = "Build the environment with `adaptdiv package`, and submit it as that command shows."
_INSTALL_JAVA = (
    "Spark needs Java 17 or later. Install it with `sudo apt install default-jre-headless` "
    "(Debian, Ubuntu), `brew install openjdk@17` (macOS) or from https://adoptium.net, and put "
    "`java` on the PATH or set JAVA_HOME."
)

_EMBEDDED = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    # Most of Spark runs too briefly to repay the optimising compiler, which takes a whole core.
    "spark.driver.defaultJavaOptions": "-XX:+UseParallelGC -XX:Tier4InvocationThreshold=500000 "
    "-XX:Tier4MinInvocationThreshold=60000 -XX:Tier4CompileThreshold=1500000",
    "spark.executorEnv.OPENBLAS_NUM_THREADS": "1",
    "spark.sql.session.timeZone": "UTC",
}


_lock, _started, _jobs = threading.Lock(), ExitStack(), 0


@contextmanager
def own_session(needed_by: str = "This job") -> Iterator[SparkSession]:
    """The program's running session, which is left alone, or else a new one.

    Jobs on several threads share a new session, and the last of them stops it.
    """
    global _jobs
    check_version()
    with _lock:
        if not (spark := _running_session()):
            spark = _new_session(needed_by)
            _started.callback(quietly, spark.stop)
        _jobs += 1
    try:
        yield spark
    finally:
        with _lock:
            _jobs -= 1
            if not _jobs:
                _started.close()


def _running_session() -> SparkSession | None:
    """`getActiveSession` would see only this thread's."""
    with suppress(PySparkRuntimeError, ImportError):
        spark: Any = SparkSession.active()
        return spark if is_connect(spark) or spark.sparkContext._jsc else None  # else stopped
    return None


def _new_session(needed_by: str) -> SparkSession:
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        _stop_with_parent()
    elif not os.environ.get("SPARK_REMOTE"):
        return embedded_session(needed_by)
    try:
        return SparkSession.builder.getOrCreate()
    except (ImportError, *SPARK_ERRORS) as error:
        raise AdaptdivError(f"Spark did not start: {cause_of(error)}.") from None


def embedded_session(needed_by: str = "This job", **settings: str) -> SparkSession:
    """Spark inside this process: its cores and a share of its memory, and a quiet console."""
    if not find_spec("py4j"):
        raise AdaptdivError(
            f"{needed_by} needs Spark, and this Python has only its Connect client. Set "
            "SPARK_REMOTE to a server, or replace pyspark-client by pyspark."
        )
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home, "bin")) if home else None)
    if not java:
        where = f" in JAVA_HOME, {home}" if home else ""
        raise AdaptdivError(
            f"{needed_by} needs Spark, and no Java was found{where}. {_INSTALL_JAVA}"
        )
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    cores = machine.cores()
    megabytes = min(2048 + 512 * cores, max(512, machine.memory() // 2**20 // 3))
    sized = {
        "spark.app.name": "adaptdiv",
        "spark.master": f"local[{cores}]",
        "spark.driver.memory": os.environ.get("SPARK_DRIVER_MEMORY", f"{megabytes}m"),
        "spark.sql.shuffle.partitions": str(4 * cores),
        "spark.executorEnv.PYTHONPATH": os.pathsep.join(_import_paths()),
    }
    if nameless := _has_no_name():
        os.environ.setdefault("SPARK_USER", "adaptdiv")
        sized["spark.jars.ivy"] = str(Path(tempfile.gettempdir(), "adaptdiv-ivy"))
    builder = SparkSession.builder.config(map={**_EMBEDDED, **sized, **settings})
    # The JVM logs to a file that is shown only if it does not start. Later errors reach Python.
    with tempfile.TemporaryFile() as log, _children_ended_at_exit():
        try:
            with _standard_error_to(log):
                spark = builder.getOrCreate()
        except SPARK_ERRORS as error:
            log.seek(0)
            said = log.read().decode(errors="replace")[-2000:] + cause_of(error)
            raise AdaptdivError(_why_no_start(java, said)) from None
    if nameless:  # Hadoop needs a user, too
        jvm: Any = spark._jvm
        users = jvm.org.apache.hadoop.security.UserGroupInformation
        users.setLoginUser(users.createRemoteUser(os.environ["SPARK_USER"]))
    return spark


def is_connect(spark: SparkSession) -> bool:
    return any(".connect." in kind.__module__ for kind in type(spark).__mro__)


def setting(spark: SparkSession, name: str) -> str:
    """Empty if it is not set, or is hidden, as most are on serverless compute."""
    with suppress(*SPARK_ERRORS):
        return spark.conf.get(name) or ""
    return ""


def check_version(spark: SparkSession | None = None) -> None:
    """Of PySpark and, if there is a session, of its server."""
    for version in (pyspark.__version__, *([spark.version] if spark else [])):
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if not OLDEST_SPARK <= release < FIRST_UNKNOWN_SPARK:
            raise AdaptdivError(
                f"Spark {version} is not supported: adaptdiv {__version__} runs on Spark 3.5 and "
                '4. Use one of those or, on one machine, set engine = "process".'
            )


def check_executors(spark: SparkSession) -> None:
    """Raise unless a task on each core finds the driver's Python, package and libraries."""
    # Arrays travel pickled, which holds within a major version of NumPy.
    wanted = dict.fromkeys(EXECUTOR_LIBRARIES, "") | {
        "adaptdiv_spark": __version__,
        "numpy": np.__version__.split(".")[0] + ".",
    }

    # Nested, so that it is sent whole: the executors may be unable to import this module.
    def faults(_: int) -> str:
        import importlib
        import socket
        import sys

        found = []
        for name, version in wanted.items():
            try:
                theirs = getattr(importlib.import_module(name), "__version__", "")
                if not theirs.startswith(version):
                    found.append(f"{name} is {theirs}, but the driver's is {version.rstrip('.')}")
            except Exception as error:
                absent = isinstance(error, ModuleNotFoundError) and error.name == name
                found.append(f"{name} is missing" if absent else f"{name} does not load: {error}")
        return json.dumps([f"{sys.executable} on {socket.gethostname()}", found])

    # Without Arrow, which is among the libraries in doubt. A range has a partition for each core.
    first_rows = spark.range(2**12).where(F.monotonically_increasing_id() % 2**33 == 0)
    try:
        answers = first_rows.select(F.udf(faults, useArrow=False)("id")).collect()
    except SPARK_ERRORS as error:
        raise AdaptdivError(f"{_why_no_python(error)} {_SHIP}") from None
    for python, found in (json.loads(answer) for (answer,) in answers):
        if found:
            lines = "".join(f"\n  {fault}" for fault in sorted(found))
            raise AdaptdivError(
                f"The executors' Python, such as {python}, cannot run the job:{lines}\n{_SHIP}"
            )


def check_memory(spark: SparkSession, model_bytes: int) -> None:
    """Raise if a cluster's settings leave no room for a model. No JVM's heap depends on it."""

    def size(name: str, default: str = "0", unit: str = "m") -> int:
        number, own_unit = re.findall(
            r"(\d+)([kmgtb]?)", (setting(spark, name) or default).lower()
        )[0]
        return int(number) * 1024 ** "bkmgt".index(own_unit or unit)

    def require(name: str, needed: float, allowed: int) -> None:
        if 0 < allowed < needed:
            raise InputError(
                f"A model of {model_bytes / 2**20:,.0f} MB does not fit in this session's memory. "
                f"Set {name} to {math.ceil(needed / 2**20)}m or more."
            )

    fetched = model_bytes if is_connect(spark) else min(model_bytes, _BYTES_A_FETCH)
    name = "spark.driver.maxResultSize"
    require(name, 1.1 * fetched, size(name, "1g", "b"))
    # Each task's Python has the model, and as much again while it unpacks it.
    needed = (2 * model_bytes + 2**28) * int(setting(spark, "spark.executor.cores") or 1)
    require(
        "spark.executor.pyspark.memory", needed, python := size("spark.executor.pyspark.memory")
    )
    usual_factor = {"yarn": 0.1, "k8s": 0.4}.get(setting(spark, "spark.master").split(":")[0])
    if usual_factor and not python:  # these end a container that outgrows its heap and overhead
        heap = size("spark.executor.memory", "1g")
        factor = float(setting(spark, "spark.executor.memoryOverheadFactor") or usual_factor)
        overhead = size("spark.executor.memoryOverhead") or max(int(factor * heap), 384 * 2**20)
        require("spark.executor.memoryOverhead", needed, overhead + heap // 2)


def _has_no_name() -> bool:
    """Java takes the user's name and home from the passwd file, which may lack this uid."""
    try:
        return psutil.Process().username() == str(os.getuid())
    except AttributeError:  # Windows has no uids
        return False


def _import_paths() -> list[str]:
    """Where the workers find this package, and what the config names: a user's model or metric."""
    return [str(Path(adaptdiv_spark.__file__).parents[1]), str(Path.cwd())]


@contextmanager
def _standard_error_to(file: IO[bytes]) -> Iterator[None]:
    """A process that starts inside the block keeps writing to the file."""
    own = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(own, 2)
        os.close(own)


@contextmanager
def _children_ended_at_exit() -> Iterator[None]:
    """The JVM notices by itself that Python has ended, but late, and not while it is starting."""
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        atexit.register(_end, set(psutil.Process().children()) - before)


def _end(children: set[psutil.Process]) -> None:
    for child in children:
        with suppress(psutil.NoSuchProcess):
            family = [child, *child.children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.terminate()
            child.wait()


def _stop_with_parent() -> None:
    """A scheduler's SIGTERM reaches spark-submit's JVM, which does not pass it on to the driver."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _why_no_start(java: str, log: str) -> str:
    said = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', said)
    if not version or int(version[1]) < 17:
        return f"{java} is too old or does not run. {_INSTALL_JAVA}"
    return f"Spark did not start. It said:\n{log}"


def _why_no_python(error: Exception) -> str:
    pair = r"\(?(\d+)[., ]+(\d+)\)?"
    if found := re.search(rf"different version:? {pair} than that in driver:? {pair}", str(error)):
        return (
            f"The executors run Python {found[1]}.{found[2]}, but the driver runs "
            f"{found[3]}.{found[4]}. They must be the same."
        )
    program = re.search(r'Cannot run program "([^"]+)"', str(error))
    named = f", {program[1]}" if program else ""
    return f"The executors cannot start their Python{named}: {cause_of(error)}."
