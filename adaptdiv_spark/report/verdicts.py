"""What a measurement on held-out rows comes to: the gain, the cost, and whether to ship."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark import metrics
from adaptdiv_spark.config import Config
from adaptdiv_spark.evaluation.measuring import Measurement
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.report import (
    Tone,
    Verdict,
)
from adaptdiv_spark.report.wording import (
    FEWEST_USERS,
    Change,
    figure,
    listed,
    narrowing,
    percent,
    what_changed,
)
from adaptdiv_spark.rerank.settings import DEFAULT_MAX_LOSS

_NEAR_THE_BUDGET = 1.5
"""A measured loss up to this times the budget is taken for chance, if its interval allows."""


class Judged(NamedTuple):
    """One model's or one shelf's lists: before re-ranking in a column, and after it in the next."""

    measured: Measurement
    before: int
    config: Config
    record: Mapping[str, Any]
    """Its `budget`, and for `evaluate` what was `chosen` on the `validation` part."""

    @property
    def columns(self) -> list[int]:
        return [self.before, self.before + 1]

    def change(self, key: str) -> Change:
        return change_of(self.measured.results, key, *self.columns)


def decision(users: int, gain: Change, cost: Change, budget: float) -> tuple[str, str, Tone]:
    """On re-ranking: the headline, the advice and the tone, from so many tested users."""
    name = gain.metric.name.lower()
    better = "Lists are more varied" if gain.key == "ild" else f"Lists are better on {name}"
    allowed = f"the budget of {percent(budget)}"
    if not cost.before:
        headline = "The cost cannot be measured: the candidates hold no test item."
        return headline, "Do not decide on these figures. Check the notes and the split.", "bad"
    if gain.tone != "good":
        lacking = f"Re-ranking brings no clear gain in {name}"
        if cost.tone == "good":
            return f"{lacking}, but is more accurate.", "Yes, for the accuracy.", "good"
        advice = 'Not with re-ranking. Set rerank.method = "none", or choose other attributes.'
        if cost.tone == "bad":
            return f"{lacking}, and costs accuracy.", advice, "bad"
        return f"{lacking}.", advice, ""
    if not cost.interval or users < FEWEST_USERS:
        headline = f"{better}, at a cost that so few users cannot show."
        return headline, "Not yet. Test on more users.", "mixed"
    low, high = cost.interval
    loss = -(low + high) / 2
    accuracy = "with no clear change in accuracy"
    if low > 0 or high < 0:
        accuracy = f"and {abs(loss):.1%} {'more' if low > 0 else 'less'} accurate"
    headline = f"{better}, {accuracy}."
    if low >= -budget:
        return headline, f"Yes. Any loss is within {allowed}.", "good"
    if high < -budget:
        return headline, f"Not as it is. The loss is clearly above {allowed}.", "bad"
    if loss <= 0:
        return headline, "Yes. No loss shows, though the figures cannot rule one out.", "good"
    if loss <= _NEAR_THE_BUDGET * budget:
        return headline, f"Yes. The loss is in line with {allowed}.", "good"
    return headline, f"Only to a share of users first. The loss may be above {allowed}.", "mixed"


def change_of(results: Results, key: str, before: int, after: int) -> Change:
    """With the paired interval where the two columns were compared, and else an unpaired one."""
    paired = results.differences(key, after).get(before)
    paired = paired or results.differences(key, before).get(after)
    margins = [results.margin(key, column) for column in (before, after)]
    unpaired = None if None in margins else float(np.hypot(*np.array(margins)))
    values = results.value(key, before), results.value(key, after)
    return Change(key, metrics.find(key), *values, paired.margin if paired else unpaired)


def verdict_on(judged: Judged, is_tuned: bool = False) -> Verdict:
    """By the two metrics of `[tune]`, the budget, and the most accurate simple rule."""
    results, tune, (before, after) = judged.measured.results, judged.config.tune, judged.columns
    budget = judged.record["budget"]
    gain = judged.change(tune.diversity if tune.diversity in results.metrics else "epc")
    cost = judged.change(tune.accuracy)
    limit = budget["max_loss"] or DEFAULT_MAX_LOSS
    headline, advice, tone = decision(results.sums.tested, gain, cost, limit)
    if cost.before and judged.config.rerank.method == "none" and not is_tuned:
        headline, advice, tone = "The lists are not re-ranked.", "Yes.", "good"
    if gain.tone == "good" and cost.tone == "bad" and tone != "good":
        cheaper = "`adaptdiv tune` looks for a setting that costs less."
        advice += " Lower rerank.max_loss." if is_tuned else f" {cheaper}"
    if narrowed := narrowing(budget["narrowed"]):
        advice += f" {narrowed}"

    rule = max(results.baselines, key=lambda column: results.value(tune.accuracy, column) or 0)
    name = results.columns[rule]
    lead, lead_before = (change_of(results, tune.accuracy, own, rule) for own in (after, before))
    if lead.tone == "good" and results.sums.tested >= FEWEST_USERS:
        wins = f'The simple rule "{name}" beats these lists on accuracy'
        if judged.config.exposure.max_share:
            headline += f" {wins}, but does not keep your cap on exposure."
        elif lead_before.tone == "good":
            headline, tone = f"{wins}: {lead.figures[1]} against {lead.figures[0]}.", "bad"
            advice = "No. Serve that rule, or compare other models with evaluate.models."
        else:
            headline += f" {wins}, but not clearly before re-ranking."

    expected = budget["expected_loss"] if tune.accuracy == "ndcg" else None
    changed = results.sums.changed[after, before] / max(int(results.sums.lists[after]), 1)
    points = {
        "What changed": what_changed(changed, gain),
        "What it cost": cost.sentence
        + ("" if expected is None else f" The model expected {-expected:+.1%}."),
        "Simple rules": f'The most accurate is "{name}". On {lead.metric.name.lower()} it has '
        f"{lead.figures[1]}, and these lists have {lead.figures[0]}.",
        "How sure": _sureness(results, cost, f"the change in {cost.metric.name.lower()}"),
        "Whether to ship": advice,
    }
    return Verdict(headline, points, tone)


def verdict_on_shelves(shelves: Mapping[str, Judged]) -> Verdict:
    verdicts = {name: verdict_on(judged) for name, judged in shelves.items()}
    points = {
        name: f"{one.headline} Ship it? {one.points['Whether to ship']}"
        for name, one in verdicts.items()
    }
    verdict = Verdict("Every shelf is fit to ship.", points, "good")
    if doubtful := [name for name, one in verdicts.items() if one.tone != "good"]:
        verdict = Verdict(
            f"Look at these shelves before you ship: {listed(doubtful)}.", points, "mixed"
        )
    return verdict


def verdict_on_models(models: Mapping[str, Judged]) -> Verdict:
    """By the models' candidates. The simple rules take part only if one clearly wins."""
    first = next(iter(models.values()))
    results, key = first.measured.results, first.config.evaluate.choose_by[0]
    metric, columns = metrics.find(key), {name: one.before for name, one in models.items()}
    values = [results.value(key, column) or 0 for column in range(len(results.columns))]
    best, second, *_ = sorted(columns, key=lambda name: -values[columns[name]])
    ranking = [f"{name} {figure(metric, values[column])}" for name, column in columns.items()]
    rule = max(results.baselines, key=values.__getitem__)
    if metric.of == "hits" and change_of(results, key, columns[best], rule).tone == "good":
        best, second = f'the simple rule "{results.columns[rule]}"', best
        columns[best] = rule
    if not values[columns[best]]:
        return Verdict(f"No model scores above 0 on {metric.name.lower()}.", tone="bad")
    lead = change_of(results, key, columns[second], columns[best])
    points = {
        "What was compared": f"{metric.name} before re-ranking: {', '.join(ranking)}.",
        "How sure": _sureness(results, lead, f"the lead of {best} over {second}"),
    }
    if lead.tone == "good" and results.sums.tested >= FEWEST_USERS:
        points["Whether to ship"] = f"Use {best}."
        return Verdict(f"The best on {metric.name.lower()} is {best}.", points, "good")
    points["Whether to ship"] = f"Take the cheaper of {best} and {second}."
    return Verdict(f"{best} is ahead of {second}, but that may be chance.", points, "mixed")


def _sureness(results: Results, change: Change, what: str) -> str:
    users = f"Measured on {results.sums.tested:,} users with a test item"
    if not change.interval or results.sums.tested < FEWEST_USERS:
        return f"{users}, which is too few to be sure of anything."
    return (
        f"{users}. With 95% confidence, {what} is {change.sureness()}. Only an experiment shows "
        "how users respond to the lists."
    )
