"""Real servers on loopback, each for as long as its `with` block lasts."""

import contextlib
import os
import shutil
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def spark_submit():
    import pyspark

    return Path(pyspark.__file__).parent / "bin" / "spark-submit"


def submit_environment():
    return os.environ | {
        "SPARK_HOME": str(spark_submit().parents[1]),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT),
    }


@contextlib.contextmanager
def serving(command, port, folder, environment=None):
    with (folder / "server.log").open("w") as log:
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 180
        while not _listens(port):
            running = process.poll() is None and time.monotonic() < deadline
            assert running, (folder / "server.log").read_text()[-3000:]
            time.sleep(0.2)
        yield process
    finally:
        end(process)


@contextlib.contextmanager
def connect_server(folder, settings, before=()):
    """Gives its URL. `before` is a command through which the server is started."""
    if not list(spark_submit().parents[1].glob("jars/spark-connect_*")):
        pytest.skip("this PySpark has no Connect server")
    port = free_port()
    settings = settings | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.ui.enabled": "false",
        "spark.driver.memory": "2g",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    }
    server = "org.apache.spark.sql.connect.service.SparkConnectServer"
    options = [f"--conf={key}={value}" for key, value in settings.items()]
    command = [*before, spark_submit(), "--class", server, *options, "spark-internal"]
    with serving(command, port, folder, submit_environment()):
        yield f"sc://127.0.0.1:{port}"


@contextlib.contextmanager
def s3_server(folder, program="weed"):
    """SeaweedFS or MinIO. Gives its process, and the environment by which a client reaches it."""
    if not shutil.which(program):
        pytest.skip(f"the store is absent: put `{program}` on the PATH")
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "tester-secret"}
    if program == "minio":
        command = ["minio", "server", folder / "data", f"--address=127.0.0.1:{ports['s3']}"]
        own = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "tester-secret"}
        own |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(folder)}
    else:
        command = ["weed", "server", "-s3", "-master.volumeSizeLimitMB=64", f"-dir={folder}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += [f"-{name}.port={port}" for name, port in ports.items()]
        command += [f"-{name}.port.grpc={free_port()}" for name in ports]
        own = keys
    with serving(command, ports["s3"], folder, os.environ | own) as process:
        endpoint = f"http://127.0.0.1:{ports['s3']}"
        others = {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        yield process, keys | others | {"AWS_ENDPOINT_URL": endpoint}


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
