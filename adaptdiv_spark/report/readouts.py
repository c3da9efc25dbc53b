"""The verdict, the tables and the page of a readout. They come from its record alone."""

from collections.abc import Mapping
from typing import Any

from adaptdiv_spark.experiments.comparison import OUTCOMES, POWER
from adaptdiv_spark.report.page import Cell, Page, Section, Table, Tone, Verdict
from adaptdiv_spark.report.wording import (
    FEWEST_USERS,
    SIGNIFICANT,
    Change,
    figure,
    listed,
    p_value,
)

Record = Mapping[str, Any]

_DECIDES = "positive_rows"
_SIZES_ARE_OFF = 0.001
"""The p below which the arms' sizes are no chance. It is strict, as every readout is tested."""


def readout_overview(record: Record) -> tuple[Verdict, list[Table]]:
    return _verdict(record), [_sizes(record), *(_compared(record, arm) for arm in _others(record))]


def readout_page(record: Record) -> Page:
    verdict, (sizes, *compared) = readout_overview(record)
    by_group = [_by_group(record, arm) for arm in _others(record)]
    caution = "Groups are from before the experiment. Of so many, some differ by chance alone."
    sections = [Section("The arms", [*compared, sizes]), Section("By group", by_group, caution)]
    shown = _others(record) if len(record["arms"]) == 2 else []
    headlines = [_change(record, arm, key).headline() for arm in shown for key in OUTCOMES]
    subtitle = f"The experiment {record['experiment']}, {_period(record)}."
    return Page("adaptdiv readout", subtitle, verdict, headlines, record["notes"], sections)


def _verdict(record: Record) -> Verdict:
    arms, others = record["arms"], _others(record)
    users, active = (sum(arm[key] for arm in arms.values()) for key in ("users", "active_users"))
    counted = f"{users:,} users got a list {_period(record)}, and {active:,} had a positive row."
    if record["sizes_p_value"] < _SIZES_ARE_OFF:
        sizes = listed([f"{name} has {arm['users'] / users:.1%}" for name, arm in arms.items()])
        points = {
            "How sure": f"{counted} But {sizes}, too far from their shares to be chance.",
            "Whether to ship": "Not on these figures. Find out why users of an arm got no list.",
        }
        return Verdict("The arms' sizes are off, so the comparison is not fair.", points, "bad")
    tests = {arm: arms[arm]["against_control"].get(_DECIDES) for arm in others}
    if not others:
        return Verdict("One arm has nothing to be compared with.", {"How sure": counted})
    if min(arm["active_users"] for arm in arms.values()) < FEWEST_USERS or not all(tests.values()):
        points = {
            "How sure": f"{counted} Each arm needs at least {FEWEST_USERS} such users.",
            "Whether to ship": "Let the experiment run longer, or on more users.",
        }
        return Verdict("It is too early to tell.", points, "mixed")

    changes = {arm: _change(record, arm, _DECIDES) for arm in others}
    clear = [arm for arm in others if tests[arm]["p_value"] * len(others) < SIGNIFICANT]
    headline, advice, tone = _decision(record["control"], changes, clear)
    moved = [
        f"{arm} against {record['control']}: "
        + " ".join(_sentence(_change(record, arm, key)) for key in OUTCOMES)
        for arm in others
    ]
    base = arms[record["control"]]["metrics"][_DECIDES]
    sure = [
        f"With 95% confidence, {arm} changes positive rows a user by {change.sureness()}; this "
        f"sample could have shown a change of {tests[arm]['detectable'] / base:.1%} or more."
        for arm, change in changes.items()
    ]
    losses = [
        f"{arm} is lower on {OUTCOMES[key].name.lower()}."
        for arm in others
        for key in OUTCOMES
        if _change(record, arm, key).tone == "bad"
    ]
    points = {
        "What changed": " ".join(moved).strip(),
        "What it cost": " ".join(losses) or "No figure is clearly lower than the control's.",
        "How sure": " ".join([counted, *sure, "The arms' sizes fit their shares."]),
        "Whether to ship": advice,
    }
    return Verdict(headline, points, tone)


def _decision(
    control: str, changes: Mapping[str, Change], clear: list[str]
) -> tuple[str, str, Tone]:
    """`clear` are the arms that differ from the control, allowing for the number of arms."""
    gains = {arm: change.relative or 0 for arm, change in changes.items()}
    winners = [arm for arm in clear if gains[arm] > 0]
    best = max(winners or gains, key=gains.__getitem__)
    gain = gains[best]
    if winners:
        headline = f"{best} beats {control}: {gain:.1%} more positive rows a user."
        return headline, f"Ship {best}, if the experiment has run for as long as planned.", "good"
    if len(clear) == len(changes):
        headline = f"{control} does best: {best} has {-gain:.1%} fewer positive rows a user."
        return headline, f"Keep {control}.", "bad"
    worst_case = -min((changes[best].interval or (0, 0))[0], 0)
    advice = (
        f"Ship {best} only if its other gains are worth a possible loss of {worst_case:.1%}. "
        "Four times the users would halve the interval."
    )
    return f"No arm clearly beats {control} on positive rows a user.", advice, "mixed"


def _sentence(change: Change) -> str:
    if change.relative is None:
        return ""
    chance = "" if change.tone else ", which may be chance"
    return f"{change.metric.name} {change.relative:+.1%}{chance}."


def _sizes(record: Record) -> Table:
    users = max(sum(arm["users"] for arm in record["arms"].values()), 1)
    rows = [
        [name, f"{arm['users']:,}", f"{arm['users'] / users:.1%}", f"{arm['share']:.1%}"]
        + [f"{arm['active_users']:,}"]
        for name, arm in record["arms"].items()
    ]
    header = ["Arm", "users", "share", "planned", "with a positive row"]
    note = f"χ² test that the sizes fit the plan, p: {p_value(record['sizes_p_value'])}."
    return Table("Sizes", header, rows, note)


def _compared(record: Record, arm: str) -> Table:
    rows = []
    for key in OUTCOMES:
        change, test = _change(record, arm, key), record["arms"][arm]["against_control"].get(key)
        least = f"{test['detectable'] / change.before:.1%}" if test and change.before else ""
        p = p_value(test["p_value"]) if test else ""
        rows.append([*change.row(), change.sureness(), p, least])
    header = ["", record["control"], arm, "change", "95% interval", "p", "detectable"]
    note = (
        f"Detectable is the least change that a sample of this size shows about {POWER:.0%} of the "
        "time. p is that of Welch's test, with users as the unit."
    )
    return Table(f"{arm} against {record['control']}", header, rows, note, wide=True)


def _by_group(record: Record, arm: str) -> Table:
    def cell(key: str, group: str) -> Cell:
        change = _change(record, arm, key, group)
        detail = change.sureness() and f"{change.cell().text} ({change.sureness()})"
        figures = (figure(change.metric, value) for value in (change.before, change.after))
        return Cell(" → ".join(figures), detail=detail, tone=change.tone)

    base = record["arms"][record["control"]]["groups"]
    rows = [
        [group, f"{base[group]['users']:,} / {own['users']:,}", *(cell(k, group) for k in OUTCOMES)]
        for group, own in record["arms"][arm]["groups"].items()
    ]
    header = ["", "users", *(Cell(OUTCOMES[key].name, key) for key in OUTCOMES)]
    return Table(f"{record['control']} → {arm}", header, rows, wide=True)


def _change(record: Record, arm: str, key: str, group: str | None = None) -> Change:
    base, own = (record["arms"][name] for name in (record["control"], arm))
    base, own = (base["groups"][group], own["groups"][group]) if group else (base, own)
    margin = own["against_control"].get(key, {}).get("margin", float("inf"))
    return Change(key, OUTCOMES[key], base["metrics"].get(key), own["metrics"].get(key), margin)


def _others(record: Record) -> list[str]:
    return [arm for arm in record["arms"] if arm != record["control"]]


def _period(record: Record) -> str:
    runs = len(record["runs"])
    return f"from {record['began'][:10]} to {record['until'][:10]}, in {runs} run{'s' * (runs > 1)}"
