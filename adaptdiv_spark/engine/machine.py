"""This process's cores and memory: a container's limits count, not its host's."""

import ctypes
import math
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

from threadpoolctl import ThreadpoolController

CONTROL_GROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")

_MALLOC_OPTIONS = {-1: 2**29, -2: 2**26, -3: 2**25}
"""M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD."""

_blas_lock, _blas_limits, _blas_holders = threading.Lock(), ExitStack(), 0


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def memory() -> int:
    """In bytes."""
    import psutil

    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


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
        _blas_limits.enter_context(_native_pools(len(sys.modules)).limit(limits=1, user_api="blas"))
        _blas_holders += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_holders -= 1
            if not _blas_holders:
                _blas_limits.close()


@lru_cache(1)
def _native_pools(modules: int) -> ThreadpoolController:
    """Finding them takes longer than a small pass, and only an import can add one."""
    return ThreadpoolController()


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for the process's control group and each above it that has them.

    Version 2 of control groups has the one controller "". No limit is written as `max` or -1.
    """
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                files = [CONTROL_GROUPS / controller / folder / name for name in names]
                if all(os.access(file, os.R_OK) for file in files):
                    words = " ".join(file.read_text() for file in files).split()
                    if all(word.isdigit() for word in words):
                        yield list(map(int, words))
