"""This process's cores and memory: a container's limits count, not its host's."""

import ctypes
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from threadpoolctl import ThreadpoolController

CONTROL_GROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")

_MALLOC_OPTIONS = {-1: 2**29, -2: 2**26, -3: 2**25}
"""M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD."""

_blas_lock, _blas_limits, _blas_holders = threading.Lock(), ExitStack(), 0


def cores() -> int:
    """joblib reads the affinity and the container's quota."""
    from joblib import cpu_count

    return cpu_count()


def memory() -> int:
    """In bytes."""
    import psutil

    # Version 2 of control groups has the one controller "". Each group above ours limits us too.
    limits = [psutil.virtual_memory().total]
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []:
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # no limit is written as `max`
                    limits.append(int((CONTROL_GROUPS / controller / folder / name).read_text()))
    return min(limits)


def keep_freed_memory() -> None:
    """Have glibc keep what a block frees: the next needs as much, and new pages are slow."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit holds for the whole process, so only the last of several callers lifts it."""
    global _blas_holders
    with _blas_lock:
        pools = _native_pools(len(sys.modules)).select(user_api="blas")
        _blas_limits.callback(_leave, pools.limit(limits=1))
        _leave(pools.limit())
        _blas_holders += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_holders -= 1
            if not _blas_holders:
                _blas_limits.close()


def _leave(limit: AbstractContextManager[object]) -> None:
    """Restore what was there before the limit. threadpoolctl 3.8 lets only one thread change
    OpenBLAS until that thread leaves a limit, so leaving an empty one lets any thread lift ours."""
    with limit:
        pass


@lru_cache(1)
def _native_pools(modules: int) -> ThreadpoolController:
    """Finding them takes longer than a small pass, and only an import can add one."""
    return ThreadpoolController()
