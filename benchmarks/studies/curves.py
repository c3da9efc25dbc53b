"""Each method's trade of precision for diversity on the test part, as curves and as one plot."""

import numpy as np
import pyversity
from matplotlib.figure import Figure

from adaptdiv_spark.evaluation.measuring import as_lists, relevant_of
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.exposure.solver import Solver
from adaptdiv_spark.lists.planning import user_batch_of
from adaptdiv_spark.metrics.formulas import gini_equity
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.rows import Rows
from benchmarks.peers.work import min_max
from benchmarks.studies.frame import print_markdown

REDUNDANCY_LEFT = 0.6
"""The goal: this share of the candidates' redundancy, which is 1 - ILD."""
SWEEP = [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1]


class Curves:
    """Precision lost, redundancy removed (both in percent) and equity gained, on the test part."""

    def __init__(self, dataset, plan):
        def collect(block, item_ids):
            users = block.served()
            return [user_batch_of(block, plan, users)], [relevant_of(block, item_ids).take(users)]

        batches, relevant = dataset.blocks.sum(collect, dataset.item_ids)
        self.plan, self.reranker = plan, BatchReranker(plan, UserBatch.stack(batches))
        self.solver = Solver(dataset, plan)
        self.pools = list(self.reranker.first_pools())
        self.relevant = Rows.stack(relevant).pattern(dataset.items + 1).toarray() > 0
        self.before = self._measures(self.reranker.lists(SettingArrays.of([None]), self.pools))

    def own(self, reranks, strengths=()):
        exposures = [Exposure(strength=one) for one in list(strengths) or [0] * len(reranks)]
        settings = self.solver.quick_settings(list(zip(reranks, exposures, strict=True)))
        return self._relative(self.reranker.lists(settings, self.pools))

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
    lines["penalties"] = curves.own([Rerank(method="none")] * len(strengths), strengths)
    penalised = picks["penalties"]
    around = penalised.exposure.strength * np.array([0, 0.5, 0.75, 1, 1.25])
    lines["penalties, deep candidates"] = deep_curves.own([penalised.rerank] * len(around), around)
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
