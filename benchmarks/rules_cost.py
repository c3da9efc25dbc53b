"""Times a run with every rule, fatigue and two arms beside a plain one, on a synthetic log.

python -m benchmarks.rules_cost [--scale 0.1]
"""

import argparse
import resource
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv

from adaptdiv_spark.synthetic import PANDOR_USERS
from benchmarks.logs import Log
from benchmarks.processes import ADAPTDIV, ROOT, measure

COUNTRIES = np.array(["DE", "ES", "FR", "IT", "NL", "PL", "SE", "UK"])
NEW_ITEMS, FATIGUE_RUNS = 50, 3


def write_tables(log):
    """A catalogue with 100 young items, of which half have no history, and the users' countries."""
    random, offers = np.random.default_rng(0), log.shop.catalogue.to_pandas()
    new = offers[:NEW_ITEMS].assign(offerId=[f"new-{n}" for n in range(NEW_ITEMS)])
    offers = pd.concat([offers, new], ignore_index=True)
    offers["age_days"] = np.where(offers.index < len(offers) - 2 * NEW_ITEMS, 90, 7)
    offers["margin"] = random.random(len(offers)).round(2)
    on_sale = random.random((len(offers), len(COUNTRIES))) < 0.9
    offers["markets"] = ["|".join(COUNTRIES[row]) for row in on_sale]
    paths = log.folder / "offers-with-rules.csv", log.folder / f"users-{log.users}.csv"
    offers.to_csv(paths[0], index=False)
    if not paths[1].exists():
        options = pyarrow.csv.ConvertOptions(include_columns=["userId"])
        users = pyarrow.csv.read_csv(log.path, convert_options=options)["userId"].unique()
        countries = random.choice(COUNTRIES, len(users))
        pyarrow.csv.write_csv(pyarrow.table({"user": users, "country": countries}), paths[1])
    return map(str, paths)


def timed_run(name, config):
    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, measured = cpu_seconds(), measure([*ADAPTDIV, "run", config])
    spent = cpu_seconds() - before
    print(f"{name:28} {measured} {spent:7.1f} s of CPU", flush=True)
    return np.array([measured.seconds, spent])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "out/benchmarks")
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    log = Log(options.folder, int(PANDOR_USERS * options.scale))
    assert log.path.exists()
    offers, users = write_tables(log)
    plain = log.config("no-rules", items={"path": offers})
    ruled = log.config(
        "all-rules",
        items={"path": offers},
        users={"path": users},
        rules={
            "match": {"country": "markets"},
            "boost": "0.2 * margin",
            "reserve": [{"where": "age_days < 30", "ranks": [3]}, {"where": "margin < 0.1"}],
        },
        fatigue={"runs": FATIGUE_RUNS, "max_shown": FATIGUE_RUNS},
        experiment={
            "name": "cost",
            "arms": {"a": {"share": 0.5}, "b": {"share": 0.5, "rerank": {"relevance_weight": 0.6}}},
        },
    )
    for name in ("no-rules", "all-rules"):
        shutil.rmtree(log.folder / "out" / name, ignore_errors=True)
    for night in range(FATIGUE_RUNS + 1):
        cost = timed_run(f"all rules, {night} runs to read", ruled)
    ratios = cost / timed_run("plain", plain)
    print(f"All rules take {ratios[0]:.2f} times the time, and {ratios[1]:.2f} times the CPU.")


if __name__ == "__main__":
    main()
