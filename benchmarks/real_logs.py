"""Public logs as plain files, each with a config that gives its attributes and its split.

    config = LOGS["beauty"](data, folder)

`data` holds the logs as their authors publish them; files that are made go to `folder`. The config
is a dict for `load_config`, and leaves the model and the re-ranking at their defaults.
"""

import json
import tomllib
from functools import partial
from pathlib import Path

import pandas as pd

CONF = Path(__file__).parents[1] / "conf"


def from_conf(name, data, folder):
    """A log that is read as it is published, by conf/<name>.toml."""
    text = (CONF / f"{name}.toml").read_text().replace('"data/', f'"{Path(data).as_posix()}/')
    return tomllib.loads(text) | {"output": {"path": str(Path(folder) / name / "out")}}


def sequences(name, data):
    """A log of Zhou et al. 2020: user, item, time (a place) and `age`, 0 for the last row."""
    lines = map(str.split, (Path(data) / "s3rec" / f"{name}.txt").read_text().splitlines())
    rows = [
        (user, item, place, len(items) - 1 - place)
        for user, *items in lines
        for place, item in enumerate(items)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time", "age"])


def last_item_held_out(name, data, folder, validation=False):
    """The published split: each user's last item is the test part.

    With `validation` that item is dropped, and the one before it is the test part.
    """
    folder = Path(folder) / (f"{name}-validation" if validation else name)
    folder.mkdir(parents=True, exist_ok=True)
    rows, held = sequences(name, data), int(validation)
    columns = ["user", "item", "time"]
    rows[rows["age"] > held].to_csv(folder / "log.csv", columns=columns, index=False)
    rows[rows["age"] == held].to_csv(folder / "test.csv", columns=columns, index=False)
    tags = json.loads((Path(data) / "s3rec" / f"{name}_item2attributes.json").read_text())
    items = pd.DataFrame({"item": rows["item"].unique()})
    items["tags"] = ["|".join(map(str, tags.get(item, []))) for item in items["item"]]
    items.to_csv(folder / "items.csv", index=False)
    return {
        "interactions": {"path": str(folder / "log.csv"), "time": "time"},
        "items": {"path": str(folder / "items.csv")},
        "attributes": {"tags": {"column": "tags", "separator": "|"}},
        "split": {"test_path": str(folder / "test.csv")},
        "output": {"path": str(folder / "out")},
    }


def online_retail(data, folder):
    """Known customers' purchases of products; returns, postage and fees are left out.

    The last fifth of the year's rows is the test part, and customers may buy an item again.
    """
    folder = Path(folder) / "online-retail"
    folder.mkdir(parents=True, exist_ok=True)
    days = sorted((Path(data) / "online-retail").glob("*.csv"))
    rows = pd.concat(pd.read_csv(day, dtype={"StockCode": str}) for day in days)
    rows = rows[(rows["Quantity"] > 0) & rows["StockCode"].str.match(r"\d{5}")]
    rows = rows.dropna(subset=["CustomerID", "Description"]).astype({"CustomerID": int})
    rows = rows.rename(columns={"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time"})
    rows[["user", "item", "time"]].drop_duplicates().to_csv(folder / "log.csv", index=False)
    items = rows.groupby("item").agg(title=("Description", "last"), price=("UnitPrice", "median"))
    items["words"] = items["title"].str.findall(r"[A-Z]{3,}").str.join("|")
    items["price_band"] = "band " + pd.qcut(items["price"], 8, labels=False).astype(str)
    items.to_csv(folder / "items.csv")
    return {
        "interactions": {"path": str(folder / "log.csv"), "time": "time"},
        "items": {"path": str(folder / "items.csv")},
        "attributes": {
            "words": {"column": "words", "separator": "|"},
            "price_band": {"column": "price_band"},
        },
        "candidates": {"exclude": "none"},
        "split": {"method": "time", "test_share": 0.2},
        "output": {"path": str(folder / "out")},
    }


def online_retail_in_time(data, folder):
    return online_retail(data, folder) | {"split": {}}


def globo(data, folder):
    """News clicks up to an afternoon, tested on its last three hours. There is no catalogue."""
    columns = {"user": "user_id", "item": "click_article_id", "time": "click_timestamp"}
    log = {"path": str(Path(data) / "globo" / "clicks"), "as_of": "2017-10-10T18:00", **columns}
    return {
        "interactions": log | {"window_days": 3},
        "split": {"test_days": 0.125},
        "output": {"path": str(Path(folder) / "globo" / "out")},
    }


def yoochoose(data, folder):
    """Short sessions, so nearly all who are tested are new. There is no catalogue."""
    path = Path(data) / "yoochoose" / "yoochoose-clicks-100k_train_full.txt"
    columns = {"user": "SessionId", "item": "ItemId", "time": "Time"}
    return {
        "interactions": {"path": str(path), "separator": "\t", **columns},
        "candidates": {"exclude": "none"},
        "split": {"test_days": 1},
        "output": {"path": str(Path(folder) / "yoochoose" / "out")},
    }


LOGS_IN_TIME = {
    "globo": globo,
    "online-retail-in-time": online_retail_in_time,
    "yoochoose": yoochoose,
}
LOGS = {
    "movielens-1m": partial(from_conf, "movielens-1m"),
    "movielens-small": partial(from_conf, "movielens-small"),
    "facebook-books": partial(from_conf, "facebook-books"),
    "beauty": partial(last_item_held_out, "Beauty"),
    "toys": partial(last_item_held_out, "Toys_and_Games"),
    "sports": partial(last_item_held_out, "Sports_and_Outdoors"),
    "yelp": partial(last_item_held_out, "Yelp"),
    "online-retail": online_retail,
}
