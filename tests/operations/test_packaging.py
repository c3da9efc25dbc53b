import subprocess
import sys

import pytest

from adaptdiv_spark import AdaptdivError
from adaptdiv_spark.commands import package
from adaptdiv_spark.engine.spark import session as preflight


@pytest.mark.slow
def test_a_library_to_include_must_be_installed(adaptdiv, tmp_path):
    refused = adaptdiv("package", "--include", "no-such-library")
    assert (refused.status, "no-such-library" in refused.err.replace("_", "-")) == (2, True)
    assert not list((tmp_path / "dist").iterdir())


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_run_from_a_zip_whatever_the_home(tmp_path, writable):
    package.write_code(tmp_path / "code.zip")
    home = tmp_path / "home"
    if not writable:
        home.touch()  # not even root can make a folder in a file
    program = (
        "import pyarrow; from adaptdiv_spark import hashing; "
        "print(hashing.__file__, hashing.hash_ids(pyarrow.array(['a', 'b'])).size)"
    )
    environment = {"HOME": str(home), "PYTHONPATH": str(tmp_path / "code.zip")}

    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)

    assert said.decode().split() == [str(tmp_path / "code.zip/adaptdiv_spark/hashing.py"), "2"]
    assert bool(list(tmp_path.rglob("*.nbi"))) == writable


def test_the_preflight_names_a_missing_library(spark, monkeypatch):
    preflight.check_executors(spark)
    monkeypatch.setattr(preflight, "EXECUTOR_LIBRARIES", ["numba", "absent"])
    with pytest.raises(AdaptdivError, match=r"run the job:\n  absent is missing\nBuild"):
        preflight.check_executors(spark)


def test_the_preflight_names_another_version_of_the_package(spark, monkeypatch):
    monkeypatch.setattr(preflight, "__version__", "99.0")
    with pytest.raises(AdaptdivError, match="adaptdiv_spark is .*, but the driver's is 99.0"):
        preflight.check_executors(spark)
