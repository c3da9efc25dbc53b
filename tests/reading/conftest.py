import json
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomlkit

CATALOGUE = "item,kind 10,x 11,x 12,y 13,y 14,z 15,z"


def write(files):
    """Text, bytes or, as Parquet, a table."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, name)
        else:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def run(adaptdiv):
    """Run the popularity model on CSV files whose rows are apart by spaces.

    Each keyword is laid over that section of the config, or removes it if it is None. Gives the
    command's result with, after a success, each user's `lists` and the record's `rows`.
    """

    def run_on(tables, **sections):
        tables = {"items": CATALOGUE} | tables
        write({f"{name}.csv": rows.replace(" ", "\n") + "\n" for name, rows in tables.items()})
        config = {
            "interactions": {"path": "log.csv"},
            "items": {"path": "items.csv"},
            "candidates": {"model": "popularity"},
            "rerank": {"method": "none", "count": 2},
            "output": {"path": f"out{len(list(Path().glob('out*')))}"},
        }
        config |= {name: keys and config.get(name, {}) | keys for name, keys in sections.items()}
        write({"config.toml": tomlkit.dumps({k: v for k, v in config.items() if v})})
        done = adaptdiv("run", "config.toml")
        if done.status:
            return done
        [folder] = Path(config["output"]["path"]).glob("runs/*")
        lists, record = {}, json.loads((folder / "run.json").read_text())
        for row in pq.read_table(folder / "recommendations").sort_by("rank").to_pylist():
            lists.setdefault(str(row["user"]), []).append(str(row["item"]))
        return SimpleNamespace(**vars(done), lists=lists, record=record, rows=record["rows"])

    return run_on


def assert_stops(done, *words):
    assert done.status == 2
    assert [word for word in words if word not in done.err] == [], done.err
