"""A small synthetic shop on disk, and ways to read what a run published."""

import functools
import json
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import tomlkit

from adaptdiv_spark.synthetic import Shop


@functools.cache
def shop_tables(users=300, items=240):
    """A log with enough clicks to learn from, and its catalogue."""
    shop = Shop.generate(items=items)
    return shop.log(users, click_rate=0.3, stretch=3), shop.catalogue


def write_shop(folder, users=300, items=240, **sections):
    """Write log.csv and offers.csv, and return a quick config for them as a dict.

    Each keyword's keys are laid over that section of the config.
    """
    log, catalogue = shop_tables(users, items)
    pyarrow.csv.write_csv(log, folder / "log.csv")
    pyarrow.csv.write_csv(catalogue, folder / "offers.csv")
    config = {
        "interactions": {
            "path": str(folder / "log.csv"),
            "user": "userId",
            "item": "offerId",
            "time": "utcDate",
            "value": "wasClicked",
        },
        "items": {"path": str(folder / "offers.csv"), "item": "offerId"},
        "attributes": {
            "category": {"column": "category"},
            "brand": {"column": "brand"},
            "keywords": {"column": "keywords", "separator": "|"},
        },
        "candidates": {"model": "als", "count": 40, "als": {"iterations": 2}},
        "output": {"path": str(folder / "out")},
    }
    if sections.get("candidates", {}).get("model", "als") != "als":
        del config["candidates"]["als"]
    return config | {name: config.get(name, {}) | keys for name, keys in sections.items()}


def write_config(folder, config):
    path = folder / "config.toml"
    path.write_text(tomlkit.dumps(config), "utf-8")
    return path


def latest_run(output):
    return Path(output, "runs", Path(output, "LATEST").read_text().strip())


def record_of(output):
    return json.loads((latest_run(output) / "run.json").read_text())


def published(output, table="recommendations"):
    """The table of the run that LATEST names, as a sorted pandas frame."""
    frame = pyarrow.parquet.read_table(latest_run(output) / table).to_pandas()
    order = ["user", "rank" if table == "recommendations" else "attribute"]
    return frame.sort_values(order, ignore_index=True)
