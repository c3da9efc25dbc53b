"""A real standalone cluster on loopback: a master and two workers with a bare Python."""

import contextlib
import ipaddress
import os
import re
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
import pyspark
import pytest
from pandas.testing import assert_frame_equal

from adaptdiv_spark import api
from adaptdiv_spark.commands import package
from tests.servers import end, free_port
from tests.shop import published, write_config, write_shop

pytestmark = pytest.mark.slow

ROOT, SPARK_HOME = Path(__file__).parents[2], Path(pyspark.__file__).parent


class Cluster:
    def __init__(self, folder, stack):
        venv.create(folder / "bare")
        java = Path(os.environ.get("JAVA_HOME") or Path(shutil.which("java")).resolve().parents[1])
        self.folder, self.stack, self.daemons = folder, stack, []
        # Other BLAS settings than this process's would round scores in another way.
        blas = {
            key: value
            for key, value in os.environ.items()
            if re.search("BLAS|NUMBA_CACHE_DIR", key)
        }
        self.environment = blas | {
            "PATH": f"{folder}/bare/bin:/usr/bin:/bin",
            "HOME": str(folder),
            "JAVA_HOME": str(java),
            "SPARK_HOME": str(SPARK_HOME),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_DIRS": str(folder / "scratch"),
            "SPARK_DAEMON_MEMORY": "256m",
            "SPARK_DAEMON_JAVA_OPTS": "-Dspark.master.rest.enabled=false -XX:TieredStopAtLevel=1",
        }
        port = free_port()
        self.url = f"spark://127.0.0.1:{port}"
        self._daemon("master.Master", "--port", port)
        self._await_master("ALIVE", 1)
        for name in ("first", "second"):
            self._daemon("worker.Worker", "-c", 1, "-m", "1g", "-d", folder / name, self.url)
        self._await_master("Registering worker", 2)

    def submit(self, settings, *arguments, **variables):
        """Start spark-submit. Its `stdout` has all that it says."""
        settings = settings | {
            "spark.driver.host": "127.0.0.1",
            "spark.log.level": "WARN",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.cores.max": 2,
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
            "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        }
        options = [f"--conf={key}={value}" for key, value in settings.items()]
        command = ["spark-submit", "--master", self.url, *options, *arguments]
        return self._start(command, subprocess.PIPE, **variables)

    def executors(self):
        """The oldest first."""
        found = [child for worker in self.daemons[1:] for child in worker.children()]
        alive = [child for child in found if child.name() == "java"]
        return sorted(alive, key=psutil.Process.create_time)

    def _daemon(self, name, *arguments):
        command = ["spark-class", f"org.apache.spark.deploy.{name}", "--host", "127.0.0.1"]
        with (self.folder / f"{len(self.daemons)}.log").open("w") as log:
            self.daemons.append(self._start([*command, "--webui-port", 0, *arguments], log))

    def _start(self, command, output, **variables):
        process = psutil.Popen(
            [SPARK_HOME / "bin" / command[0], *map(str, command[1:])],
            cwd=self.folder,
            env=self.environment | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.stack.callback(end, process)
        return process

    def _await_master(self, words, times):
        deadline, log = time.monotonic() + 180, self.folder / "0.log"
        while log.read_text().count(words) < times:
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:
        yield Cluster(folder, stack)
    shutil.rmtree(folder)  # each executor has unpacked the environment


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A config whose log makes four blocks, and the lists of the `process` engine."""
    folder = tmp_path_factory.mktemp("shop")
    config = write_shop(folder, users=5_000, candidates={"als": {"iterations": 6}})
    assert api.run(None, config).record["rows"]["interactions"]["kept"] > 100_000
    return write_config(folder, config), published(folder / "out")


def test_the_cluster_listens_on_loopback_only(cluster):
    sockets = [found for daemon in cluster.daemons for found in daemon.net_connections()]
    addresses = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == "LISTEN"]
    assert len(addresses) >= 3
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)


def test_the_preflight_names_what_the_workers_lack(cluster, shop, tmp_path):
    package.write_code(tmp_path / "code.zip")
    settings = {"spark.pyspark.python": "python3", "spark.pyspark.driver.python": sys.executable}

    driver = cluster.submit(
        settings, "--py-files", tmp_path / "code.zip", ROOT / "jobs/run.py", shop[0]
    )
    said = driver.stdout.read()

    assert driver.wait() == 1
    assert "numba is missing" in said
    assert "adaptdiv_spark is missing" not in said
    assert "Traceback" not in said
    assert "read: done" not in said


def test_the_package_is_all_that_driver_and_executors_need(cluster, shop, adaptdiv, tmp_path):
    config, local_lists = shop
    dist, unpacked = cluster.folder / "dist", cluster.folder / "unpacked"
    assert adaptdiv("package", "--output", dist).status == 0
    unpacked.mkdir()
    subprocess.run(["tar", "xzf", dist / package.ENVIRONMENT], cwd=unpacked, check=True)
    settings = {
        "spark.archives": f"{dist / package.ENVIRONMENT}#environment",
        "spark.pyspark.python": "./environment/python",
        "spark.pyspark.driver.python": unpacked / "python",
    }

    driver = cluster.submit(
        settings, dist / package.SCRIPT, "run", config, "--set", f"output.path={tmp_path}"
    )
    said = driver.stdout.read()

    assert driver.wait() == 0, said
    assert "compiling" not in said
    assert list(unpacked.glob("libraries/adaptdiv_spark/compiled/*.nbc"))
    assert_frame_equal(published(tmp_path), local_lists, check_exact=True)


def test_executors_killed_in_training_and_in_scoring_change_no_list(cluster, shop, tmp_path):
    config, local_lists = shop
    settings = {"spark.pyspark.python": sys.executable, "spark.executorEnv.PYTHONPATH": ROOT}
    package.write_code(tmp_path / "code.zip")
    arguments = [ROOT / "jobs/run.py", config, "--set", f"output.path={tmp_path}"]
    delays, said = {"count: done": 1, "profile: done": 0.1}, ""

    driver = cluster.submit(settings, "--py-files", tmp_path / "code.zip", *arguments)
    for line in driver.stdout:
        said += line
        if delay := delays.get(line.partition(" in ")[0]):
            time.sleep(delay)
            cluster.executors()[0].kill()

    assert driver.wait() == 0, said
    for start, finish in (("count: done", "train: done"), ("profile: done", "rerank: done")):
        assert "Lost executor" in said[said.index(start) : said.index(finish)]
    assert_frame_equal(published(tmp_path), local_lists, check_exact=True)


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """A config whose model has 200 MB, and the lists of the `process` engine."""
    folder, items = tmp_path_factory.mktemp("large"), 100_000
    rows = np.arange(2 * items)
    log = {"user": rows % 401, "item": np.random.default_rng(0).permutation(rows) % items}
    pyarrow.parquet.write_table(pa.table(log), folder / "log.parquet")
    config = {
        "interactions": {"path": str(folder / "log.parquet")},
        "candidates": {"model": "als", "als": {"factors": 512, "iterations": 1}},
        "rerank": {"method": "none"},
        "output": {"path": str(folder / "out")},
    }
    api.run(None, config)
    return write_config(folder, config), published(folder / "out")


@pytest.mark.parametrize("local", [True, False])
def test_no_heap_needs_room_for_the_model(cluster, large_model, tmp_path, local):
    config, local_lists = large_model
    settings = dict.fromkeys(["spark.driver.memory", "spark.executor.memory"], "500m")
    settings |= {"spark.driver.maxResultSize": "150m", "spark.pyspark.python": sys.executable}
    settings["spark.executorEnv.PYTHONPATH"] = ROOT
    master = ["--master", "local[2]"] if local else []
    arguments = [ROOT / "jobs/run.py", config, "--set", f"output.path={tmp_path}"]

    driver = cluster.submit(settings, *master, *arguments, PYTHONPATH=str(ROOT))
    said = driver.stdout.read()

    assert driver.wait() == 0, said[-3000:]
    assert_frame_equal(published(tmp_path), local_lists, check_exact=True)
