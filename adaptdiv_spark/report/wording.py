"""Metrics and their changes, in the words and digits that every report uses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from adaptdiv_spark import metrics
from adaptdiv_spark.metrics import Metric
from adaptdiv_spark.report import Cell, Headline, Tone, number

SIGNIFICANT = 0.05
FEWEST_USERS = 30
"""With fewer, an interval is not to be trusted."""
_SLIGHT = 0.01


class Change(NamedTuple):
    """One metric, before and after."""

    key: str
    metric: Metric
    before: float | None
    after: float | None
    margin: float | None = None
    """Half the 95% interval of after - before. None for a figure that is counted exactly."""

    @property
    def relative(self) -> float | None:
        return self.after / self.before - 1 if self.before and self.after is not None else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Of the relative change."""
        if self.relative is None or self.margin in (None, math.inf) or not self.before:
            return None
        reach = (self.margin or 0) / abs(self.before)
        return self.relative - reach, self.relative + reach

    @property
    def tone(self) -> Tone:
        """Blank for a change that may be chance, or for a slight one of an exact figure."""
        if self.before is None or self.after is None:
            return ""
        moved = self.after - self.before
        if abs(moved) <= (_SLIGHT * abs(self.before) if self.margin is None else self.margin):
            return ""
        return "good" if moved * self.metric.sign > 0 else "bad"

    @property
    def sentence(self) -> str:
        name, before, after = self.metric.name, *self.figures
        if before == after:
            return f"{name} stayed at {after}."
        relative = "" if self.relative is None else f" ({self.cell().text})"
        return f"{name} went from {before} to {after}{relative}."

    @property
    def figures(self) -> tuple[str, str]:
        return figure(self.metric, self.before), figure(self.metric, self.after)

    def cell(self) -> Cell:
        if self.metric.of == "correlation" and self.before is not None and self.after is not None:
            return Cell(f"{self.after - self.before:+.3f}")  # a ratio means nothing near 0
        if self.relative is None:
            return Cell("", tone=self.tone)
        text = f"{self.relative:+.1%}" if self.relative < 2 else f"{1 + self.relative:.1f} times"
        return Cell(text, tone=self.tone)

    def row(self) -> list[object]:
        return [label(self.key, self.metric), *self.figures, self.cell()]

    def headline(self) -> Headline:
        moved = f"{self.cell().text} from {self.figures[0]}" if self.before is not None else ""
        change = Cell(moved.strip(), detail=self.metric.meaning, tone=self.tone)
        return Headline(Cell(self.metric.name, self.key), self.figures[1], change)

    def sureness(self) -> str:
        if not self.interval:
            return ""
        return f"{self.interval[0]:+.1%} to {self.interval[1]:+.1%}"


def label(key: str, metric: Metric | None = None) -> Cell:
    metric = metric or metrics.find(key)
    direction = " Lower is better." if metric.lower_is_better else ""
    return Cell(metric.name, key, metric.meaning + direction)


def heading(key: str) -> Cell:
    """For a column, which has no room for the meaning."""
    return Cell(metrics.find(key).name, key)


def figure(metric: Metric, value: float | None) -> str:
    if value is None or not metric.is_share:
        return number(value)
    return f"{value:.1%}" if value >= 0.1 or not value else f"{value:.{2 + (value < 1e-3)}%}"


def what_changed(changed: float | None, gain: Change | None) -> str:
    """`changed` is the share of lists that got another item. Tables have the other figures."""
    sentences = [] if changed is None else [f"{changed:.0%} of lists got at least one other item."]
    if gain and gain.before is not None and gain.after is not None and gain.tone:
        sentences.append(gain.sentence)
        if gain.key == "ild" and gain.tone == "good":
            less = 1 - (1 - gain.after) / (1 - gain.before)
            sentences.append(f"So two items of a list have {less:.0%} less in common.")
    return " ".join(sentences)


def narrowing(ratios: Mapping[str, float]) -> str:
    """From after / before of each measure of the catalogue's exposure that got worse."""
    worse = [
        f"{metrics.find(key).name.lower()} {ratio - 1:+.1%}"
        for key, ratio in ratios.items()
        if abs(ratio - 1) >= 0.0005
    ]
    if not worse:
        return ""
    return f"Re-ranking narrowed the catalogue: {listed(worse)}. Raise exposure.strength."


def percent(share: float) -> str:
    """For a setting, which needs no trailing zeros: 5%."""
    return f"{share * 100:g}%"


def listed(names: Sequence[str]) -> str:
    """As in: a, b and c."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def described(keys: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in keys.items())


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"
