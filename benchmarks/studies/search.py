"""How much of the whole grid's hypervolume the search reaches, on MovieLens 1M.

The area is taken above the worst precision and the worst ILD of the grid. The grid is scored once;
the search then looks its settings up, under several seeds.
"""

import numpy as np

from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.evaluation.picks import frontier
from adaptdiv_spark.evaluation.setting_search import SettingScorer, grids_of, search
from adaptdiv_spark.exposure.solver import Solver
from adaptdiv_spark.lists.planning import make_plan
from benchmarks.studies.frame import job_of, movielens_config, parser_for, print_markdown

SEEDS = 5
BUDGETS = (60, 400, 1_800)


def main():
    options = parser_for(__doc__).parse_args()
    tune = {"adaptations": ["quadrant", "fuzzy"], "max_users": 500}
    with job_of(movielens_config(options.data), options.data, options.set, tune=tune) as job:
        validation = read_split(job, keep_log=True, cold=False).for_validation(keep_log=False)
        config = job.config
        plan = make_plan(validation, training.fit(validation, config), config)
        with Solver(validation, plan) as solver:
            score = SettingScorer(validation, plan, config.tune, solver, None)
            grids = grids_of(config.tune, config.rerank, config.exposure)
            lines = [compare(grid, search([grid], score, np.inf, 0)) for grid in grids]
    header = ["", *(f"{budget:,} settings" for budget in BUDGETS)]
    print_markdown(f"Of the hypervolume: {score.users:,} users, {SEEDS} seeds", header, lines)


def hypervolume(scores, reference):
    """The area above `reference` that some setting beats."""
    accuracy, diversity = np.maximum(scores[frontier(scores)] - reference, 0).T
    return float(accuracy @ np.diff(diversity, prepend=0))


def compare(grid, whole):
    known, worst = dict(zip(whole.settings, whole.figures, strict=True)), whole.scores.min(axis=0)

    def share(budget, seed):
        found = search([grid], lambda some: np.array([known[one] for one in some]), budget, seed)
        return hypervolume(found.scores, worst) / hypervolume(whole.scores, worst)

    means = (np.mean([share(budget, seed) for seed in range(SEEDS)]) for budget in BUDGETS)
    return [*whole.by_family(), *(f"{mean:.1%}" for mean in means)]


if __name__ == "__main__":
    main()
