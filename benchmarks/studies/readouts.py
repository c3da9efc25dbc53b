"""How far the cap and CUPED narrow a readout on revenue: python -m benchmarks.studies.readouts DATA

Each week of UCI Online Retail is an experiment with two equal arms. Intervals are shares of the
control's figure, and the plain ones are Welch's.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import adaptdiv_spark as adaptdiv

MONDAYS = pd.date_range("2011-06-06", periods=6, freq="28D")


def half_widths(log: pd.DataFrame, monday: pd.Timestamp, output: str) -> list[float]:
    """Of the 95% interval: plain, with the cap, and with the cap and CUPED."""
    end, columns = monday + pd.Timedelta(days=7), {"user": "CustomerID", "item": "StockCode"}
    config = {
        "interactions": columns | {"time": "InvoiceDate"},
        "candidates": {"model": "popularity"},
        "rerank": {"method": "none"},
        "experiment": {"name": str(monday), "arms": {"a": {"share": 0.5}, "b": {"share": 0.5}}},
        "readout": {"value": "Quantity * UnitPrice"},
        "output": {"path": output},
    }
    before, after = (
        adaptdiv.load_config(config, [f"interactions.as_of={day.date()}"]) for day in (monday, end)
    )
    lists = pd.read_parquet(adaptdiv.run(None, before, interactions=log).lists)
    found = adaptdiv.readout(None, after, interactions=log)
    arms = lists.groupby("user")["arm"].first()
    week = log[log["InvoiceDate"].between(monday, end, inclusive="left")]
    spent = (week["Quantity"] * week["UnitPrice"]).groupby(week["CustomerID"]).sum()
    spent, cap = spent.reindex(arms.index, fill_value=0), found.record["caps"]["value"]["cap"]
    assert np.isclose(spent[arms == "a"].mean(), found.arms["a"]["metrics"]["value"])

    def welch(values: pd.Series) -> float:
        by_arm = values.groupby(arms)
        return 1.96 * (by_arm.var() / by_arm.size()).sum() ** 0.5 / by_arm.mean()["a"]

    margin = found.arms["b"]["against_control"]["value"]["margin"]
    return [
        welch(spent),
        welch(spent.clip(-cap, cap)),
        margin / found.arms["a"]["estimates"]["value"],
    ]


def main(data: str) -> None:
    files = sorted(Path(data, "online-retail").glob("*.csv"))
    log = pd.concat(pd.read_csv(file, dtype={"StockCode": str}) for file in files)
    log = log.dropna(subset="CustomerID").astype({"CustomerID": int})
    log["InvoiceDate"] = pd.to_datetime(log["InvoiceDate"])
    rows = {}
    for monday in MONDAYS:
        with tempfile.TemporaryDirectory() as output:
            rows[monday.date()] = half_widths(log, monday, output)
    table = pd.DataFrame.from_dict(rows, "index", columns=["plain", "capped", "capped, CUPED"])
    table.loc["mean"] = table.mean()
    print(table.map("±{:.0%}".format))


if __name__ == "__main__":
    main(sys.argv[1])
