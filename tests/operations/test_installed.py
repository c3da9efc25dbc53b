"""Installed outside the checkout. The libraries are those at hand; only the package is built."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.shop import published, write_config, write_shop

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_demo_and_run_work(tmp_path, origin):
    def run(*command):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip, programs = [sys.executable, "-m", "pip"], tmp_path / "environment" / "bin"
    venv.create(programs.parent, symlinks=True)
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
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
