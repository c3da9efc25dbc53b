"""What less redundancy and more even exposure cost on MovieLens 1M, with a plot of every method.

Settings are picked on the validation part: the most precise one that reaches each goal there,
and the most diverse one within 1% of the precision.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyversity
from matplotlib.figure import Figure

from adaptdiv_spark.metrics.aggregate import gini_equity
from adaptdiv_spark.pipeline import choosing, training
from adaptdiv_spark.pipeline.given_lists import as_lists
from adaptdiv_spark.pipeline.measuring import relevant_of
from adaptdiv_spark.pipeline.planning import audience_of, make_plan, served_users
from adaptdiv_spark.pipeline.splitting import read_split
from adaptdiv_spark.pipeline.tuning import confirm, explore
from adaptdiv_spark.rerank.exposure import with_prices
from adaptdiv_spark.rerank.lister import Audience, Lister
from adaptdiv_spark.rerank.settings import Exposure, Rerank, Settings
from adaptdiv_spark.tuning.outcome import keys_of
from adaptdiv_spark.users.rows import Rows
from benchmarks.peers.work import min_max
from benchmarks.studies.di_noia import GRIDS
from benchmarks.studies.frame import job_of, movielens_config, parser_for, print_markdown

METRICS = ["precision", "ild", "gini_equity"]
REDUNDANCY_LEFT = 0.6
EQUITY_FACTOR = 2
DISCOUNTS = [0, 0.25, 0.5, 0.75]
# Prices can spread exposure only over items that are among somebody's candidates.
PRICED_DEPTH = 1_500
PRICED_DISCOUNTS = [-1, -0.5]
STRENGTHS = [0.18, 0.21, 0.24, 0.27, 0.3, 0.42, 0.46, 0.5, 0.55]
SWEEP = [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--plot", type=Path, default=Path("out/frontier.png"))
    options = parser.parse_args()
    name = movielens_config(options.data)
    with job_of(name, options.data, options.set, evaluate={"grids": GRIDS}) as job:
        dataset = read_split(job, keep_log=True, cold=False)
        validation = dataset.for_validation(keep_log=False)
        plan = make_plan(validation, None)
        [variants] = choosing.variants_of(job.config).values()
        tried = list(choosing.try_out(validation, plan, variants, ["precision"]))
        keys, config, _ = choosing.best_of(tried, ["precision"])
        print(f"{config.candidates.model}: {keys}")
        picks = pick(
            validation, choosing.with_model(plan, training.fit(validation, config), config), config
        )

        plan = make_plan(dataset, training.fit(dataset, config), config)
        deep = Curves(dataset, replace(plan, depth=PRICED_DEPTH))
        priced = {"prices": picks.pop("prices")}
        priced["prices, raised to the goal"] = raised(deep, priced["prices"])
        report(dataset, plan, picks)
        report(dataset, deep.plan, priced)
        plot(Curves(dataset, plan), deep, picks | priced, options.plot)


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

    varied = searched(plan.depth, length_discounts=DISCOUNTS, adaptations=["none", "quadrant"])
    floor = 1 - REDUNDANCY_LEFT * (1 - varied.baseline[1])
    even = searched(
        PRICED_DEPTH,
        diversity="gini_equity",
        length_discounts=PRICED_DISCOUNTS,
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
        "within 1%": varied.trials.settings[next(iter(varied.picks(config.tune).values()))],
        "prices": most_precise(even, EQUITY_FACTOR * even.baseline[1]),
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
            keys_of(picks[name]) if column else "",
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


class Curves:
    """Precision lost, redundancy removed (both in percent) and equity gained, on the test part."""

    def __init__(self, dataset, plan):
        def collect(block, item_ids):
            users = served_users(block)
            return [audience_of(block, item_ids, users)], [relevant_of(block, item_ids).take(users)]

        audiences, relevant = dataset.blocks.sum(collect, dataset.item_ids)
        self.plan, self.lister = plan, Lister(plan, Audience.stack(audiences))
        self.pools = list(self.lister.first_pools())
        self.relevant = Rows.stack(relevant).pattern(dataset.items + 1).toarray() > 0
        self.before = self._measures(self.lister.lists(Settings.of([None]), self.pools))

    def own(self, reranks, strengths=()):
        exposures = [Exposure(strength=strength) for strength in strengths]
        settings = with_prices(self.lister, self.pools, Settings.of(reranks), exposures)
        return self._relative(self.lister.lists(settings, self.pools))

    def peer(self, strategy):
        """pyversity gets each attribute's indicators scaled to unit length, side by side."""
        attributes = self.plan.attributes
        holds, bounds = attributes.matrix().toarray(), attributes.first_values
        vectors = holds / np.repeat(
            np.sqrt(np.maximum(attributes.sizes.T, 1)), np.diff(bounds), axis=1
        )
        vectors, points = vectors.astype(np.float32), []
        for diversity in (0.1, 0.3, 0.5, 0.7, 0.85):
            lists = np.empty((len(self.relevant), self.plan.rerank.count), np.int32)
            for pool in self.pools:
                for user, items, scores in zip(
                    pool.users, pool.items, min_max(pool.scores), strict=True
                ):
                    lists[user] = items[
                        strategy(vectors[items], scores, lists.shape[1], diversity).indices
                    ]
            points.append(self._relative(as_lists(Rows.of_padded(lists), self.plan)))
        return np.hstack([[[0], [0], [1]], *points])

    def _relative(self, lists):
        precision, redundancy, equity = self._measures(lists) / self.before
        return np.array([100 * (1 - precision), 100 * (1 - redundancy), equity])

    def _measures(self, lists):
        hits = self.relevant[np.arange(len(self.relevant))[:, None, None], lists.items]
        exposures = lists.exposure(len(self.plan.eligible))[:, self.plan.in_catalogue]
        redundancy = 1 - lists.ild(len(self.plan.attributes.starts)).mean(axis=0)
        return np.array(
            [hits.mean(axis=(0, 2)), redundancy, [gini_equity(one) for one in exposures]]
        )


def plot(curves, deep_curves, picks, path):
    plain = Rerank(adaptation="none")
    methods = {
        "MMR": plain,
        "MMR, adapted": picks["adapted MMR"].rerank,
        "MMR, nearest pick": plain.model_copy(update={"redundancy": "max"}),
        **{
            name: plain.model_copy(update={"method": name.lower()})
            for name in ("DPP", "xQuAD", "calibrated")
        },
    }
    lines = {
        name: curves.own([rerank.model_copy(update={"relevance_weight": w}) for w in SWEEP])
        for name, rerank in methods.items()
    }
    strengths, novelties = [0, 0.5, 1, 1.25, 1.5, 2, 2.5], [0, 0.2, 0.4, 0.6, 0.8, 1.2, 1.6]
    lines["prices"] = curves.own([Rerank(method="none")] * len(strengths), strengths)
    best_priced = picks["prices"]
    around = best_priced.exposure.strength * np.array([0, 0.5, 0.75, 1, 1.25])
    lines["prices, deep candidates"] = deep_curves.own([best_priced.rerank] * len(around), around)
    lines["novelty"] = curves.own([Rerank(method="none", novelty_weight=w) for w in novelties])

    def loss_at_goal(line):
        return np.interp(100 * (1 - REDUNDANCY_LEFT), line[1], line[0], right=np.inf)

    peers = {
        name: curves.peer(getattr(pyversity, name))
        for name in ("mmr", "msd", "dpp", "cover", "ssd")
    }
    best = min(peers, key=lambda name: loss_at_goal(peers[name]))
    lines[f"pyversity {best}"] = peers[best]
    rows = [
        [name, f"{loss:.1f}%"]
        for name, line in lines.items()
        if (loss := loss_at_goal(line)) < np.inf
    ]
    print_markdown(
        "Precision lost at 40% less redundancy, read off the test curves", ["", "loss"], rows
    )

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for name, (lost, removed, equity) in lines.items():
        style = {"color": "black", "linestyle": "--"} if name.startswith("pyversity") else {}
        left.plot(removed, -lost, marker=".", **style)
        right.plot(equity, -lost, marker=".", label=name, **style)
    left.set(
        xlabel="redundancy removed, %",
        ylabel="change in precision@10, %",
        xlim=(-20, 70),
        ylim=(-12, 3),
    )
    right.set(xlabel="gini_equity, times the candidates'", xlim=(0.6, 3))
    for axes in (left, right):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
