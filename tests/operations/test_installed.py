"""Installed outside the checkout, and beside the libraries that a platform already has."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import adaptdiv_spark as api
from tests import servers
from tests.shop import published, record_of, write_config, write_shop

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PLATFORM = {
    "numpy": "1.26.4",
    "pandas": "1.5.3",
    "scipy": "1.11.4",
    "scikit-learn": "1.2.2",
    "matplotlib": "3.7.2",
}
"""The older of Databricks 16.4's and Fabric 1.3's. With pyarrow 14, which must be replaced."""


@pytest.fixture
def run(tmp_path):
    """Run a command in `tmp_path`, where the checkout cannot be imported but its kernels serve."""
    environment = {"NUMBA_CACHE_DIR": str(ROOT / "adaptdiv_spark/__pycache__"), **os.environ}
    environment.pop("PYTHONPATH", None)

    def command(*arguments, **variables):
        done = subprocess.run(
            arguments, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return command


def python_with(run, folder, *libraries):
    """A new environment that has these libraries, and into which pip then installs the project."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, *libraries)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", f"git+{ROOT.as_uri()}")
    return python


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="these versions have no wheels for it")
def test_a_platform_with_numpy_1_keeps_working(run, tmp_path):
    pins = [f"{name}=={version}" for name, version in PLATFORM.items()]
    python = python_with(run, tmp_path / "environment", *pins, "pyarrow==14.0.2")

    program = "import matplotlib.pyplot, pandas, pyarrow.parquet, scipy.sparse, sklearn.cluster; "
    program += f"from importlib.metadata import version; print(*map(version, {list(PLATFORM)}))"
    assert run(python, "-c", program).split() == list(PLATFORM.values())
    assert "3,000 users" in run(python.with_name("adaptdiv"), "demo")


def test_a_connect_client_with_pandas_3_needs_no_py4j(run, tmp_path):
    import pyspark

    client = f"pyspark-client=={pyspark.__version__}"
    python = python_with(run, tmp_path / "environment", client, "pandas==3.*")
    config = write_shop(tmp_path)
    api.run(None, config | {"output": {"path": str(tmp_path / "reference")}})
    program = """
import importlib.util, sys, pandas as pd, adaptdiv_spark
assert pd.__version__.startswith("3") and not importlib.util.find_spec("py4j")
log = pd.read_csv("log.csv", dtype={"userId": object, "offerId": object})
adaptdiv_spark.run(None, sys.argv[1], interactions=log)
"""
    path = write_config(tmp_path, config | {"engine": "spark"})
    (tmp_path / "program.py").write_text(program)  # PySpark takes `-c` for a doctest

    with servers.connect_server(tmp_path, {"spark.master": "local[2]"}) as url:
        run(python, "program.py", path, SPARK_REMOTE=url)

    assert record_of(tmp_path / "out")["engine"] == "spark"
    assert_frame_equal(published(tmp_path / "out"), published(tmp_path / "reference"))


def test_demo_and_run_work_from_a_wheel(run, tmp_path):
    """The libraries are those at hand; only the package is built."""
    pip, programs = [sys.executable, "-m", "pip"], tmp_path / "environment" / "bin"
    venv.create(programs.parent, symlinks=True)
    run("git", "clone", ROOT, "checkout")  # so that building leaves nothing in the real one
    run(*pip, "wheel", "--no-deps", "./checkout")
    [source] = tmp_path.glob("*.whl")
    run(*pip, "--python", programs / "python", "install", "--no-deps", source)
    [own] = programs.parent.glob("lib/*/site-packages")
    (own / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    where = run(programs / "python", "-c", "import adaptdiv_spark as a; print(a.__file__)")
    assert where.startswith(str(own))
    assert "Served 3,000 users" in run(programs / "adaptdiv", "demo")
    run(programs / "adaptdiv", "run", write_config(tmp_path, write_shop(tmp_path)))
    assert published(tmp_path / "out").user.nunique() == 300
