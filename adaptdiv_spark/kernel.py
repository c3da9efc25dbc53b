"""How numba kernels are compiled, and kept on disk for the next process.

numba's own cache goes by a source file's path and time. It would miss an edit to a step in another
file, cannot be shipped, and fails on a damaged file or a full disk. Here a kernel's file is named
by a digest of all that decides its machine code, so it is valid wherever it is found.
"""

import functools
import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, compiler, runtime, serialize

Function = TypeVar("Function", bound=Callable[..., Any])

SHIPPED = "compiled"
"""The folder of the package in which `adaptdiv package` puts kernels."""
loaded: dict[str, bytes] = {}
"""The files of the kernels that this process has used, by name."""
on_first_compile: list[Callable[[], Any]] = []
"""These are called when this process first has to compile."""

_CONFIG: Any = numba.config
_IMPORT = re.compile(rf"^from ({__package__}[\w.]*) import (\([^)]*|.*)", re.MULTILINE)

# Enough freedom to vectorise sums and maxima. Infinity keeps its meaning: it marks barred items.
_FAST_MATH = {"nnan", "nsz", "contract", "reassoc"}
# Callers allocate all memory, so kernels run without numba's reference counting. They hold
# no lock either, so that the threads of the `process` engine run them side by side.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": _FAST_MATH,
}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk where there is a place to."""
    compiled = numba.njit(**_OPTIONS)(function)
    compiled._cache = _Cache(compiled)
    return cast(Function, compiled)


def step(function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def view(function: Function) -> Function:
    """A step that returns part of an array. Without reference counts, it must be inlined early."""
    return cast(Function, numba.njit(inline="always")(function))


class _Cache(caching.NullCache):
    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """The kernel for these types of arguments, compiled now if no whole file has it."""
        function, processor = self._dispatcher.py_func, target_context.codegen().magic_tuple()
        versions = (numba.__version__, sys.version_info[:2], _CONFIG.BOUNDSCHECK, _CONFIG.OPT)
        facts = (_digest(function.__module__), function.__qualname__, sig, processor, versions)
        name = f"{function.__name__}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.nbc"
        if found := _load(name, target_context):
            return found
        _announce()
        with ExitStack() as held:
            folder = _lock_in_writable_folder(name, held)
            if found := _load(name, target_context):  # another process was compiling it
                return found
            result = self._dispatcher._compiler.compile(
                *numba.core.sigutils.normalize_signature(sig)
            )
            if not result.library.has_dynamic_globals:
                data = serialize.dumps(result._reduce())
                loaded[name] = hashlib.sha256(data).digest() + data
                if folder:
                    _save(loaded[name], folder / name)
            return result


def _load(name: str, context: Any) -> Any:
    for folder in (resources.files(__package__) / SHIPPED, *_folders()):
        with suppress(OSError):
            data = (folder / name).read_bytes()
            if data[:32] == hashlib.sha256(data[32:]).digest():
                loaded[name] = data
                runtime.rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *pickle.loads(data[32:]))
    return None


def _save(data: bytes, path: Path) -> None:
    """If the disk is full, the next process compiles again."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _folders() -> Iterator[Path]:
    """Where kernels may be kept, in order of preference."""
    yield Path(_CONFIG.CACHE_DIR or Path(__file__).with_name("__pycache__"))
    with suppress(RuntimeError):  # a uid may have no home
        yield Path.home() / ".cache" / "adaptdiv"
    # Cached code is run, so nobody else may be able to write to this folder.
    with suppress(OSError, AttributeError):
        folder = Path(tempfile.gettempdir(), f"adaptdiv-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if (state := folder.lstat()).st_uid == os.getuid() and not state.st_mode & 0o022:
            yield folder


def _lock_in_writable_folder(name: str, held: ExitStack) -> Path | None:
    """Processes that need the same kernel take turns, so that only the first compiles it."""
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((path := folder / f"{name}.lock").open("w"))
            held.callback(path.unlink, missing_ok=True)
            with suppress(ImportError, OSError):  # Windows, and some network disks
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX)
            return folder
    return None


@functools.cache
def _announce() -> None:
    logging.getLogger("adaptdiv").info(
        "compiling: the first run on a machine takes longer, as it compiles the numerical code"
    )
    for call in on_first_compile:
        call()


@functools.cache
def _digest(module: str) -> str:
    """Of the module's source, and of all that it imports from this package, however indirectly."""
    found, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            for parent, names in _IMPORT.findall(_source(name)):
                waiting += [parent, *(f"{parent}.{own}" for own in re.findall(r"\w+", names))]
    return hashlib.sha256("".join(map(_source, sorted(found))).encode()).hexdigest()


@functools.cache
def _source(module: str) -> str:
    """Empty for a name that is no module."""
    if not module.startswith(__package__):  # a user's own kernel
        with suppress(OSError, TypeError):
            return inspect.getsource(sys.modules[module])
        return uuid.uuid4().hex  # in a notebook there is no file, and nothing can be reused
    file = resources.files(__package__).joinpath("/".join(module.split(".")[1:]) + ".py")
    return file.read_text("utf-8") if file.is_file() else ""
