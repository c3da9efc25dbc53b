"""The places where teams run the job, each set up for real on this machine."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import adaptdiv_spark as api
from tests import servers
from tests.shop import published, record_of, write_config, write_shop

ADAPTDIV = [sys.executable, "-m", "adaptdiv_spark"]

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounts and other uids need root")


def run(*command, **options):
    options = {"env": servers.submit_environment(), "capture_output": True, "text": True} | options
    return subprocess.run(list(map(str, command)), **options)


@pytest.fixture
def config(tmp_path):
    """Its lists, from the `process` engine, are in `reference`."""
    config = write_shop(tmp_path)
    api.run(None, config | {"output": {"path": str(tmp_path / "reference")}})
    return write_config(tmp_path, config)


def test_the_demo_needs_no_java_and_no_pyspark(tmp_path):
    environment = {"PATH": str(tmp_path), "PYTHONPATH": str(servers.ROOT)}
    done = run(
        sys.executable, "-X", "importtime", *ADAPTDIV[1:], "demo", cwd=tmp_path, env=environment
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert "pyspark" not in done.stderr


def test_an_unsupported_spark_is_named(adaptdiv, config, monkeypatch):
    monkeypatch.setattr("pyspark.__version__", "3.4.4")
    refused = adaptdiv("run", config, "--set", "engine=spark")
    assert (refused.status, "Spark 3.4.4 is not supported" in refused.err) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["command", "spark-submit"])
def test_spark_gives_the_same_lists(config, tmp_path, way):
    submit = [servers.spark_submit(), "--master", "local[1]", servers.ROOT / "jobs/run.py", config]
    done = run(
        *(submit if way == "spark-submit" else [*ADAPTDIV, "run", config, "--set", "engine=spark"])
    )
    assert done.returncode == 0, done.stderr[-3000:] + done.stdout
    assert record_of(tmp_path / "out")["engine"] == "spark"
    assert_frame_equal(published(tmp_path / "out"), published(tmp_path / "reference"))


@pytest.mark.slow
@as_root
def test_a_connect_client_need_not_see_the_servers_disk(tmp_path):
    """The server has `real` mounted on `mount`, in a namespace of its own."""
    real, mount = tmp_path / "real", tmp_path / "mount"
    real.mkdir(), mount.mkdir()
    reference = write_shop(real, output={"path": str(tmp_path / "reference")})
    api.run(None, reference)
    config = write_config(tmp_path, write_shop(real))
    config.write_text(config.read_text().replace(str(real), str(mount)))
    mounted = ["unshare", "--mount", "sh", "-c", f'mount --bind {real} {mount} && exec "$@"', "sh"]
    if run(*mounted, "true").returncode:
        pytest.skip("this machine allows no mount namespace")

    with servers.connect_server(tmp_path, {"spark.master": "local[2]"}, mounted) as url:
        no_java = {"PATH": str(mount), "JAVA_HOME": str(mount)}
        environment = os.environ | no_java | {"SPARK_REMOTE": url, "PYTHONPATH": str(servers.ROOT)}
        done = run(*ADAPTDIV, "run", config, env=environment)

    assert done.returncode == 0, done.stderr
    assert not list(mount.iterdir())
    assert_frame_equal(published(real / "out"), published(tmp_path / "reference"))


@pytest.mark.slow
@as_root
@pytest.mark.parametrize("engine", ["process", "spark"])
def test_a_uid_without_a_passwd_entry(engine):
    """It may read as root does, because this Python may be installed in root's home."""
    reads = "+dac_read_search"
    stranger = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    stranger += [f"--inh-caps={reads}", f"--ambient-caps={reads}"]
    kept = ("PATH", "JAVA_HOME")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        config = write_config(Path(folder), write_shop(Path(folder)) | {"engine": engine})
        environment = {name: os.environ[name] for name in kept if name in os.environ}
        environment["PYTHONPATH"] = str(servers.ROOT)
        done = run(*stranger, *ADAPTDIV, "run", config, cwd=folder, env=environment)
        assert done.returncode == 0, done.stderr[-3000:]
        assert published(Path(folder, "out"))["user"].nunique() == 300
        assert sorted(path.name for path in Path(folder).iterdir()) == [
            "config.toml",
            "log.csv",
            "offers.csv",
            "out",
        ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("airflow"), reason="Airflow is absent: put it on the PATH")
def test_the_airflow_example_runs_with_and_without_a_date(config, tmp_path):
    environment = servers.submit_environment() | {
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(servers.ROOT / "examples"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "ADAPTDIV_COMMAND": " ".join([*ADAPTDIV, "run", str(config)]),
    }
    assert run("airflow", "db", "migrate", env=environment).returncode == 0
    # `dags test` fills in today's date, so the trigger without one is made in Python.
    undated = "from airflow.cli.commands.dag_command import get_bagged_dag as dag; "
    undated += "assert dag(None, 'recommendations').test(logical_date=None).state == 'success'"
    python = Path(shutil.which("airflow")).resolve().with_name("python")

    for command in (
        ["airflow", "dags", "test", "recommendations", "2026-03-01"],
        [python, "-c", undated],
    ):
        done = run(*command, env=environment)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]

    assert len(list(tmp_path.glob("out/runs/*"))) == 2
    assert_frame_equal(published(tmp_path / "out"), published(tmp_path / "reference"))
