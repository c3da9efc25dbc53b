"""How numba kernels are compiled and cached."""

import functools
import hashlib
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough freedom to vectorise sums and maxima. Infinity keeps its meaning: it marks barred items.
_FAST_MATH = {"nnan", "nsz", "contract", "reassoc"}
# Callers allocate all memory, so kernels run without numba's reference counting.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "fastmath": _FAST_MATH}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk where there is a place to."""
    # numba notices edits to a kernel's own file only, but steps come from its neighbours too.
    function.__qualname__ += "_" + _digest(function.__module__.rpartition(".")[0])
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
        # For a package in a zip, numba picks a folder in the home without trying it.
        folder = Path(compiled.stats.cache_path)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (RuntimeError, OSError):
        compiled = numba.njit(**_OPTIONS)(function)
    return cast(Function, compiled)


def step(function: Function) -> Function:
    """Compile a function into the kernels of the same folder that call it."""
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def view(function: Function) -> Function:
    """A step that returns part of an array. Without reference counts, it must be inlined early."""
    return cast(Function, numba.njit(inline="always")(function))


def instruction(function: Callable[..., Any]) -> Callable[..., Any]:
    """A step that emits LLVM code. Callers leave out its first argument, the typing context."""
    return numba.extending.intrinsic(function)


@functools.cache
def _digest(package: str) -> str:
    files = sorted(resources.files(package).iterdir(), key=lambda file: file.name)
    sources = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(sources).hexdigest()[:8]
