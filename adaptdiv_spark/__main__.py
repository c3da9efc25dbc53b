"""The `adaptdiv` program: `cli.main`, in a process that is set up for one batch job."""

import gc
import os
import sys
from collections.abc import Sequence

from adaptdiv_spark import cli
from adaptdiv_spark.engine.machine import keep_freed_memory


def main(arguments: Sequence[str] | None = None) -> int:
    keep_freed_memory()
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # else idle threads spin on busy cores
    gc.set_threshold(500_000)  # imports make many objects to search, and little garbage
    status = cli.main(arguments)
    gc.freeze()  # nor need they be searched at the exit
    return status


if __name__ == "__main__":
    sys.exit(main())
