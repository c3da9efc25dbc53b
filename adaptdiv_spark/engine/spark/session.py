"""The session of a job that was given none: spark-submit's, a Connect server's, or embedded."""

import atexit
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
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
from pyspark.sql import SparkSession

import adaptdiv_spark
from adaptdiv_spark.engine import machine
from adaptdiv_spark.engine.spark.failures import SPARK_ERRORS, cause_of
from adaptdiv_spark.engine.spark.hadoop import log_in
from adaptdiv_spark.engine.spark.preflight import check_version
from adaptdiv_spark.errors import AdaptdivError

_INSTALL_JAVA = (
    "Spark needs Java 17 or later. Install it with `sudo apt install default-jre-headless` "
    "(Debian, Ubuntu), `brew install openjdk@17` (macOS) or from https://adoptium.net, and put "
    "`java` on the PATH or set JAVA_HOME."
)

_JVM_OPTIONS = [
    "-XX:+UseParallelGC",
    # Blobs die young. A small young generation reuses its pages, where a large one takes new ones.
    "-Xmn256m",
    # Most of Spark runs too briefly to repay the optimising compiler, which takes a whole core.
    "-XX:Tier4InvocationThreshold=500000",
    "-XX:Tier4MinInvocationThreshold=60000",
    "-XX:Tier4CompileThreshold=1500000",
    "-XX:Tier4BackEdgeThreshold=1000000",
    "-XX:+IgnoreUnrecognizedVMOptions",  # the next is for Linux only
    "-XX:+UseTransparentHugePages",
]
_EMBEDDED = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.defaultJavaOptions": " ".join(_JVM_OPTIONS),
    "spark.python.daemon.module": "adaptdiv_spark.daemon",
    "spark.executorEnv.OPENBLAS_NUM_THREADS": "1",
    "spark.buffer.size": str(2**20),
    "spark.task.maxDirectResultSize": "128m",
    "spark.driver.maxResultSize": "0",
    "spark.rpc.message.maxSize": "256",
    # Nothing crosses a network, so compressing it would only cost time.
    "spark.shuffle.compress": "false",
    "spark.broadcast.compress": "false",
    "spark.sql.inMemoryColumnarStorage.compressed": "false",
    "spark.sql.execution.arrow.maxBytesPerBatch": "8MB",
    "spark.sql.session.timeZone": "UTC",
}


@contextmanager
def own_session(needed_by: str = "This job") -> Iterator[SparkSession]:
    """A session that is stopped at the end. One that is running already is used and left alone."""
    check_version()
    if running := SparkSession.getActiveSession():
        yield running
        return
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        _stop_with_parent()
    if "PYSPARK_GATEWAY_PORT" in os.environ or os.environ.get("SPARK_REMOTE"):
        try:
            spark = SparkSession.builder.getOrCreate()
        except (ImportError, *SPARK_ERRORS) as error:
            raise AdaptdivError(f"Spark did not start: {cause_of(error)}.") from None
    else:
        spark = embedded_session(needed_by)
    try:
        yield spark
    finally:
        with suppress(*SPARK_ERRORS):
            spark.stop()


def embedded_session(needed_by: str = "This job", **settings: str) -> SparkSession:
    """Spark inside this process: its cores and a share of its memory, and a quiet console."""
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
    if nameless:
        log_in(spark, os.environ["SPARK_USER"])
    return spark


def is_connect(spark: SparkSession) -> bool:
    return any(".connect." in kind.__module__ for kind in type(spark).__mro__)


def on_one_machine(spark: SparkSession) -> bool:
    with suppress(*SPARK_ERRORS):  # serverless compute hides the master
        return str(spark.conf.get("spark.master")).split("[")[0] == "local"
    return False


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
