import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from adaptdiv_spark import cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def remote_root(tmp_path_factory):
    """The folder behind `viewfs://remote/data`: a Hadoop file system that is not `file:`."""
    return tmp_path_factory.mktemp("remote")


@pytest.fixture(scope="session")
def spark(tmp_path_factory, remote_root):
    from adaptdiv_spark.engine.spark.session import embedded_session

    session = embedded_session(
        **{
            "spark.master": "local[2]",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
            "spark.hadoop.fs.viewfs.mounttable.remote.link./data": remote_root.as_uri(),
        }
    )
    yield session
    session.stop()


@pytest.fixture
def adaptdiv(spark, capsys, tmp_path, monkeypatch):
    """Run a command in `tmp_path`, on the shared session. Gives its status, out and err."""
    monkeypatch.chdir(tmp_path)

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
