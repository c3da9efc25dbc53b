"""What a page is made of. `html` draws it for a browser, and `console` for a terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array

Tone = Literal["", "good", "mixed", "bad"]
_MOST_POINTS = 400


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


class TextTable(NamedTuple):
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


@dataclass(frozen=True)
class Series:
    name: str
    x: Array
    y: Array
    style: Literal["line", "dots", "ring"] = "line"


@dataclass(frozen=True)
class Axis:
    """Maps values to pixels, between round ticks that enclose them all."""

    ticks: Array
    log: bool
    pixels: tuple[int, int]

    @classmethod
    def around(cls, values: Array, log: bool, pixels: tuple[int, int]) -> "Axis":
        values = np.log10(values) if log else values
        low, high = (values.min(), values.max()) if len(values) else (0, 1)
        rough = ((high - low) or abs(high) or 1) / 5
        steps = 10 ** np.floor(np.log10(rough)) * np.array([1, 2, 5, 10])
        step = max(steps[steps >= rough * 0.999][0], int(log))
        first = np.floor(low / step + 1e-9)
        ticks = np.arange(first, max(np.ceil(high / step - 1e-9), first + 1) + 1) * step
        return cls(10.0**ticks if log else ticks, log, pixels)

    def place(self, values: Array) -> Array:
        ends = self.ticks[[0, -1]]
        scaled = (np.log10(values), np.log10(ends)) if self.log else (values, ends)
        return np.interp(*scaled, self.pixels).round(1)

    def labels(self) -> list[tuple[float, str]]:
        texts = [f"{tick:,.0f}" if tick >= 1000 else f"{tick + 0:g}" for tick in self.ticks]
        return list(zip(self.place(self.ticks), texts, strict=True))


@dataclass(frozen=True)
class Chart:
    width: ClassVar[int] = 500
    height: ClassVar[int] = 290

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log: Literal["", "x", "y", "xy"] = ""
    """The axes with a logarithmic scale, on which points at 0 are left out."""
    note: str = ""

    @cached_property
    def x(self) -> Axis:
        values = np.concatenate([x for x, _ in self._points])
        return Axis.around(values, "x" in self.log, (72, self.width - 24))

    @cached_property
    def y(self) -> Axis:
        values = np.concatenate([y for _, y in self._points])
        return Axis.around(values, "y" in self.log, (self.height - 44, 10))

    def drawn(self) -> list[tuple[Series, list[list[float]]]]:
        """Each series with its pixels. A long one keeps a point for each pixel of its path."""
        drawn = []
        for series, (x, y) in zip(self.series, self._points, strict=True):
            pixels = np.c_[self.x.place(x), self.y.place(y)]
            if len(pixels) > _MOST_POINTS:
                pixels = pixels[np.diff(pixels // 2, axis=0, prepend=-1).any(axis=1)]
            drawn.append((series, pixels.tolist()))
        return drawn

    @cached_property
    def _points(self) -> list[Array]:
        logarithmic = np.array([["x" in self.log], ["y" in self.log]])
        both = [np.array([series.x, series.y], float) for series in self.series]
        return [xy[:, (np.isfinite(xy) & ((xy > 0) | ~logarithmic)).all(axis=0)] for xy in both]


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


Exhibit = TextTable | Chart | Shares | Verdict


class Chapter(NamedTuple):
    """Left out of the page if it has no parts."""

    title: str
    parts: Sequence[Exhibit]
    note: str = ""


class Page(NamedTuple):
    title: str
    subtitle: str
    verdict: Verdict
    headlines: Sequence[Headline]
    notes: Sequence[str]
    sections: Sequence[Chapter]


def number(value: float | None) -> str:
    """Four decimals, or more where it takes them to show two digits."""
    if value is None:
        return "-"
    return f"{value:.4f}" if abs(value) >= 1e-3 or not value else f"{value:.6f}"


def text_of(value: object) -> str:
    return number(value) if value is None or isinstance(value, float) else str(value)
