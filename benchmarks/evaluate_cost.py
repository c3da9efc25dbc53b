"""Times `evaluate` beside `run`, as whole processes, on a synthetic log of PANDOR's shape."""

import argparse
import shutil
from pathlib import Path
from statistics import median

from adaptdiv_spark.synthetic import PANDOR_USERS
from benchmarks.logs import Log
from benchmarks.processes import ADAPTDIV, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="1 is PANDOR's 1.9M users")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    folder = options.folder.absolute()
    config, seconds = Log(folder, round(options.scale * PANDOR_USERS)).config("evaluating"), {}
    for command in ("run", "evaluate"):
        runs = [measure([*ADAPTDIV, command, config]) for _ in range(options.repeats)]
        seconds[command] = median(run.seconds for run in runs)
        print(f"{command:9}", *runs)
    shutil.rmtree(folder / "out/evaluating/runs")
    print(f"evaluate takes {seconds['evaluate'] / seconds['run']:.2f} times as long as run")


if __name__ == "__main__":
    main()
