"""Every storage keeps the same promises. S3 is MinIO or SeaweedFS, on loopback."""

import os
import subprocess
import sys
import time

import pyarrow.fs
import pyarrow.parquet
import pytest
from pandas.testing import assert_frame_equal

import adaptdiv_spark as api
from adaptdiv_spark.engine.choosing import start_engine
from adaptdiv_spark.io.storage import ArrowStorage, Entry
from tests import servers
from tests.shop import published, write_config, write_shop


def assert_keeps_its_promises(storage, folder):
    storage.write(f"{folder}/a/é [1].txt.gz", b"stored as it is")
    storage.replace(f"{folder}/LATEST", b"old")
    storage.replace(f"{folder}/LATEST", b"new")

    assert storage.names(folder) == ["LATEST", "a"]
    assert storage.read(f"{folder}/LATEST") == b"new"
    [file] = storage.entries(f"{folder}/a")
    assert (file.size, file.is_folder) == (15, False)
    assert storage.read(file.path, 7, 2) == b"as"
    with storage.open(file) as stored:
        stored.seek(-2, os.SEEK_END)
        assert stored.read() == b"is"
    with pytest.raises(api.InputError, match="absent"):
        storage.read(f"{folder}/absent")

    for _ in range(2):
        storage.delete(f"{folder}/a")
    assert (storage.exists(file.path), storage.entries(f"{folder}/a")) == (False, [])


def test_the_engines_own_storage(session, tmp_path):
    with start_engine(session, session and "The test", str(tmp_path / "scratch")) as engine:
        assert_keeps_its_promises(engine.storage, str(tmp_path / "a b:c"))
        large = os.urandom(2**25 + 10)
        engine.storage.write(f"file://{tmp_path}/large", large)
        assert engine.storage.read(f"{tmp_path}/large") == large
        assert engine.storage.names(str(tmp_path)) == ["a b:c", "large"]


def test_a_file_system_of_hadoop(spark, tmp_path):
    with start_engine(spark, "The test", str(tmp_path)) as engine:
        assert_keeps_its_promises(engine.storage, f"viewfs://remote/data/{tmp_path.name}")


def test_a_file_is_unchanged_whether_its_time_comes_in_seconds_or_finer():
    listed = Entry("log.csv", 5, 7_250_000_000)
    assert listed.is_same_version(listed._replace(modified=7_000_000_000))
    for change in ({"modified": 7_251_000_000}, {"modified": 8_000_000_000}, {"size": 6}):
        assert not listed.is_same_version(listed._replace(**change))


def test_a_store_that_cannot_rename_fails_before_training(adaptdiv, tmp_path, monkeypatch):
    class Flat(pyarrow.fs.LocalFileSystem):
        """As Azure without a hierarchical namespace, which cannot be run on loopback."""

        def move(self, *_):
            raise pyarrow.ArrowNotImplementedError("Move is not implemented")

    monkeypatch.setattr(pyarrow.fs, "LocalFileSystem", Flat)
    refused = adaptdiv("run", write_config(tmp_path, write_shop(tmp_path)))

    assert (refused.status, "can rename a file" in refused.err) == (2, True)
    assert "train:" not in refused.err
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file()]


def test_a_full_disk_gives_one_line(tmp_path):
    config = write_config(tmp_path, write_shop(tmp_path))
    command = ["sh", "-c", 'ulimit -f 16; exec "$@"', "sh", sys.executable, "-m", "adaptdiv_spark"]
    failed = subprocess.run(
        [*command, "train", config], capture_output=True, text=True, cwd=servers.ROOT
    )
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert failed.stderr.endswith(": File too large.\n")


def test_a_password_is_in_no_message():
    with pytest.raises(api.InputError, match=r"ftp://me:\*\*\*@") as raised:
        ArrowStorage().read("ftp://me:hunter2@127.0.0.1/log.csv")
    assert "hunter2" not in str(raised.value)


@pytest.fixture(params=["minio", "weed"])
def s3(request, tmp_path_factory, monkeypatch):
    """The server's process. It has the bucket `shop`."""
    with servers.s3_server(tmp_path_factory.mktemp("s3"), request.param) as (process, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        endpoint = environment["AWS_ENDPOINT_URL"]
        store = pyarrow.fs.S3FileSystem(
            endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
        )
        deadline = time.monotonic() + 60
        while True:  # the port opens before the store has a volume to write to
            try:
                store.create_dir("shop")
                ArrowStorage().write("s3://shop/ready", b"yes")
                break
            except (OSError, api.AdaptdivError):
                assert time.monotonic() < deadline
                time.sleep(0.5)
        yield process


@pytest.mark.slow
def test_s3_from_the_first_read_to_an_outage(s3, adaptdiv, tmp_path):
    storage = ArrowStorage()
    assert_keeps_its_promises(storage, "s3://shop/promises")
    config = write_config(tmp_path, write_shop(tmp_path, users=5_000, output={"keep_runs": 2}))
    assert adaptdiv("run", config).status == 0
    for name, key in {"log.csv": "log/only.csv", "offers.csv": "offers.csv"}.items():
        storage.write(f"s3://shop/{key}", (tmp_path / name).read_bytes())
    # A folder with one file is listed once and looked up once, and folders may end in a slash.
    text = config.read_text().replace(str(tmp_path), "s3://shop")
    config.write_text(text.replace("/log.csv", "/log/").replace("shop/out", "shop/out/"))

    for command in ("run", "run", "recommend", "rollback", "evaluate"):
        done = adaptdiv(command, config)
        assert done.status == 0, done.err

    latest = storage.read("s3://shop/out/LATEST").decode().strip()

    def has_files(folder):  # this store lists an emptied folder for a while
        return any(not one.is_folder or has_files(one.path) for one in storage.entries(folder))

    kept = [run.name for run in storage.entries("s3://shop/out/runs") if has_files(run.path)]
    assert (len(kept), kept[0]) == (2, latest)
    with storage.downloaded(f"s3://shop/out/runs/{latest}/recommendations") as copy:
        lists = pyarrow.parquet.read_table(copy).to_pandas()
    assert_frame_equal(lists.sort_values(["user", "rank"], ignore_index=True), published("out"))
    assert adaptdiv("run", config, "--set", "interactions.path=s3://shop/none.csv").status == 2

    servers.end(s3)
    command = [sys.executable, "-m", "adaptdiv_spark", "run", config]
    failed = subprocess.run(command, capture_output=True, text=True, cwd=servers.ROOT)
    assert (failed.returncode, len(failed.stderr.splitlines())) == (1, 1), failed.stderr
