import re
import subprocess
import sys

import numba
import pytest

from adaptdiv_spark import AdaptdivError, InputError
from adaptdiv_spark.commands import package
from adaptdiv_spark.engine.spark import session as preflight
from adaptdiv_spark.kernel import kernel


@pytest.mark.slow
def test_a_library_to_include_must_be_installed(adaptdiv, tmp_path):
    refused = adaptdiv("package", "--include", "no-such-library")
    assert (refused.status, "no-such-library" in refused.err.replace("_", "-")) == (2, True)
    assert not list((tmp_path / "dist").iterdir())


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_run_from_a_zip_whatever_the_home(tmp_path, writable, monkeypatch):
    monkeypatch.setattr("adaptdiv_spark.kernel.loaded", {})
    package.write_code(tmp_path / "code.zip")
    home = tmp_path / "home"
    if not writable:
        home.touch()  # not even root can make a folder in a file
    program = (
        "import pyarrow; from adaptdiv_spark import hashing; "
        "print(hashing.__file__, hashing.hash_ids(pyarrow.array(['a', 'b'])).size)"
    )
    (tmp_path / "tmp").mkdir()
    environment = {
        "HOME": str(home),
        "TMPDIR": str(tmp_path / "tmp"),
        "PYTHONPATH": str(tmp_path / "code.zip"),
    }

    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)

    assert said.decode().split() == [str(tmp_path / "code.zip/adaptdiv_spark/hashing.py"), "2"]
    kept = {file.relative_to(tmp_path).parts[0] for file in tmp_path.rglob("*.nbc")}
    assert kept == {"home" if writable else "tmp"}


def test_a_damaged_kernel_is_compiled_again(tmp_path, monkeypatch):
    def double(number):
        return 2 * number

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert kernel(double)(2) == 4
    [file] = tmp_path.iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9], whole[:99] + bytes(50) + whole[149:]):
        file.write_bytes(damaged)
        assert kernel(double)(3) == 6
        assert file.read_bytes() != damaged
    written = file.stat().st_mtime_ns
    assert (kernel(double)(4), file.stat().st_mtime_ns) == (8, written)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"spark.driver.maxResultSize": "20m"}, "spark.driver.maxResultSize"),
        ({"spark.executor.pyspark.memory": "512"}, "spark.executor.pyspark.memory"),
        ({"spark.master": "yarn", "spark.executor.cores": "4"}, "spark.executor.memoryOverhead"),
    ],
)
def test_a_setting_that_leaves_no_room_for_the_model_is_named(monkeypatch, settings, name):
    monkeypatch.setattr(preflight, "setting", lambda _, key: settings.get(key, ""))
    with pytest.raises(InputError, match=f"Set {name} to") as raised:
        preflight.check_memory(None, 2**29)
    settings = settings | {name: re.findall(r"to (\d+m)", str(raised.value))[0]}
    preflight.check_memory(None, 2**29)


def test_the_preflight_names_a_missing_library(spark, monkeypatch):
    preflight.check_executors(spark)
    monkeypatch.setattr(preflight, "EXECUTOR_LIBRARIES", ["numba", "absent"])
    with pytest.raises(AdaptdivError, match=r"run the job:\n  absent is missing\nBuild"):
        preflight.check_executors(spark)


def test_the_preflight_names_another_version_of_the_package(spark, monkeypatch):
    monkeypatch.setattr(preflight, "__version__", "99.0")
    with pytest.raises(AdaptdivError, match="adaptdiv_spark is .*, but the driver's is 99.0"):
        preflight.check_executors(spark)
