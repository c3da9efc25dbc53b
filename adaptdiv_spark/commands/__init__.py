"""One module a command: it takes the parsed options, calls the pipeline and prints.

A command imports the pipeline only once its config has passed, so that a mistake is told at once.
"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from adaptdiv_spark.config import Config, load_config

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@contextmanager
def configured(options: Namespace) -> Iterator[tuple["SparkSession", Config]]:
    """The command's config and, once that is valid, its session."""
    as_of = [f"interactions.as_of={options.as_of}"] if options.as_of else []
    config = load_config(options.config, [*options.set, *as_of])

    from adaptdiv_spark.engine.spark.session import own_session

    with own_session() as spark:
        yield spark, config
