"""Starts the engine that a job asks for. Only here does the rest of the package meet Spark."""

import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.engine.process import ProcessEngine
from adaptdiv_spark.errors import AdaptdivError


def started_by_spark() -> bool:
    """Whether the program runs under spark-submit, or has been pointed at a Connect server."""
    return any(os.environ.get(name) for name in ("PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"))


def is_spark_frame(table: Any) -> bool:
    return "pyspark" in sys.modules and hasattr(type(table), "mapInArrow")


def start_engine(session: Any, spark_because: str | None, scratch: str) -> Engine:
    """Spark if there is a reason for it, on the caller's session if there is one.

    `scratch` is a folder that Spark Connect may fill for as long as the engine is open.
    """
    if not spark_because:
        return ProcessEngine()
    if not find_spec("pyspark"):
        raise AdaptdivError(
            f"{spark_because} needs Spark, and this Python has no pyspark. In the project's "
            'folder, run: pip install ".[spark]"'
        )

    from adaptdiv_spark.engine.spark import SparkEngine
    from adaptdiv_spark.engine.spark.session import own_session

    with ExitStack() as stack:
        spark = session or stack.enter_context(own_session(spark_because))
        engine = SparkEngine(spark, scratch)
        engine.resources.enter_context(stack.pop_all())
        return engine
