"""What a page is made of. `html` draws it for a browser, and `commands.printing` for a console."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from adaptdiv_spark.report.charts import Chart

Tone = Literal["", "good", "mixed", "bad"]


@dataclass(frozen=True)
class Cell:
    text: str
    key: str = ""
    """Its name in the config and in JSON, shown beside the text."""
    detail: str = ""
    """Smaller, below the text. A console leaves it out."""
    tone: Tone = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.key})" if self.key else self.text


class Table(NamedTuple):
    title: str
    header: Sequence[object]
    rows: Sequence[Sequence[object]]
    """Of `Cell`s, or of any values: see `text_of`."""
    note: str = ""
    labels: int = 1
    """How many leading columns hold words. The others hold numbers."""
    wide: bool = False
    """Whether it takes the page's whole width."""


class Shares(NamedTuple):
    """One divided bar for each row of counts."""

    title: str
    names: Sequence[str]
    rows: Mapping[str, Sequence[int]]
    note: str = ""


class Verdict(NamedTuple):
    """What the figures come to, for a reader who looks at nothing else."""

    headline: str
    points: Mapping[str, str] = {}
    """Answers, by a short label such as `What it cost`."""
    tone: Tone = ""

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"{key}: {text}" for key, text in self.points.items())])


class Headline(NamedTuple):
    """One large figure."""

    label: Cell
    value: str
    change: Cell


Part = Table | Chart | Shares | Verdict


class Section(NamedTuple):
    """Left out of the page if it has no parts."""

    title: str
    parts: Sequence[Part]
    note: str = ""


class Page(NamedTuple):
    title: str
    subtitle: str
    verdict: Verdict
    headlines: Sequence[Headline]
    notes: Sequence[str]
    sections: Sequence[Section]


def number(value: float | None) -> str:
    """Four decimals, or more where it takes them to show two digits."""
    if value is None:
        return "-"
    return f"{value:.4f}" if abs(value) >= 1e-3 or not value else f"{value:.6f}"


def text_of(value: object) -> str:
    return number(value) if value is None or isinstance(value, float) else str(value)
