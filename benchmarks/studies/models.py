"""Every model on MovieLens 1M, with settings chosen by nDCG on the validation part."""

from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation import model_search
from adaptdiv_spark.evaluation.measuring import Columns, measure
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.report.wording import described
from benchmarks.studies.frame import (
    cpu_seconds,
    job_of,
    movielens_config,
    parser_for,
    print_markdown,
)
from benchmarks.studies.marks import cell

METRICS = ["precision", "recall", "ndcg", "ild", "epc", "coverage", "gini_equity"]
RECENCY = {"half_life_items": [0, 4, 8, 16, 32]}
GRIDS = {
    "popularity": {},
    "random": {},
    "als": {"regularization": [0.01, 0.03], **RECENCY},
    "rank_als": {"regularization": [0.05, 0.2], **RECENCY},
    "item_knn": {"neighbours": [100, 400], **RECENCY},
    "ease": {"regularization": [1000, 4000], **RECENCY},
    "bpr_slim": {"regularization": [0.01, 0.05], **RECENCY},
    "bpr": {"regularization": [0.015, 0.025]},
    "soft_margin": {"regularization": [0.025, 0.04]},
    "fm": {"shown_share": [0, 0.5]},
    "lightfm": {"epochs": [5, 15]},
    "recnet": {"regularization": [0.005, 0.015]},
}


def main():
    options = parser_for(__doc__).parse_args()
    evaluate = {"models": list(GRIDS), "grids": GRIDS}
    with job_of(
        movielens_config(options.data), options.data, options.set, evaluate=evaluate
    ) as job:
        study(job)


def study(job):
    dataset = read_split(job, keep_log=True)
    validation = dataset.for_validation(keep_log=False)
    early_plan, plan = make_plan(validation, None), make_plan(dataset, None)
    baseline, lines = [], []
    for model, variants in model_search.grid_points(job.config).items():
        if len(variants) > 1:
            variants = list(model_search.try_out(validation, early_plan, variants, ["ndcg"]))
        keys, config, _ = model_search.best_of(variants, ["ndcg"])
        start = cpu_seconds()
        trained = training.fit(dataset, config)
        seconds = cpu_seconds() - start
        entry = Columns.unranked(make_plan(dataset, trained, config, like=plan), model)
        results = measure(dataset, [entry, *baseline], METRICS, [(0, 1)] * len(baseline)).results
        baseline = baseline or [entry]
        cells = [cell(results, metric, 0) for metric in METRICS]
        lines.append([f"`{model}`", described(keys), *cells, f"{seconds:.0f}"])
    title = "A marks p < 0.001 against the first model, and a marks p < 0.05"
    print_markdown(title, ["model", "chosen", *METRICS, "CPU s to train"], lines)


if __name__ == "__main__":
    main()
