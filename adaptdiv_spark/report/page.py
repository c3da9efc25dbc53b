"""What a page is made of, and its HTML. The template escapes every text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from adaptdiv_spark.report.charts import Chart


@dataclass(frozen=True)
class Cell:
    text: str
    marks: str = ""
    """A superscript, such as the letters of significance."""
    detail: str = ""
    """Smaller, below the text."""
    stressed: bool = False

    def __str__(self) -> str:
        return f"{self.text} {self.marks}".strip()


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    note: str = ""
    labels: int = 1
    """How many leading columns hold words. The others hold numbers."""


@dataclass(frozen=True)
class Shares:
    """One divided bar for each row of counts."""

    kind: ClassVar[str] = "shares"

    title: str
    names: Sequence[str]
    rows: Mapping[str, Sequence[int]]


class Section(NamedTuple):
    """Left out of the page if it has no parts."""

    title: str
    parts: Sequence[Table | Chart | Shares]


class Headline(NamedTuple):
    name: str
    value: str
    detail: str = ""


class Page(NamedTuple):
    title: str
    subtitle: str
    headlines: Sequence[Headline]
    notes: Sequence[str]
    sections: Sequence[Section]

    def html(self) -> str:
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("adaptdiv_spark", "report"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return environment.get_template("page.html").render(page=self)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.1%}" if before and after is not None else ""
