"""Default lists against what a team runs today, on the eight logs of `benchmarks.real_logs`.

accuracy   default lists against the rivals' plain top 10, and against their own candidates
weights    the default weights against plain MMR at equal ILD
steady     the share of slots that one added row moves
tune       what `tune` loses on the test part, over three seeds
"""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from adaptdiv_spark import evaluate, load_config, recommend, tune
from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation.measuring import measure_settled
from adaptdiv_spark.lists.planning import make_plan
from benchmarks.real_logs import LOGS
from benchmarks.studies import rivals
from benchmarks.studies.frame import parser_for, print_markdown

FIGURES = ["nDCG", "redundancy", "`gini_equity`", "`coverage`", "top share"]
SEEDS = 3
HALVINGS = 10


def main():
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--folder", type=Path, default=Path("out/defaults"))
    options = parser.parse_args()
    configs = {
        name: load_config(LOGS[name](options.data, options.folder), options.set)
        for name in options.logs
    }
    for part in options.parts or PARTS:
        PARTS[part](configs, options.folder)


def figures_of(metrics):
    names = ["ndcg", "ild", "gini_equity", "coverage", "max_share"]
    return np.array([1 - metrics[name] if name == "ild" else metrics[name] for name in names])


def accuracy(configs, folder):
    found = {}
    for name, config in configs.items():
        found[name] = evaluate(None, config).metrics
        rivals.make_lists(config, folder / "rivals" / name)
        for rival in rivals.RIVALS:
            lists = pd.read_parquet(folder / "rivals" / name / f"{rival}-test.parquet")
            found[name][rival] = evaluate(None, config, lists=lists).metrics["lists"]
    rows = [
        [name, *(f"{x:.4f}" for x in figures_of(one["reranked"]))] for name, one in found.items()
    ]
    print_markdown("Default lists", ["", *FIGURES], rows)
    others = {"als": "tuned ALS", "items": "tuned EASE or item kNN", "candidates": "the candidates"}
    for other, title in others.items():
        ratios = {
            n: figures_of(one["reranked"]) / figures_of(one[other]) for n, one in found.items()
        }
        print_ratios(f"Against {title}", FIGURES, ratios)


def weights(configs, folder):
    """Plain MMR has its own default prices. Finding its λ reads no test row."""
    ratios = {}
    for name, config in configs.items():
        with Job(None, config) as job:
            dataset = read_split(job, keep_log=False)
            plan = make_plan(dataset, training.fit(dataset))
            own, low, high = measured(dataset, plan), 0, 1
            for _ in range(HALVINGS):
                middle = (low + high) / 2
                keys = ['rerank.adaptation="none"', f"rerank.relevance_weight={middle}"]
                plain = measured(dataset, plan, *keys, "rerank.length_discount=0")
                low, high = (low, middle) if plain[1] > own[1] else (middle, high)
        ratios[name] = own / plain
    print_ratios("Against plain MMR", FIGURES[:3], {name: x[:3] for name, x in ratios.items()})


def measured(dataset, plan, *overrides):
    config = load_config(dataset.job.config, overrides)
    names = ["ndcg", "ild", "gini_equity", "coverage", "max_share"]
    results = measure_settled(dataset, plan, config, ["before", "after"], names)[1].results
    return figures_of(results.values(1))


def steady(configs, folder):
    """The last row is given once more: for a new item, the first row's, and the commonest that
    its user lacks."""
    rows = []
    for name, config in configs.items():
        log = read_log(config.interactions)
        keys = config.model_dump(exclude_unset=True, exclude_none=True)
        for key in ("path", "separator", "columns"):
            keys["interactions"].pop(key, None)
        user, item, value = (getattr(config.interactions, key) for key in ("user", "item", "value"))
        last = log.tail(1).assign(**{value: "5"} if value else {})
        own = log[item][log[user] == log[user].iloc[-1]]
        ids = ("0", log[item].iloc[0], log[item][~log[item].isin(own)].mode()[0])
        added = [pd.concat([log, last.assign(**{item: one})]) for one in ids]
        before, *after = (lists_of(keys, one) for one in (log, *added))
        rows.append([name, *(f"{1 - len(before.merge(one)) / len(before):.2%}" for one in after)])
    print_markdown(
        "Slots that one row moves", ["", "a new item", "a known item", "the commonest"], rows
    )


def read_log(table):
    separator, names = table.separator or ",", table.columns or None
    return pd.read_csv(table.path, sep=separator, names=names, dtype=str, engine="python")


def lists_of(config, log):
    with recommend(None, config, interactions=log) as result:
        return result.lists[["user", "rank", "item"]]


def tuning(configs, folder):
    rows, everything = [], []
    for name, config in configs.items():
        changes, picks = [], []
        for seed in range(SEEDS):
            done = tune(None, load_config(config, [f"seed={seed}"]))
            names, results = ("precision", "ild", "gini_equity"), done.results
            changes.append([results.value(n, 1) / results.value(n, 0) - 1 for n in names])
            changed = done.config.rerank.relevance_weight < 1
            picks.append(results.columns[1] if changed else "no change")
        everything += changes
        rows.append([name, *(f"{x:+.1%}" for x in np.mean(changes, axis=0)), ", ".join(picks)])
    rows.append(["**mean**", *(f"{x:+.1%}" for x in np.mean(everything, axis=0)), ""])
    header = ["", "precision", "ILD", "`gini_equity`", "picks"]
    print_markdown("The pick of `tune` against its candidates", header, rows)


def print_ratios(title, header, ratios):
    means = [geometric_mean(column) for column in zip(*ratios.values(), strict=True)]
    rows = [*ratios.items(), ("**geometric mean**", means)]
    print_markdown(title, ["", *header], [[name, *(f"{x:.2f}" for x in xs)] for name, xs in rows])


PARTS = {"accuracy": accuracy, "weights": weights, "steady": steady, "tune": tuning}

if __name__ == "__main__":
    main()
