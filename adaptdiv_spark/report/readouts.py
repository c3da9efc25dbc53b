"""The verdict, the tables and the page of a readout. They come from its record alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from adaptdiv_spark.experiments.comparison import OUTCOMES, POWER
from adaptdiv_spark.report import Cell, Chapter, Headline, Page, TextTable, Tone, Verdict
from adaptdiv_spark.report.wording import FEWEST_USERS, SIGNIFICANT, figure, label, listed, p_value

Record = Mapping[str, Any]

_SIZES_ARE_OFF = 0.001
"""The p below which the arms' sizes are no chance. It is strict, as every readout is tested."""


class _Effect(NamedTuple):
    """What one arm does to one outcome, against the control."""

    key: str
    control: float | None
    own: float | None
    test: Mapping[str, float]
    """Empty where there are too few users for one."""

    @classmethod
    def of(cls, record: Record, arm: str, key: str, group: str | None = None) -> "_Effect":
        base, own = (record["arms"][name] for name in (record["control"], arm))
        base, own = (base["groups"][group], own["groups"][group]) if group else (base, own)
        theirs, ours = (one["estimates"].get(key) for one in (base, own))
        return cls(key, theirs, ours, own["against_control"].get(key, {}))

    @property
    def tone(self) -> Tone:
        """Blank for a change that may be chance."""
        if self.test.get("p_value", 1) >= SIGNIFICANT:
            return ""
        return "good" if self.test["difference"] > 0 else "bad"

    @property
    def figures(self) -> list[str]:
        return [figure(OUTCOMES[self.key], value) for value in (self.control, self.own)]

    @property
    def interval(self) -> str:
        return f"{self.change('low')} to {self.change('high')}" if self.test else ""

    def change(self, part: str = "difference", sign: str = "+") -> str:
        """A part of the test as a share of the control's figure, if that is above 0."""
        if not self.test:
            return ""
        amount = self.test[part] if sign else abs(self.test[part])
        is_relative = self.control and self.control > 1e-9
        return f"{amount / (self.control or 1):{sign}.1%}" if is_relative else f"{amount:{sign}.3g}"


def readout_overview(record: Record) -> tuple[Verdict, list[TextTable]]:
    compared = [_compared(record, arm) for arm in _others(record)]
    return _verdict(record), [*compared, _observed(record)]


def readout_page(record: Record) -> Page:
    (verdict, tables), others = readout_overview(record), _others(record)
    caution = "Groups are from before the experiment. Of so many, some differ by chance alone."
    by_group = Chapter("By group", [_by_group(record, arm) for arm in others], caution)
    headlines = []
    for effect in _effects(record, others[0])[:3] if len(others) == 1 else []:
        metric, (before, after) = OUTCOMES[effect.key], effect.figures
        change = Cell(f"{effect.change()} from {before}", detail=metric.meaning, tone=effect.tone)
        headlines.append(Headline(Cell(metric.name, effect.key), after, change))
    subtitle = f"The experiment {record['experiment']}, {_period(record)}."
    sections = [Chapter("The arms", tables), by_group]
    return Page("adaptdiv readout", subtitle, verdict, headlines, record["notes"], sections)


def _verdict(record: Record) -> Verdict:
    arms, others, control = record["arms"], _others(record), record["control"]
    users, active = (sum(arm[key] for arm in arms.values()) for key in ("users", "active_users"))
    counted = f"{users:,} users got a list {_period(record)}, and {active:,} of them were active."
    if record["sizes_p_value"] < _SIZES_ARE_OFF:
        sizes = listed([f"{name} has {arm['users'] / users:.1%}" for name, arm in arms.items()])
        points = {
            "Whether to ship": "Not on these figures. Find out why users of an arm got no list.",
            "How sure": f"{counted} But {sizes}, too far from their shares to be chance.",
        }
        return Verdict("The arms' sizes are off, so the comparison is not fair.", points, "bad")
    if not others:
        return Verdict("One arm has nothing to be compared with.", {"How sure": counted})
    effects = {arm: _effects(record, arm) for arm in others}
    deciding = {arm: own[0] for arm, own in effects.items()}
    fewest = min(arm["active_users"] for arm in arms.values())
    if fewest < FEWEST_USERS or not all(effect.test for effect in deciding.values()):
        points = {
            "Whether to ship": f"Keep {control} for now, and let the experiment run longer.",
            "How sure": f"{counted} Each arm needs at least {FEWEST_USERS} active users, who do "
            "not all do the same.",
        }
        return Verdict("It is too early to tell.", points, "mixed")

    headline, advice, tone = _decision(record, deciding)
    moved = [
        f"{OUTCOMES[one.key].name}: {one.change()} in {arm}."
        for arm, own in effects.items()
        for one in own[1:]
        if one.tone
    ]
    sure = [
        f"With 95% confidence, {arm} changes {_measure(record)} by {effect.interval}."
        for arm, effect in deciding.items()
    ]
    if capped := (cap := record["caps"][record["outcomes"][0]])["users_above"]:
        sure.append(
            f"So that no one user decides, the {capped:,} heaviest count as {cap['cap']:,.0f} each."
        )
    points = {
        "Whether to ship": advice,
        "What else changed": " ".join(moved) or "No other figure clearly differs.",
        "How sure": " ".join([*sure, counted]),
    }
    return Verdict(headline, points, tone)


def _decision(record: Record, effects: Mapping[str, _Effect]) -> tuple[str, str, Tone]:
    """The headline, the advice and the tone. The 5% of chance is divided among the arms."""
    control, measure = record["control"], _measure(record)
    clear = [arm for arm in effects if effects[arm].test["p_value"] * len(effects) < SIGNIFICANT]
    winners = [arm for arm in clear if effects[arm].tone == "good"]
    best = max(winners or effects, key=lambda arm: effects[arm].test["difference"])
    effect = effects[best]
    if winners:
        headline = f"{best} beats {control}: {measure} rose by {effect.change(sign='')}."
        return headline, f"Ship {best}, if the experiment has run for as long as planned.", "good"
    if len(clear) == len(effects):
        headline = f"{control} does best: in {best}, {measure} fell by {effect.change(sign='')}."
        return headline, f"Keep {control}.", "bad"
    advice = (
        f"Keep {control}: {best} is not shown to be better. This experiment could only have shown "
        f"a change of {effect.change('detectable', sign='')} or more; four times the users would "
        "halve that."
    )
    return f"No arm clearly beats {control} on {measure}.", advice, "mixed"


def _compared(record: Record, arm: str) -> TextTable:
    rows = [
        [label(one.key, OUTCOMES[one.key]), *one.figures, Cell(one.change(), tone=one.tone)]
        + [one.interval, p_value(one.test["p_value"]) if one.test else ""]
        + [one.change("detectable", sign="")]
        for one in _effects(record, arm)
    ]
    header = ["", record["control"], arm, "change", "95% interval", "p", "detectable"]
    note = (
        "The heaviest users are capped, and figures allow for what users did before the "
        "experiment. Detectable is the least change that an experiment of this size shows about "
        f"{POWER:.0%} of the time."
    )
    return TextTable(f"{arm} against {record['control']}", header, rows, note, wide=True)


def _observed(record: Record) -> TextTable:
    arms = record["arms"].values()
    users = max(sum(arm["users"] for arm in arms), 1)
    rows: list[list[object]] = [
        ["Users", *(f"{arm['users']:,}" for arm in arms)],
        ["Their share", *(f"{arm['users'] / users:.1%}" for arm in arms)],
        ["Planned share", *(f"{arm['share']:.1%}" for arm in arms)],
        ["Active: with a positive row", *(f"{arm['active_users']:,}" for arm in arms)],
    ]
    for key in record["outcomes"][:-3]:
        metric = OUTCOMES[key]
        rows.append([metric.name, *(figure(metric, arm["metrics"].get(key)) for arm in arms)])
    for shelf in next(iter(arms))["shelves"]:
        shares = (f"{arm['shelves'][shelf]:.1%}" for arm in arms)
        rows.append([f"Positive rows on the shelf {shelf}", *shares])
    note = f"χ² test that the sizes fit the plan, p: {p_value(record['sizes_p_value'])}."
    return TextTable("As observed", ["", *record["arms"]], rows, note)


def _by_group(record: Record, arm: str) -> TextTable:
    def cell(one: _Effect) -> Cell:
        detail = one.interval and f"{one.change()} ({one.interval})"
        return Cell(" → ".join(one.figures), detail=detail, tone=one.tone)

    base = record["arms"][record["control"]]["groups"]
    rows = [
        [group, f"{base[group]['users']:,} / {own['users']:,}"]
        + [cell(one) for one in _effects(record, arm, group)]
        for group, own in record["arms"][arm]["groups"].items()
    ]
    header = ["", "users", *(Cell(OUTCOMES[key].name, key) for key in record["outcomes"])]
    return TextTable(f"{record['control']} → {arm}", header, rows, wide=True)


def _effects(record: Record, arm: str, group: str | None = None) -> list[_Effect]:
    """The verdict rests on the first."""
    return [_Effect.of(record, arm, key, group) for key in record["outcomes"]]


def _measure(record: Record) -> str:
    return f"{record['value'] or 'positive rows'} per user"


def _others(record: Record) -> list[str]:
    return [arm for arm in record["arms"] if arm != record["control"]]


def _period(record: Record) -> str:
    runs = len(record["runs"])
    return f"from {record['began'][:10]} to {record['until'][:10]}, in {runs} run{'s' * (runs > 1)}"
