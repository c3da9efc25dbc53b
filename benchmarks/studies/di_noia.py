"""Tables 4, 6, 8 and 10 of Di Noia et al., and adaptive against plain re-ranking at equal ILD.

Everything is picked on the validation part, and reported on the test part.
"""

import numpy as np

from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation import model_search
from adaptdiv_spark.evaluation.measuring import Columns, measure
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.report.wording import described, p_value
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.workflows.tune import confirm, explore
from benchmarks.studies.frame import job_of, movielens_config, parser_for, print_markdown
from benchmarks.studies.marks import cell

METRICS = ["precision", "recall", "ndcg", "ild", "s_recall", "alpha_ndcg"]
RULES = ["most_accurate", "weighted_mean", "budget"]
MAX_LOSS = 0.01
GRIDS = {
    "als": {"regularization": [0.01, 0.03, 0.1], "alpha": [0.3, 1, 3]},
    "bpr_slim": {"regularization": [0.01, 0.05]},
}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--books", action="store_true", help="Facebook Books, not MovieLens 1M")
    parser.add_argument("--model", choices=GRIDS, default="als")
    options = parser.parse_args()
    name = "facebook-books" if options.books else movielens_config(options.data)
    sections = {"candidates": {"model": options.model}, "evaluate": {"grids": GRIDS}}
    with job_of(name, options.data, options.set, **sections) as job:
        study(job)


def chosen_candidates(job):
    """The split, and the model's most precise settings: as a config, and as a validation plan."""
    dataset = read_split(job, keep_log=True, cold=False)
    validation = dataset.for_validation(keep_log=False)
    plan = make_plan(validation, None)
    [variants] = model_search.grid_points(job.config).values()
    tried = list(model_search.try_out(validation, plan, variants, ["precision"]))
    keys, config, _ = model_search.best_of(tried, ["precision"])
    print(
        f"Attributes: {', '.join(config.attributes)}. {config.candidates.model}: {described(keys)}."
    )
    plan = make_plan(validation, training.fit(validation, config), config, like=plan)
    return dataset, validation, config, plan


def study(job):
    dataset, validation, config, plan = chosen_candidates(job)
    outcome = explore(validation, plan, config)
    plan = make_plan(dataset, training.fit(dataset, config), config)
    adaptive = {}
    for rule in RULES:
        rows = outcome.picks(config.tune.model_copy(update={"pick": rule}), MAX_LOSS)
        picks = {name: outcome.trials.settings[rows[name]] for name in outcome.trials.by_family()}
        results = confirm(dataset, plan, picks, METRICS).results
        settings = [["", ""], *(columns_of(pick.rerank) for pick in picks.values())]
        lines = [
            [name, *settings[column], *(cell(results, metric, column) for metric in METRICS)]
            for column, name in enumerate(results.columns)
        ]
        title = f"Picked by {rule}; among all families, {next(iter(rows))}"
        print_markdown(title, ["", "weights", "λ", *METRICS], lines)
        adaptive |= {
            (rule, name): pick.rerank
            for name, pick in picks.items()
            if pick.rerank.adaptation != "none" and rule != "most_accurate"
        }
    at_equal_ild(dataset, plan, adaptive)


def columns_of(rerank):
    adapted = rerank.adaptation != "none"
    weights = ", ".join(f"{weight:g}" for weight in rerank.quadrant_weights) if adapted else ""
    return [weights, f"{rerank.relevance_weight:g}"]


def at_equal_ild(dataset, plan, adaptive):
    """Each adaptive pick against the plain λ with its ILD, which is found without any test row."""

    def results_of(reranks, names, pairs=()):
        entry = Columns(plan, SettingArrays.of(reranks), [""] * len(reranks))
        return measure(dataset, [entry], names, pairs).results

    def plain(rerank, relevance_weight):
        keys = {"adaptation": "none", "relevance_weight": float(relevance_weight)}
        return rerank.model_copy(update=keys)

    def ilds(reranks):
        return results_of(reranks, ["ild"]).sums.moments["ild"].mean[0]

    weights, methods = np.linspace(1, 0, 51), {pick.method: pick for pick in adaptive.values()}
    curves = {name: ilds([plain(one, w) for w in weights]) for name, one in methods.items()}
    matched = {}
    for (key, pick), ild in zip(adaptive.items(), ilds(list(adaptive.values())), strict=True):
        weight = first_crossing(weights, curves[pick.method] - ild)
        if weight is None or pick.relevance_weight == 1:
            print(f"\nNot compared, as it changes nothing or no plain λ has its ILD: {key}")
        else:
            matched[key] = plain(pick, weight)
    picks, rivals = [adaptive[key] for key in matched], list(matched.values())
    pairs = [(own, own + len(picks)) for own in range(len(picks))]
    results, lines = results_of(picks + rivals, ["precision", "ild"], pairs), []
    for (rule, name), rival, (own, other) in zip(matched, rivals, pairs, strict=True):
        gain = results.differences("precision", own)[other]
        values = [results.value(m, column) for m in ("ild", "precision") for column in (own, other)]
        lines.append(
            [rule, name, f"{rival.relevance_weight:.3f}", *(f"{value:.4f}" for value in values)]
            + [f"{gain.mean:+.4f} ± {gain.margin:.4f}", p_value(gain.p_value)]
        )
    header = [
        "rule",
        "",
        "plain λ",
        "ild",
        "plain ild",
        "precision",
        "plain precision",
        "gain",
        "p",
    ]
    print_markdown("At equal ILD", header, lines)


def first_crossing(weights, gaps):
    """The highest λ at which the gap is 0. ILD need not rise as λ falls: xQuAD can lower it."""
    for before in np.flatnonzero(gaps[:-1] * gaps[1:] < 0):
        share = gaps[before] / (gaps[before] - gaps[before + 1])
        return weights[before] + share * (weights[before + 1] - weights[before])
    return None


if __name__ == "__main__":
    main()
