"""Replays two weeks of Online Retail night by night, under conf/online-retail.toml.

python -m benchmarks.studies.nights DATA

The data has no catalogue, so one is derived for each night. A product is listed on the morning of
its first sale. It is on sale in the United Kingdom, and in each country that has bought it so far.
The control arm serves a simple rule: a customer's own purchases, fading with a half-life of 90
days, times the square root of 1 + the product's buyers in the last 14 days.
"""

import tempfile
import tomllib
from pathlib import Path

import pandas as pd

import adaptdiv_spark as adaptdiv
from adaptdiv_spark.config import load_config
from benchmarks.studies.frame import CONF, parser_for, print_markdown

NIGHTS = pd.date_range("2011-10-03", periods=14)
HOME, DAY = "United Kingdom", pd.Timedelta(days=1)


def read_sales(data):
    days = sorted((data / "online-retail").glob("*.csv"))
    text = {"StockCode": str, "CustomerID": str}
    rows = pd.concat(pd.read_csv(day, dtype=text, parse_dates=["InvoiceDate"]) for day in days)
    is_product = rows["StockCode"].str.match(r"\d")  # the others are postage and fees
    return rows[is_product & (rows["Quantity"] > 0) & (rows["UnitPrice"] > 0)]


def products_on(night, sales):
    listed = sales[sales["InvoiceDate"] < night + DAY].groupby("StockCode")
    products = listed.agg(title=("Description", "first"), price=("UnitPrice", "first"))
    products["age_days"] = (night - listed["InvoiceDate"].min().dt.floor("D")).dt.days
    abroad = sales[(sales["InvoiceDate"] < night) & (sales["Country"] != HOME)]
    markets = abroad.groupby("StockCode")["Country"].agg(lambda all_: "|".join(sorted({*all_})))
    products["markets"] = (HOME + "|" + markets).reindex(products.index).fillna(HOME)
    return products


def customers_on(night, sales):
    return sales[sales["InvoiceDate"] < night].groupby("CustomerID")[["Country"]].last()


def simple_rule_on(night, sales):
    past = sales[sales["InvoiceDate"] < night]
    days = (night - past["InvoiceDate"]) / DAY
    buyers = past[days <= 14].groupby("StockCode")["CustomerID"].nunique()
    scores = 0.5 ** (days / 90) * (1 + past["StockCode"].map(buyers).fillna(0)) ** 0.5
    pairs = [past["CustomerID"].rename("user"), past["StockCode"].rename("item")]
    return scores.groupby(pairs).sum().rename("score").reset_index()


def config_on(night, data, folder, overrides):
    text = (CONF / "online-retail.toml").read_text().replace('"data/', f'"{data.as_posix()}/')
    tree = tomllib.loads(text.replace("out/online-retail", folder.as_posix()))
    return load_config(tree, [f"interactions.as_of={night:%F}", *overrides])


def run_night(night, sales, data, folder, overrides):
    """The night's record, and its lists with what is known of each row's user and item."""
    products, customers = products_on(night, sales), customers_on(night, sales)
    products.to_csv(folder / "products.csv")
    customers.to_csv(folder / "customers.csv")
    simple_rule_on(night, sales).to_parquet(folder / "rule.parquet")
    run = adaptdiv.run(None, config_on(night, data, folder, overrides))
    lists = pd.read_parquet(run.lists).join(products, on="item").join(customers, on="user")
    markets = zip(lists["Country"], lists["markets"], strict=True)
    assert all(country in own.split("|") for country, own in markets)
    assert not lists.duplicated(["user", "item"]).any()
    return run.record, lists


def pairs_of(sales):
    return set(zip(sales["CustomerID"], sales["StockCode"], strict=True))


def judged_on(night, lists, sales):
    """The lists of the day's buyers, with whether each item was bought before, and on that day."""
    today = sales[sales["InvoiceDate"].dt.floor("D") == night]
    lists = lists[lists["user"].isin(today["CustomerID"])]
    pairs = pd.MultiIndex.from_frame(lists[["user", "item"]])
    earlier = pairs_of(sales[sales["InvoiceDate"] < night])
    return lists.assign(had=pairs.isin(earlier), bought=pairs.isin(pairs_of(today)))


def main():
    options = parser_for(__doc__).parse_args()
    sales, days = read_sales(options.data), []
    with tempfile.TemporaryDirectory() as folder:
        for night in NIGHTS:
            lists = run_night(night, sales, options.data, Path(folder), options.set)[1]
            days.append(judged_on(night, lists, sales))
        end = config_on(NIGHTS[-1] + DAY, options.data, Path(folder), options.set)
        verdict = adaptdiv.readout(None, end).verdict

    rows = [
        [arm, shelf, f"{len(own):,}", f"{own['had'].mean():.0%}", f"{own['bought'].mean():.1%}"]
        for (arm, shelf), own in pd.concat(days).groupby(["arm", "shelf"])
    ]
    header = ["Arm", "Shelf", "Items listed", "Bought before", "Bought that day"]
    print_markdown("The lists of each day's buyers", header, rows)
    pages = lists[lists["arm"] == "shelves"]
    for user in pages["user"].drop_duplicates().sort_values()[:3]:
        titles = pages[pages["user"] == user].groupby("shelf", sort=False)["title"].agg("; ".join)
        print_markdown(f"Customer {user}", ["Shelf", "Items"], titles.reset_index().to_numpy())
    print(f"\nreadout\n\n{verdict}")


if __name__ == "__main__":
    main()
