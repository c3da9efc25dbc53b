"""Replays two weeks of Online Retail night by night, under conf/online-retail.toml.

python -m benchmarks.studies.nights DATA

The data has no catalogue, so one is derived for each night. A product is listed on the morning of
its first sale. It is on sale in the United Kingdom, and in each country that has bought it so far.
"""

import tempfile
import tomllib
from pathlib import Path

import pandas as pd

import adaptdiv_spark as adaptdiv
from adaptdiv_spark.config import load_config
from benchmarks.studies.frame import CONF, parser_for, print_markdown

NIGHTS = pd.date_range("2011-10-03", periods=14)
HOME, DAY, NEW_DAYS = "United Kingdom", pd.Timedelta(days=1), 30
ARMS = ("control", "varied")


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


def config_on(night, data, folder, overrides):
    text = (CONF / "online-retail.toml").read_text().replace('"data/', f'"{data.as_posix()}/')
    tree = tomllib.loads(text.replace("out/online-retail", folder.as_posix()))
    return load_config(tree, [f"interactions.as_of={night:%F}", *overrides])


def run_night(night, sales, data, folder, overrides):
    """The night's record, and its lists with what is known of each row's user and item."""
    products, customers = products_on(night, sales), customers_on(night, sales)
    products.to_csv(folder / "products.csv")
    customers.to_csv(folder / "customers.csv")
    run = adaptdiv.run(None, config_on(night, data, folder, overrides))
    lists = pd.read_parquet(run.lists).join(products, on="item").join(customers, on="user")
    markets = zip(lists["Country"], lists["markets"], strict=True)
    assert all(country in own.split("|") for country, own in markets)
    return run.record, lists


def share_among(pairs, others):
    return len(pairs.merge(others[["user", "item"]])) / len(pairs)


def main():
    options = parser_for(__doc__).parse_args()
    sales, rows, days = read_sales(options.data), [], []
    with tempfile.TemporaryDirectory() as folder:
        unreserved = ["rules.reserve=[]", f"output.path={folder}/unreserved", *options.set]
        plain = run_night(NIGHTS[0], sales, options.data, Path(folder), unreserved)[1]
        before = None
        for night in NIGHTS:
            record, lists = run_night(night, sales, options.data, Path(folder), options.set)
            [new], by_arm = record["rules"]["reserve"], lists.groupby("arm")
            changes = [
                "" if before is None else f"{1 - share_among(by_arm.get_group(arm), before):.0%}"
                for arm in ARMS
            ]
            rows.append(
                [
                    f"{night:%d %b}",
                    f"{record['users']['served']:,}",
                    f"{new['items_served']} of {new['items']}",
                    new["new_items"],
                    f"{new['top_item_share']:.0%}",
                    new["lists_unmet"],
                    *changes,
                ]
            )
            bought = sales[sales["InvoiceDate"].dt.floor("D") == night]
            bought = bought[["CustomerID", "StockCode"]].set_axis(["user", "item"], axis=1)
            active = lists[lists["user"].isin(bought["user"])]
            days.append(active.merge(bought.drop_duplicates(), how="left", indicator="bought"))
            before = lists
        end = config_on(NIGHTS[-1] + DAY, options.data, Path(folder), options.set)
        verdict = adaptdiv.readout(None, end).overview()[0]

    header = ["Night", "Customers", "New products shown", "Never sold", "Top one's share"]
    header += ["Lists without one", *(f"Changed, {arm}" for arm in ARMS)]
    print_markdown("Night by night", header, rows)
    places = plain[plain["age_days"] < NEW_DAYS]
    print(
        f"\nWithout the reserve, on the first night: {places['item'].nunique()} new products in "
        f"{places['user'].nunique():,} lists."
    )
    judged = pd.concat(days).assign(hit=lambda rows: rows["bought"] == "both").groupby("arm")["hit"]
    arms = [
        [
            arm,
            f"{record['arms'][arm]['diversity']['ild']:.3f}",
            f"{record['arms'][arm]['diversity']['coverage']:.0%}",
            f"{judged.sum()[arm]:,} of {judged.size()[arm]:,}",
        ]
        for arm in ARMS
    ]
    print_markdown("The arms", ["Arm", "ILD", "Coverage", "Listed items bought that day"], arms)
    print(f"\nreadout\n\n{verdict}")


if __name__ == "__main__":
    main()
