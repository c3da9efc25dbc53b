"""Builds what spark-submit ships: an entry script, the code, and an environment with both.

The environment holds libraries and no interpreter. Its `python` starts the machine's own, so it
can be built from any installation, editable or not, and unpacked at any path.
"""

import importlib.metadata
import importlib.util
import io
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import adaptdiv_spark
from adaptdiv_spark.engine.spark.preflight import EXECUTOR_LIBRARIES
from adaptdiv_spark.errors import InputError

SCRIPT, CODE, ENVIRONMENT = "adaptdiv_job.py", "adaptdiv_spark.zip", "adaptdiv_environment.tar.gz"
LIBRARIES = (*EXECUTOR_LIBRARIES, "jinja2", "scikit-learn", "sqlglot", "tomlkit")
"""All that the package requires but PySpark: a driver inside the cluster uses the archive too."""

_FROM_THE_CLUSTER = {"pyspark", "py4j"}
_SOURCE = Path(adaptdiv_spark.__file__).parent
_SCRIPT_TEXT = '''"""spark-submit [...] adaptdiv_job.py COMMAND CONFIG"""

import sys

from adaptdiv_spark.cli import main

sys.exit(main())
'''
_LAUNCHER_TEXT = f"""#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}$here/libraries"
exec "${{ADAPTDIV_PYTHON:-python{sys.version_info.major}.{sys.version_info.minor}}}" "$@"
"""


def build(folder: Path, further_libraries: Iterable[str] = ()) -> None:
    """Write the three files. Each replaces an earlier one only once all are whole."""
    libraries = with_requirements([*LIBRARIES, *further_libraries])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, SCRIPT).write_text(_SCRIPT_TEXT)
            write_code(Path(scratch, CODE))
            _write_environment(Path(scratch, ENVIRONMENT), libraries)
            for name in (SCRIPT, CODE, ENVIRONMENT):
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"Cannot build in {folder}: {error}. Use another --output.") from None


def write_code(path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(_SOURCE.rglob("*")):
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(_SOURCE.parent))


def with_requirements(names: Iterable[str]) -> dict[str, importlib.metadata.Distribution]:
    """The installed libraries of these names, and all that they need."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found: dict[str, importlib.metadata.Distribution] = {}
    waiting = [(name, "") for name in names]
    seen = set()
    while waiting:
        name, extra = waiting.pop()
        name = canonicalize_name(name)
        if name in _FROM_THE_CLUSTER or (name, extra) in seen:
            continue
        seen.add((name, extra))
        try:
            found[name] = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            raise InputError(f"{name} is not installed in {sys.prefix}. Install it.") from None
        for need in map(Requirement, found[name].requires or []):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                waiting += [(need.name, wanted) for wanted in need.extras or [""]]
    return found


def _write_environment(path: Path, libraries: dict[str, importlib.metadata.Distribution]) -> None:
    files = dict(entry for library in libraries.values() for entry in _files_of(library))
    with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
        launcher = tarfile.TarInfo("python")
        launcher.size, launcher.mode = len(_LAUNCHER_TEXT), 0o755
        archive.addfile(launcher, io.BytesIO(_LAUNCHER_TEXT.encode()))
        archive.add(_SOURCE, f"libraries/{_SOURCE.name}")
        for name, file in sorted(files.items()):
            archive.add(file, f"libraries/{name}")


def _files_of(library: importlib.metadata.Distribution) -> Iterator[tuple[Path, Path]]:
    """Each file's place among the libraries, and its place here. Bytecode speeds the start."""
    origin = library.read_text("direct_url.json") or ""
    if library.files is None or '"editable":true' in origin.replace(" ", ""):
        raise InputError(
            f"{library.name} is editable or does not list its files, so it cannot be shipped. "
            "Install it with a plain `pip install`."
        )
    root = Path(str(library.locate_file("")))
    for entry in library.files:
        names = [Path(entry)]
        if entry.suffix == ".py":
            names.append(Path(importlib.util.cache_from_source(str(entry))))
        if ".." not in entry.parts:
            yield from ((name, root / name) for name in names if (root / name).is_file())
