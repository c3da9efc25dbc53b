"""One module a command: it takes the parsed options, calls a workflow and prints.

A command imports its workflow only once its config has passed, so that a mistake is told at once.
"""

from argparse import Namespace
from typing import TYPE_CHECKING

from adaptdiv_spark.config import load_config

if TYPE_CHECKING:
    from adaptdiv_spark.dataset.job import Job


def job_of(options: Namespace, reads: bool = True) -> "Job":
    """The job of the command's config. One that `reads` no table may need no Spark."""
    as_of = [f"interactions.as_of={options.as_of}"] if options.as_of else []
    config = load_config(options.config, [*options.set, *as_of])

    from adaptdiv_spark.dataset.job import Job

    return Job(None, config, reads=reads)
