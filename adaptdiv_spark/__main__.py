"""The `adaptdiv` program: `cli.main`, in a process that is set up for one batch job."""

import gc
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from adaptdiv_spark import cli
from adaptdiv_spark.engine import machine

_MAKING_LISTS = {"demo", "run", "recommend", "evaluate", "tune", "similar"}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    machine.keep_freed_memory()
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # else idle threads spin on busy cores
    gc.set_threshold(500_000)  # imports make many objects to search, and little garbage
    with ExitStack() as at_the_end:
        if _MAKING_LISTS.intersection(arguments[:1]):
            from adaptdiv_spark import kernel

            kernel.on_first_compile.append(lambda: _compile_alongside(at_the_end))
        status = cli.main(arguments)
    gc.freeze()  # nor need they be searched at the exit
    return status


def _compile_alongside(at_the_end: ExitStack) -> None:
    """numba compiles on one thread, so a second process takes the kernels that come later."""
    if machine.cores() > 1:
        command, silent = [sys.executable, "-m", __package__, "compile"], subprocess.DEVNULL
        helper = at_the_end.enter_context(subprocess.Popen(command, stdout=silent, stderr=silent))
        at_the_end.callback(helper.kill)


if __name__ == "__main__":
    sys.exit(main())
