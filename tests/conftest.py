import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from adaptdiv_spark import cli
from tests import servers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--engines",
        default="process",
        help="what the contract tests run on: process and spark, or connect, joined by commas",
    )


def pytest_generate_tests(metafunc):
    if "session" in metafunc.fixturenames:
        metafunc.parametrize("session", metafunc.config.option.engines.split(","), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture, mark in (("session", "contract"), ("spark", "spark")):
            if fixture in item.fixturenames:
                item.add_marker(mark)


@pytest.fixture(scope="session")
def remote_root(tmp_path_factory):
    """The folder behind `viewfs://remote/data`: a Hadoop file system that is not `file:`."""
    return tmp_path_factory.mktemp("remote")


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory, remote_root):
    """Classic or, with `--engines connect`, a client of a server on loopback."""
    folder = tmp_path_factory.mktemp("spark")
    given = {
        "spark.master": "local[2]",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.hadoop.fs.viewfs.mounttable.remote.link./data": remote_root.as_uri(),
    }
    if request.config.option.engines == "connect":
        from pyspark.sql import SparkSession

        with servers.connect_server(folder, given) as url:
            session = SparkSession.builder.remote(url).getOrCreate()
            yield session
            session.stop()
    else:
        from adaptdiv_spark.engine.spark.session import embedded_session

        session = embedded_session(**given)
        yield session
        session.stop()


@pytest.fixture
def session(request):
    """The first argument of a Python call. A test that takes it is part of the engines' contract:
    it runs on each of `--engines`, and so do its `adaptdiv` commands."""
    return None if request.param == "process" else request.getfixturevalue("spark")


@pytest.fixture
def adaptdiv(request, capsys, tmp_path, monkeypatch):
    """Run a command in `tmp_path`. Gives its status, out and err.

    A test whose config needs Spark takes `spark` too, so that the command finds that session.
    """
    monkeypatch.chdir(tmp_path)
    if "session" in request.fixturenames and request.getfixturevalue("session"):
        monkeypatch.setattr("adaptdiv_spark.dataset.engine_choice.started_by_spark", lambda: True)

    def command(*arguments):
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        status = cli.main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return command


@pytest.fixture(scope="session")
def real_data():
    """Find a data set by its folder's name under $ADAPTDIV_DATA, or skip the test."""

    root = Path(__file__).parents[1] / os.environ.get("ADAPTDIV_DATA", "data")

    def find(name):
        folder = root / name
        if not folder.is_dir():
            pytest.skip(f"{name} is absent: set ADAPTDIV_DATA to the folder that holds it")
        return folder

    return find
