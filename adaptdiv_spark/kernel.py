"""How numba kernels are compiled and cached."""

import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_CONFIG: Any = numba.config
_IMPORT = re.compile(rf"^from ({__package__}[\w.]*) import (\([^)]*|.*)", re.MULTILINE)

# Enough freedom to vectorise sums and maxima. Infinity keeps its meaning: it marks barred items.
_FAST_MATH = {"nnan", "nsz", "contract", "reassoc"}
# Callers allocate all memory, so kernels run without numba's reference counting. They hold
# no lock either, so that the threads of the `process` engine run them side by side.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": _FAST_MATH,
}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk where there is a place to."""
    # numba notices edits to a kernel's own file only, but steps and constants come from others.
    function.__qualname__ += "_" + _digest(function.__module__)
    for folder in (_usual_folder, _private_folder):
        with suppress(RuntimeError, OSError):
            return cast(Function, _cached_in(folder(), function))
    return cast(Function, numba.njit(**_OPTIONS)(function))


def step(function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def view(function: Function) -> Function:
    """A step that returns part of an array. Without reference counts, it must be inlined early."""
    return cast(Function, numba.njit(inline="always")(function))


def instruction(function: Callable[..., Any]) -> Callable[..., Any]:
    """A step that emits LLVM code. Callers leave out its first argument, the typing context."""
    return numba.extending.intrinsic(function)


def _cached_in(folder: str, function: Callable[..., Any]) -> Any:
    """Raises if the folder cannot be written."""
    own, _CONFIG.CACHE_DIR = _CONFIG.CACHE_DIR, folder
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        _CONFIG.CACHE_DIR = own
    # For a package in a zip, numba picks a folder in the home without trying it.
    Path(compiled.stats.cache_path).mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=compiled.stats.cache_path).close()
    return compiled


def _usual_folder() -> str:
    """If it is empty, numba takes a folder beside the code, or else in the home."""
    if not (_CONFIG.CACHE_DIR or os.access(Path(__file__).parent, os.W_OK)):
        Path.home()  # raises if there is none, where numba would make a folder named ~
    return _CONFIG.CACHE_DIR


def _private_folder() -> str:
    """For a uid without a home. Cached code is run, so nobody else may be able to write there."""
    folder = Path(tempfile.gettempdir(), f"adaptdiv-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (state := folder.lstat()).st_uid != os.getuid() or state.st_mode & 0o022:
        raise PermissionError(folder)
    return str(folder)


@functools.cache
def _digest(module: str) -> str:
    """Of the module's source, and of all that it imports from this package, however indirectly."""
    found, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            for parent, names in _IMPORT.findall(_source(name)):
                waiting += [parent, *(f"{parent}.{own}" for own in re.findall(r"\w+", names))]
    return hashlib.sha256("".join(map(_source, sorted(found))).encode()).hexdigest()[:8]


@functools.cache
def _source(module: str) -> str:
    """Empty for a name that is no file of this package."""
    file = resources.files(__package__).joinpath("/".join(module.split(".")[1:]) + ".py")
    return file.read_text("utf-8") if file.is_file() else ""
