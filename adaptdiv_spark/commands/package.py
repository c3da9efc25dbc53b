"""`adaptdiv package`: build what spark-submit ships to a cluster.

The environment holds libraries and no interpreter. Its `python` starts the machine's own, so it
can be unpacked at any path. pex copies the libraries from this installation, with no network.
"""

import compileall
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from argparse import Namespace
from collections.abc import Iterable
from importlib.metadata import requires
from pathlib import Path

import adaptdiv_spark
from adaptdiv_spark import kernel
from adaptdiv_spark.commands.compile import compile_kernels
from adaptdiv_spark.errors import InputError, require_extra
from adaptdiv_spark.report.console import print_table

SCRIPT, CODE, ENVIRONMENT = "adaptdiv_job.py", "adaptdiv_spark.zip", "adaptdiv_environment.tar.gz"

_PURPOSES = {
    SCRIPT: "the script to submit",
    ENVIRONMENT: "the code and its libraries, for --archives",
    CODE: "the code alone, for --py-files, where the cluster has the libraries",
}
_SOURCE = Path(adaptdiv_spark.__file__).parent
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_SCRIPT_TEXT = '''"""spark-submit [...] adaptdiv_job.py COMMAND CONFIG"""

import sys

from adaptdiv_spark.__main__ import main

sys.exit(main())
'''
_LAUNCHER_TEXT = f"""#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}$here/libraries"
exec "${{ADAPTDIV_PYTHON:-{_PYTHON}}}" "$@"
"""


def main(options: Namespace) -> None:
    require_extra("cluster", ["pex"], "adaptdiv package")
    folder = Path(options.output)
    compile_kernels()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, SCRIPT).write_text(_SCRIPT_TEXT)
            write_code(Path(scratch, CODE))
            _write_environment(Path(scratch, ENVIRONMENT), options.include)
            for name in _PURPOSES:  # earlier files are replaced only once all are whole
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"Cannot build in {folder}: {error}. Use another --output.") from None
    sizes = {name: f"{(folder / name).stat().st_size / 1e6:.1f} MB" for name in _PURPOSES}
    print_table([[folder / name, sizes[name], _PURPOSES[name]] for name in _PURPOSES], indent=0)
    print(
        f"\nThe cluster must be {platform.system()} on {platform.machine()}, with {_PYTHON} on its "
        "PATH. Submit with:\n\n"
        "spark-submit --master MASTER \\\n"
        f"  --archives {shlex.quote(f'{folder / ENVIRONMENT}#environment')} \\\n"
        "  --conf spark.log.level=WARN \\\n"
        "  --conf spark.pyspark.python=./environment/python \\\n"
        f"  --conf spark.pyspark.driver.python={shlex.quote(sys.executable)} \\\n"
        f"  {shlex.quote(str(folder / SCRIPT))} run CONFIG"
    )


def write_code(path: Path) -> None:
    """The package, with the compiled kernels that this process has used."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(_SOURCE.rglob("*")):
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(_SOURCE.parent))
        for name, data in kernel.loaded.items():
            if not (_SOURCE / kernel.SHIPPED / name).exists():
                archive.writestr(f"{_SOURCE.name}/{kernel.SHIPPED}/{name}", data)


def _write_environment(path: Path, further: Iterable[str]) -> None:
    root = path.with_name("environment")
    required = [need for need in requires("adaptdiv_spark") or [] if "extra ==" not in need]
    command = [sys.executable, "-m", "pex.cli", "venv", "create", *required, *further]
    command += ["--venv-repository", sys.prefix, "--exclude", "pyspark", "--compile"]
    command += ["--layout", "flat", "--dest-dir", str(root / "libraries")]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise InputError(
            f"The libraries cannot be copied from {sys.prefix}. Install each with a plain "
            f"`pip install`. pex said:\n{done.stderr.strip()[-1000:]}"
        )
    shutil.unpack_archive(path.with_name(CODE), root / "libraries")
    compileall.compile_dir(root / "libraries" / _SOURCE.name, quiet=1)
    (root / "python").write_text(_LAUNCHER_TEXT)
    (root / "python").chmod(0o755)
    with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
        for name in ("python", "libraries"):
            archive.add(root / name, name)
