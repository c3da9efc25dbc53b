"""Tables 4 to 8 of Sidana et al., from a file laid out as PANDOR's Ratings.

β and the regulariser are picked on the validation part. Users who have only test rows are left
out: every model would give them the same list.
"""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pyarrow.csv

from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation import model_search
from adaptdiv_spark.evaluation.measuring import Columns, measure
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.report import number
from adaptdiv_spark.report.wording import described
from adaptdiv_spark.synthetic import Shop
from benchmarks.studies.frame import job_of, parser_for, print_markdown

# The authors' code divides by the hits, so their MAP is `map_hits`.
COLUMNS = {
    "map_hits@1": "MAP@1",
    "map_hits@5": "MAP@5",
    "map_hits": "MAP@10",
    "eild": "EILD@10",
    "map": "`map`",
}
BOTH = ["map_hits", "eild"]


def main():
    parser = parser_for(__doc__, data=False)
    parser.add_argument("file", type=Path)
    parser.add_argument("--synthetic", type=int, metavar="USERS", help="first write FILE, new")
    options = parser.parse_args()
    if options.synthetic:
        if options.file.exists():
            parser.error(f"{options.file} exists")
        pyarrow.csv.write_csv(Shop.generate().log(options.synthetic), options.file)
    overrides = [f"interactions.path={json.dumps(str(options.file))}", *options.set]
    with job_of("pandor-protocol", "data", overrides) as job:
        study(job)


def study(job):
    dataset = read_split(job, keep_log=True, cold=False)
    validation = dataset.for_validation(keep_log=True)
    early_plan, plan = make_plan(validation, None), make_plan(dataset, None)
    variants = model_search.grid_points(job.config)
    print(f"{dataset.sizes}; {validation.sizes.tested_users} users on validation")
    models = {}

    @functools.cache
    def tested(model, place, interacted):
        config = variants[model][place].config
        if (model, place) not in models:
            models[model, place] = training.fit(dataset, config)
        own = make_plan(dataset, models[model, place], config, like=plan)
        own = replace(own, sourcing=replace(own.sourcing, only_history=interacted))
        entry = Columns.unranked(own, model)
        results = measure(dataset, [entry], list(COLUMNS)).results
        return {name: number(results.value(name, 0)) for name in COLUMNS}

    # The first point of each grid is the model without a diversity term.
    for title, interacted in (("Table 4: interacted items", True), ("Table 5: all items", False)):
        lines = [[model, *tested(model, 0, interacted).values()] for model in variants]
        print_markdown(title, ["", *COLUMNS.values()], lines)

    def both(model, place):
        return [tested(model, place, False)[name] for name in BOTH]

    last = []
    for table, model in ((6, "recnet"), (7, "rank_als")):
        tried = list(model_search.try_out(validation, early_plan, variants[model], BOTH))
        rules = {
            "MAP@10": model_search.best_of(tried, ["map_hits"]),
            "EILD": model_search.best_of(tried, ["eild"]),
            "harmonic mean": model_search.best_of(tried, BOTH),
            "the same, rewarding diversity": model_search.best_of(
                list(filter(diversifies, tried)), BOTH
            ),
        }
        points = [variant.keys for variant in variants[model]]
        lines = [
            [rule, described(best.keys), *both(model, points.index(best.keys))]
            for rule, best in rules.items()
        ]
        print_markdown(f"Table {table}: {model}", ["maximised", "", "MAP@10", "EILD@10"], lines)
        last.append([model, *both(model, 0), *lines[-1][2:]])
    header = ["", "MAP@10 before", "EILD@10 before", "MAP@10 after", "EILD@10 after"]
    print_markdown("Table 8: with diversity", header, last)


def diversifies(variant):
    return variant.keys.get("beta", 0) < 0 or variant.keys.get("direction") == "max"


if __name__ == "__main__":
    main()
