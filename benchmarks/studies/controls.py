"""What less redundancy and more even exposure cost on MovieLens 1M, with a plot of every method.

Settings are picked on the validation part: the most precise one that reaches each goal there,
and the most diverse one within 1% of the precision.
"""

from dataclasses import replace
from pathlib import Path

from adaptdiv_spark.candidates import training
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.workflows.tune import confirm, explore
from benchmarks.studies.curves import REDUNDANCY_LEFT, Curves, plot
from benchmarks.studies.di_noia import GRIDS, MAX_LOSS, chosen_candidates
from benchmarks.studies.frame import job_of, movielens_config, parser_for, print_markdown

METRICS = ["precision", "ild", "gini_equity"]
EQUITY_FACTOR = 2
DISCOUNTS = [0, 0.25, 0.5, 0.75]
# Penalties can spread exposure only over items that are among somebody's candidates.
PENALTY_DEPTH = 1_500
PENALTY_DISCOUNTS = [-1, -0.5]
STRENGTHS = [0.18, 0.21, 0.24, 0.27, 0.3, 0.42, 0.46, 0.5, 0.55]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--plot", type=Path, default=Path("out/frontier.png"))
    options = parser.parse_args()
    name = movielens_config(options.data)
    with job_of(name, options.data, options.set, evaluate={"grids": GRIDS}) as job:
        dataset, validation, config, plan = chosen_candidates(job)
        picks = pick(validation, plan, config)

        plan = make_plan(dataset, training.fit(dataset, config), config)
        deep = Curves(dataset, replace(plan, depth=PENALTY_DEPTH))
        penalised = {"penalties": picks.pop("penalties")}
        penalised["penalties, raised to the goal"] = raised(deep, penalised["penalties"])
        report(dataset, plan, picks)
        report(dataset, deep.plan, penalised)
        plot(Curves(dataset, plan), deep, picks | penalised, options.plot)


def raised(curves, setting):
    """Raise the strength until the final lists reach the goal. Exposure needs no test row."""
    while curves.own([setting.rerank], [setting.exposure.strength])[2, 0] < EQUITY_FACTOR:
        stronger = Exposure(strength=round(setting.exposure.strength + 0.01, 2))
        setting = setting._replace(exposure=stronger)
    return setting


def pick(validation, plan, config):
    def searched(depth, **keys):
        tune = config.tune.model_copy(update={"methods": ["mmr"], **keys})
        return explore(
            validation, replace(plan, depth=depth), config.model_copy(update={"tune": tune})
        )

    def most_precise(outcome, floor, wanted=lambda _: True):
        scores, settings = outcome.trials.scores, outcome.trials.settings
        rows = [row for row, one in enumerate(settings) if scores[row, 1] >= floor and wanted(one)]
        return settings[max(rows, key=lambda row: scores[row, 0])]

    def within_budget(outcome, caution):
        tune = config.tune.model_copy(update={"caution": caution})
        return outcome.trials.settings[outcome.best(tune, MAX_LOSS)]

    varied = searched(plan.depth, length_discounts=DISCOUNTS, adaptations=["none", "quadrant"])
    floor = 1 - REDUNDANCY_LEFT * (1 - varied.baseline[1])
    even = searched(
        PENALTY_DEPTH,
        diversity="gini_equity",
        length_discounts=PENALTY_DISCOUNTS,
        strengths=STRENGTHS,
        adaptations=["none"],
        step=1,
    )
    return {
        "plain MMR": most_precise(
            varied,
            floor,
            lambda one: one.rerank.adaptation == "none" and not one.rerank.length_discount,
        ),
        "adapted MMR": most_precise(varied, floor),
        "within 1%": within_budget(varied, config.tune.caution),
        "within 1%, as measured": within_budget(varied, 0),
        "penalties": most_precise(even, EQUITY_FACTOR * even.baseline[1]),
    }


def report(dataset, plan, picks):
    results = confirm(dataset, plan, picks, METRICS).results

    def against(column, other):
        moved, before = (
            results.differences("precision", column).get(other),
            results.value("precision", 0),
        )
        return f"{moved.mean / before:+.1%} ± {moved.margin / before:.1%}" if moved else ""

    def change(metric, column, form):
        return form(results.value(metric, column)) / form(results.value(metric, 0))

    lines = [
        [
            name,
            picks[name].searched_keys if column else "",
            f"{results.value('precision', column):.4f}",
            against(column, 0),
            against(column, 1),
            f"{change('ild', column, lambda ild: 1 - ild) - 1:+.1%}",
            f"{change('gini_equity', column, float):.2f}x",
        ]
        for column, name in enumerate(results.columns)
    ]
    header = [
        "",
        "setting",
        "precision",
        "against candidates",
        "against plain MMR",
        "redundancy",
        "gini_equity",
    ]
    print_markdown("On the test part", header, lines)


if __name__ == "__main__":
    main()
