"""Limits are read from files laid out as the kernel lays out its control groups."""

import psutil
import pytest

from adaptdiv_spark.engine import machine

VERSION_2 = {
    "memberships": "0::/pod/job",
    "pod/memory.max": "1073741824",
    "pod/job/memory.max": "max",
}
VERSION_1 = {
    "memberships": "4:memory:/seen/from/the/host\n3:cpu,cpuacct:/seen/from/the/host",
    "memory/memory.limit_in_bytes": "1073741824",
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIPS", tmp_path / "memberships")
    return with_files


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_count(container, files):
    container(files)
    assert machine.memory() == 2**30


def test_without_limits_the_machine_counts(container):
    container(VERSION_1 | {"memory/memory.limit_in_bytes": "9" * 18})
    assert machine.memory() == psutil.virtual_memory().total
