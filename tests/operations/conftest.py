from types import SimpleNamespace

import pytest

from adaptdiv_spark import api, load_config
from adaptdiv_spark.data.job import new_id
from adaptdiv_spark.publishing.publish import publish
from tests.shop import write_shop


@pytest.fixture(params=["local", "remote"])
def place(request, tmp_path, remote_root):
    """An output folder: its `path` for a config, and its `folder` on this disk."""
    if request.param == "local":
        return SimpleNamespace(path=str(tmp_path / "out"), folder=tmp_path / "out")
    name = f"{tmp_path.name} out"
    return SimpleNamespace(path=f"viewfs://remote/data/{name}", folder=remote_root / name)


@pytest.fixture(scope="package")
def finished(spark, tmp_path_factory):
    """One set of lists, made once, and their config."""
    config = write_shop(tmp_path_factory.mktemp("shop"))
    with api.recommend(spark, config) as result:
        yield SimpleNamespace(result=result, config=config)


@pytest.fixture
def publish_to(finished):
    """Publish the finished lists as a new run, with these keys of `[output]` and `[gates]`."""

    def again(path, gates=None, **output):
        job = finished.result.dataset.job
        sections = {"output": {"path": str(path), **output}, "gates": gates or {}}
        job.id, job.config = new_id(), load_config(finished.config | sections)
        return publish(finished.result)

    return again
