"""Logs how a stage is going, so that a long one is never silent."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("adaptdiv")


class Progress:
    def __init__(self, status: Callable[[], str]) -> None:
        self._status = status
        self._open: list[str] = []
        self.detail = ""
        """Said in place of the count of tasks, while the stage lasts."""

    @contextmanager
    def showing(self, stage: str) -> Iterator[None]:
        start, done = time.perf_counter(), threading.Event()

        def beat() -> None:
            while not done.wait(_SECONDS_BETWEEN_LINES):
                if self._open[-1:] == [stage]:
                    elapsed = time.perf_counter() - start
                    log.info("%s: %s, %.0f s so far", stage, self.detail or self._status(), elapsed)

        self._open.append(stage)
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._open.pop()
            self.detail = ""
        log.info("%s: done in %.1f s", stage, time.perf_counter() - start)
