"""Finds out in seconds whether a session and its executors can run the job."""

import json
import re

import numpy as np
import pyspark
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from adaptdiv_spark import __version__
from adaptdiv_spark.engine.spark.failures import SPARK_ERRORS, cause_of
from adaptdiv_spark.errors import AdaptdivError

OLDEST_SPARK, FIRST_UNKNOWN_SPARK = (3, 5), (5, 0)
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
