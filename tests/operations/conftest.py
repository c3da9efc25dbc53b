import functools
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from adaptdiv_spark import api, load_config
from adaptdiv_spark.dataset.job import Job, new_id
from adaptdiv_spark.publishing.publish import publish
from tests.shop import write_shop


@pytest.fixture(params=["local", pytest.param("remote", marks=pytest.mark.spark)])
def place(request, tmp_path, remote_root):
    """An output folder: its `path` for a config, its `folder` on this disk, and its `session`."""
    if request.param == "local":
        return SimpleNamespace(path=str(tmp_path / "out"), folder=tmp_path / "out", session=None)
    name, session = f"{tmp_path.name} out", request.getfixturevalue("spark")
    return SimpleNamespace(
        path=f"viewfs://remote/data/{name}", folder=remote_root / name, session=session
    )


@pytest.fixture(scope="package")
def finish(tmp_path_factory):
    """For a session or None, one set of lists, made once, and their config."""
    config = write_shop(tmp_path_factory.mktemp("shop"))
    with ExitStack() as held:

        @functools.cache
        def on(session):
            result = held.enter_context(api.recommend(session, config))
            return SimpleNamespace(result=result, config=config)

        yield on


@pytest.fixture
def finished(request, finish):
    """On Spark where the test has a session, or a place that needs one."""
    names = request.fixturenames
    if taken := next((name for name in ("spark", "session") if name in names), None):
        return finish(request.getfixturevalue(taken))
    return finish(request.getfixturevalue("place").session if "place" in names else None)


@pytest.fixture
def publish_to(finished):
    """Publish the finished lists as a new run, with these keys of `[output]` and `[gates]`."""

    def again(path, gates=None, **output):
        dataset = finished.result.dataset
        sections = {"output": {"path": str(path), **output}, "gates": gates or {}}
        dataset.job = dataset.job.with_config(load_config(finished.config | sections))
        dataset.job.id = new_id()
        return publish(finished.result)

    return again


@pytest.fixture
def storage(place):
    with Job(place.session, load_config({"interactions": {}})) as job:
        yield job.storage
