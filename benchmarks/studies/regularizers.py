"""What each sign of each diversity term does to MAP and EILD on MovieLens 1M. Nothing is picked."""

from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation import model_search
from adaptdiv_spark.evaluation.measuring import Columns, measure
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.report.wording import described
from adaptdiv_spark.rerank.settings import SettingArrays
from benchmarks.studies.frame import job_of, parser_for, print_markdown
from benchmarks.studies.marks import cell

METRICS = ["map", "map_hits", "eild", "coverage"]
GRIDS = {
    "rank_als": [
        {"regularizer": ["none"]},
        {"regularizer": ["dq", "lap_dq", "plap_dq"], "direction": ["min", "max"]},
    ],
    "recnet": {"beta": [0, 0.1, -0.1]},
}


def main():
    options = parser_for(__doc__).parse_args()
    evaluate = {"models": list(GRIDS), "grids": GRIDS}
    with job_of("movielens-1m", options.data, options.set, evaluate=evaluate) as job:
        study(job)


def study(job):
    dataset = read_split(job, keep_log=True)
    plan = make_plan(dataset, None)
    for model, variants in model_search.grid_points(job.config).items():
        entries = [
            Columns(
                make_plan(dataset, training.fit(dataset, config), config, like=plan),
                SettingArrays.of([None]),
                [described(keys)],
            )
            for keys, config, _ in variants
        ]
        pairs = [(column, 0) for column in range(1, len(entries))]
        results = measure(dataset, entries, METRICS, pairs).results
        lines = [
            [name, *(cell(results, metric, column) for metric in METRICS)]
            for column, name in enumerate(results.columns)
        ]
        print_markdown(
            f"{model}: letters mark a difference from the first row", ["", *METRICS], lines
        )


if __name__ == "__main__":
    main()
