"""What a measurement on held-out rows comes to: the gain, the cost, and whether to ship."""

from collections.abc import Mapping

from adaptdiv_spark import metrics
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.report.page import Tone, Verdict
from adaptdiv_spark.report.results import change_of
from adaptdiv_spark.report.wording import FEWEST_USERS, Change, figure, listed, what_changed

_GUARDED = ("coverage", "gini_equity", "max_share")
_OFFLINE = "Past rows only stand in for what users will do; an [experiment] measures that."


def of_reranking(
    results: Results, before: int, after: int, tune: Tune, is_tuned: bool = False
) -> Verdict:
    """Judged by the two metrics and the budget of `[tune]`."""
    wanted = [key for key in (tune.diversity, "epc") if key in results.metrics][0]
    gain, cost = (change_of(results, key, before, after) for key in (wanted, tune.accuracy))
    others = [change_of(results, key, before, after) for key in _GUARDED if key != wanted]
    worse = [change for change in others if change.tone == "bad"]
    lists = max(int(results.sums.lists[after]), 1)
    changed = results.sums.changed.get((after, before))
    shown = [gain, *(change for change in others if change.tone)]
    headline, advice, tone = decision(results.sums.tested, gain, cost, tune.max_loss)
    if cost.tone == "bad" and tone != "good" and not is_tuned:
        advice += " `adaptdiv tune` looks for a setting that costs less."
    if worse:
        names = listed([change.metric.name.lower() for change in worse])
        advice += f" Mind that {names} got worse; exposure.strength works against that."
    points = {
        "What changed": what_changed(None if changed is None else changed / lists, shown),
        "What it cost": cost.sentence,
        "How sure": _sureness(results, cost),
        "Whether to ship": advice,
    }
    return Verdict(headline, points, "mixed" if worse and tone == "good" else tone)


def of_models(results: Results, firsts: Mapping[str, int], key: str) -> Verdict:
    """`firsts` has the column of each model's candidates, and `key` ranks them."""
    metric = metrics.find(key)
    values = {model: results.value(key, column) or 0 for model, column in firsts.items()}
    (best, second, *_), first = sorted(values, key=lambda model: -values[model]), next(iter(firsts))
    if not values[best]:
        return Verdict(f"No model scores above 0 on {metric.name.lower()}.", tone="bad")
    lead = change_of(results, key, firsts[second], firsts[best])
    is_clear = lead.tone == "good" and results.sums.tested >= FEWEST_USERS
    ranking = [f"{model} {figure(metric, value)}" for model, value in values.items()]
    switch = "Keep" if best == first else "Prefer"
    points = {
        "What was compared": f"{metric.name} before re-ranking: {', '.join(ranking)}.",
        "How sure": _sureness(results, lead, f"the lead of {best} over {second}"),
        "Whether to ship": (
            f"{switch} {best}." if is_clear else f"Take the cheaper of {best} and {second}."
        )
        + " Each model's own verdict says what re-ranking changes and costs.",
    }
    if is_clear:
        return Verdict(f"{best} is the best model on {metric.name.lower()}.", points, "good")
    return Verdict(f"{best} is ahead of {second}, but that may be chance.", points, "mixed")


def of_lists(results: Results, tune: Tune) -> Verdict:
    """Of somebody else's lists, which are compared with nothing."""
    keys = dict.fromkeys([tune.accuracy, tune.diversity, "coverage"])
    found = {metrics.find(key): results.value(key, 0) for key in keys if key in results.metrics}
    figures = [f"{metric.name.lower()} {figure(metric, value)}" for metric, value in found.items()]
    accuracy, margin = metrics.find(tune.accuracy), results.margin(tune.accuracy, 0)
    sure = f"Measured on {results.sums.tested:,} users with a test item"
    if margin and results.sums.tested >= FEWEST_USERS:
        sure += f": {accuracy.name.lower()} is known to ± {figure(accuracy, margin)}, at 95%"
    points = {
        "How sure": f"{sure}.",
        "Whether to ship": "One set of lists cannot tell. Measure others on the same split.",
    }
    return Verdict(f"{results.sums.lists[0]:,} lists: {listed(figures)}.", points)


def decision(users: int, gain: Change, cost: Change, budget: float) -> tuple[str, str, Tone]:
    """The headline, the advice and the tone, from so many tested users."""
    better = "More varied lists" if gain.key == "ild" else f"Better {gain.metric.name.lower()}"
    allowed = f"the {budget * 100:g}% that tune.max_loss allows"
    if not cost.before:
        return (
            "The cost cannot be measured: the candidates hold no test item.",
            "Do not decide on these figures. Check the notes and the split.",
            "bad",
        )
    if gain.tone != "good":
        lacking = f"Re-ranking brings no clear gain in {gain.metric.name.lower()}"
        if cost.tone == "bad":
            return f"{lacking}, and costs accuracy.", "No.", "bad"
        if cost.tone == "good":
            return f"{lacking}, but is more accurate.", "Yes, for the accuracy.", "good"
        return f"{lacking}.", "There is no reason to, on this metric.", ""
    if not cost.interval or users < FEWEST_USERS:
        return f"{better}, at a cost that so few users cannot show.", "Test on more users.", "mixed"
    low, high = cost.interval
    if low >= -budget:
        price = "and more accurate too" if low > 0 else "at no real cost in accuracy"
        return f"{better}, {price}.", f"Yes. Any loss is within {allowed}.", "good"
    if high < 0:
        passes = "is above" if high < -budget else "may be above"
        return (
            f"{better}, for {-(low + high) / 2:.1%} of their accuracy.",
            f"Only if the gain is worth that. The loss {passes} {allowed}.",
            "mixed",
        )
    return (
        f"{better}, with no clear change in accuracy.",
        f"Yes, if you can bear a loss of up to {-low:.1%}, which is more than {allowed}. If not, "
        "try it on a share of users first.",
        "mixed",
    )


def _sureness(results: Results, change: Change, what: str = "") -> str:
    users = f"Measured on {results.sums.tested:,} users with a test item"
    if not change.interval or results.sums.tested < FEWEST_USERS:
        return f"{users}, which is too little to be sure of anything."
    what = what or f"the change in {change.metric.name.lower()}"
    return f"{users}. With 95% confidence, {what} is {change.sureness()}. {_OFFLINE}"
