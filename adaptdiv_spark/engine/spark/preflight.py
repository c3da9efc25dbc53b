"""Finds out in seconds whether a cluster's executors can run the job."""

import re

import numpy as np
from py4j.protocol import Py4JJavaError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from adaptdiv_spark import __version__
from adaptdiv_spark.engine.spark.files import cause_of
from adaptdiv_spark.engine.spark.scans import literal
from adaptdiv_spark.engine.spark.session import on_one_machine
from adaptdiv_spark.errors import AdaptdivError

EXECUTOR_LIBRARIES = (
    "numba",
    "numpy",
    "pandas",
    "psutil",
    "pyarrow",
    "pydantic",
    "scipy",
    "threadpoolctl",
)

_SHIP = "Build the environment with `adaptdiv package`, and submit it as that command shows."


def check_executors(spark: SparkSession) -> None:
    """Raise unless a task on each core finds the driver's Python, package and libraries."""
    # Arrays travel pickled, which holds within a major version of NumPy.
    wanted = dict.fromkeys(EXECUTOR_LIBRARIES, "") | {
        "adaptdiv_spark": __version__,
        "numpy": np.__version__.split(".")[0] + ".",
    }

    # Nested, so that it is sent whole: the executors may be unable to import this module.
    def faults(_: int) -> list[tuple[str, str]]:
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
        return [(f"{sys.executable} on {socket.gethostname()}", fault) for fault in found]

    # An RDD, because a DataFrame's Python tasks need the very libraries that are in doubt.
    context = spark.sparkContext
    tasks = context.defaultParallelism
    try:
        found = context.parallelize(range(tasks), tasks).flatMap(faults).collect()
    except (PySparkException, Py4JJavaError) as error:
        raise AdaptdivError(f"{_why_no_python(error, context)} {_SHIP}") from None
    if found:
        lines = "".join(f"\n  {fault}" for fault in sorted({fault for _, fault in found}))
        raise AdaptdivError(
            f"The executors' Python, such as {found[0][0]}, cannot run the job:{lines}\n{_SHIP}"
        )


def executors_can_read(spark: SparkSession, uri: str) -> bool:
    """A `file:` path on a cluster works only on a shared disk. Elsewhere, lists would be lost."""
    if on_one_machine(spark) or not uri.startswith("file:"):
        return True
    try:
        return bool(spark.read.text(literal(uri)).collect())
    except (PySparkException, Py4JJavaError):
        return False


def _why_no_python(error: Exception, context: SparkContext) -> str:
    if other := re.search(r"different version:? \(?(\d+)[., ]+(\d+)", str(error)):
        return (
            f"The executors' {context.pythonExec} is Python {other[1]}.{other[2]}, but the driver "
            f"runs {context.pythonVer}. They must be the same."
        )
    return f"The executors cannot start their Python, {context.pythonExec}: {cause_of(error)}."
