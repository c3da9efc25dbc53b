"""The session of a command: embedded on this machine, or the one that spark-submit sets up."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from adaptdiv_spark.errors import AdaptdivError

_INSTALL_JAVA = (
    "Spark needs Java 17 or later. Install it with `sudo apt install default-jre-headless` "
    "(Debian, Ubuntu), `brew install openjdk@17` (macOS) or from https://adoptium.net, and put "
    "`java` on the PATH or set JAVA_HOME."
)

_JVM_OPTIONS = [
    "-XX:+UseParallelGC",
    # Cells die young. A small young generation reuses its pages, where a large one takes new ones.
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
    "spark.master": "local[*]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.defaultJavaOptions": " ".join(_JVM_OPTIONS),
    "spark.python.daemon.module": "adaptdiv_spark.daemon",
    "spark.executorEnv.OPENBLAS_NUM_THREADS": "1",
    # Workers keep the memory that they free: the next block needs as much, and new pages are slow.
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(2**25),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(2**29),
    "spark.buffer.size": str(2**20),
    "spark.task.maxDirectResultSize": "128m",
    "spark.rpc.message.maxSize": "256",
    # Nothing crosses a network, so compressing it would only cost time.
    "spark.shuffle.compress": "false",
    "spark.broadcast.compress": "false",
    "spark.sql.inMemoryColumnarStorage.compressed": "false",
    "spark.sql.execution.arrow.maxBytesPerBatch": "8MB",
    "spark.sql.session.timeZone": "UTC",
}


@contextlib.contextmanager
def own_session() -> Iterator[SparkSession]:
    """A session that is stopped at the end. One that is running already is used and left alone."""
    if running := SparkSession.getActiveSession():
        yield running
        return
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    spark = SparkSession.builder.getOrCreate() if submitted else embedded_session()
    try:
        yield spark
    finally:
        _stop(spark)


def embedded_session(**settings: str) -> SparkSession:
    """Spark inside this process: all cores, memory to suit the machine, and a quiet console."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home, "bin")) if home else None)
    if not java:
        raise AdaptdivError(
            f"Found no Java{f' in JAVA_HOME, {home}' if home else ''}. {_INSTALL_JAVA}"
        )
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    cores = os.cpu_count() or 1
    megabytes = min(2048 + 512 * cores, max(1024, psutil.virtual_memory().total // 2**20 // 3))
    sized = {
        "spark.app.name": "adaptdiv",
        "spark.driver.memory": os.environ.get("SPARK_DRIVER_MEMORY", f"{megabytes}m"),
        "spark.sql.shuffle.partitions": str(4 * cores),
        "spark.executorEnv.PYTHONPATH": str(Path(__file__).parents[2]),
    }
    conf = SparkConf().setAll(list((_EMBEDDED | sized | settings).items()))
    # The JVM logs to a file that is shown only if it does not start. Later errors reach Python.
    with tempfile.TemporaryFile() as log:
        try:
            gateway = SparkContext._gateway or launch_gateway(conf, {"stderr": log})
        except PySparkException:
            log.seek(0)
            raise AdaptdivError(_why_no_start(java, log.read().decode(errors="replace"))) from None
    return SparkSession(SparkContext(conf=conf, gateway=gateway))


def on_one_machine(spark: SparkSession) -> bool:
    return str(spark.sparkContext.master).split("[")[0] == "local"


def _stop(spark: SparkSession) -> None:
    """PySpark would wait up to a second for an idle thread of its own to notice the end."""
    server = vars(spark.sparkContext).pop("_accumulatorServer", None)
    spark.stop()
    if server:
        threading.Thread(target=server.shutdown, daemon=True).start()


def _why_no_start(java: str, log: str) -> str:
    said = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', said)
    if not version or int(version[1]) < 17:
        return f"{java} is too old or does not run. {_INSTALL_JAVA}"
    return f"Spark did not start. It said:\n{log[-2000:]}"
