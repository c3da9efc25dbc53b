"""Default lists on the public logs of `benchmarks.real_logs`, measured on their test parts.

lists    against tuned ALS and the simple rules, what the budget costs and buys, and the default
         weights against plain MMR at equal ILD; one training a log
steady   the share of slots that one added row moves
tune     what `tune`'s pick loses and gains
"""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from adaptdiv_spark import evaluate, load_config, recommend, tune
from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation.measuring import baselines_of, measure_solved
from adaptdiv_spark.lists.planning import make_plan
from benchmarks.real_logs import LOGS, LOGS_IN_TIME
from benchmarks.studies import rivals
from benchmarks.studies.frame import parser_for, print_markdown

METRICS = ["ndcg", "precision", "ild", "gini_equity", "coverage", "max_share", "variety_fit"]
PLAIN_BUDGETS = (0.025, 0.05, 0.1)
"""Plain MMR's figures at the default lists' ILD are read off the line through these."""


def main():
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default lists")
    logs = LOGS | LOGS_IN_TIME
    parser.add_argument("--logs", nargs="+", choices=logs, default=list(logs))
    parser.add_argument("--folder", type=Path, default=Path("out/defaults"))
    options = parser.parse_args()
    configs = {
        name: load_config(logs[name](options.data, options.folder), options.set)
        for name in options.logs
    }
    for part in options.parts or ["lists"]:
        PARTS[part](configs, options.folder)


def measured(config):
    """By column, the metrics of the candidates, the default lists, plain MMR and simple rules."""
    plain = config.rerank.model_copy(update={"adaptation": "none"})
    reranks = {"default": config.rerank}
    reranks |= {f"plain {one}": plain.model_copy(update={"max_loss": one}) for one in PLAIN_BUDGETS}
    with Job(None, config) as job:
        dataset = read_split(job, keep_log=True)
        plan = make_plan(dataset, training.fit(dataset, config), config)
        settings = {name: (rerank, config.exposure) for name, rerank in reranks.items()}
        baselines = baselines_of(dataset, plan, config)
        solved = measure_solved(dataset, plan, settings, METRICS, (), baselines)
    results = solved.results
    found = {name: results.values(column) for column, name in enumerate(results.columns)}
    margin = results.differences("ndcg", 1)[0].margin / found["candidates"]["ndcg"]
    rules = [found[results.columns[column]]["ndcg"] for column in results.baselines]
    found["default"] |= {"margin": margin, "best_rule": max(rules), **solved.budgets[0]}
    return found


def ratios(own, other):
    """Of nDCG, redundancy and equity."""
    redundancy = (1 - own["ild"]) / (1 - other["ild"])
    return own["ndcg"] / other["ndcg"], redundancy, own["gini_equity"] / other["gini_equity"]


def lists(configs, folder):
    found = {name: measured(config) for name, config in configs.items()}
    against_als = {}
    for name, config in configs.items():
        if name not in LOGS_IN_TIME:
            als = evaluate(None, config, lists=rivals.als_lists(config, folder / "rivals" / name))
            against_als[name] = ratios(found[name]["default"], als.metrics["lists"])
    print_tables(found, against_als)


def print_tables(found, against_als):
    means = map(geometric_mean, zip(*against_als.values(), strict=True))
    rows = [*against_als.items(), ("**geometric mean**", means)]
    rows = [[name, *(f"{ratio:.2f}" for ratio in own)] for name, own in rows]
    print_markdown("Against tuned ALS", ["", "nDCG", "redundancy", "`gini_equity`"], rows)

    rows, losses = [], []
    for name, columns in found.items():
        own, before = columns["default"], columns["candidates"]
        losses.append([1 - own[key] / before[key] for key in ("ndcg", "precision")])
        rows.append(
            [name, f"{own['ndcg']:.4f}", f"{own['ndcg'] / own['best_rule']:.2f}"]
            + [f"{own['expected_loss']:.1%}", f"{losses[-1][0]:.1%} ± {own['margin']:.1%}"]
            + [f"{losses[-1][1]:.1%}"]
            + [f"{ratio:.2f}" for ratio in ratios(own, before)[1:]]
        )
    rows.append(["**mean**", "", "", "", *(f"{x:.1%}" for x in np.mean(losses, axis=0)), "", ""])
    header = ["", "nDCG", "over the best rule's", "expected loss", "real loss", "of precision"]
    print_markdown("The budget", [*header, "redundancy", "`gini_equity`"], rows)

    rows = []
    for name, columns in found.items():
        own, plain = columns["default"], [columns[f"plain {one}"] for one in PLAIN_BUDGETS]
        ilds = [one["ild"] for one in plain]
        ndcg, fit = (
            np.interp(own["ild"], ilds, [one.get(key, np.nan) for one in plain], np.nan, np.nan)
            for key in ("ndcg", "variety_fit")
        )
        fits = (f"{x:.3f}".replace("nan", "-") for x in (own.get("variety_fit", np.nan), fit))
        rows.append([name, *fits, f"{own['ndcg'] / ndcg - 1:+.1%}"])
    header = ["", "`variety_fit`", "that of plain MMR", "nDCG against plain MMR"]
    print_markdown("At equal ILD", header, rows)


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
    rows = []
    for name, config in configs.items():
        done = tune(None, config)
        results, keys = done.results, ("ndcg", "ild", "gini_equity")
        changes = (f"{results.value(key, 1) / results.value(key, 0) - 1:+.1%}" for key in keys)
        rows.append([name, *changes, results.columns[1], done.config.rerank.relevance_weight])
    header = ["", "nDCG", "ILD", "`gini_equity`", "pick", "its fixed λ"]
    print_markdown("The pick of `tune` against its candidates", header, rows)


PARTS = {"lists": lists, "steady": steady, "tune": tuning}

if __name__ == "__main__":
    main()
