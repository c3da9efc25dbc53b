"""Pages and tables as HTML. They are built as trees, so that no text can become markup."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from adaptdiv_spark.errors import printable
from adaptdiv_spark.redaction import without_passwords
from adaptdiv_spark.report import Cell, Chart, Exhibit, Page, Shares, TextTable, Verdict, text_of

_COLOURS = 12
_LEAST_LABELLED = 0.08


class Displayed:
    """A result that shows as its verdict and tables. As a dataclass it needs `repr=False`."""

    def overview(self) -> tuple[Verdict, Sequence[TextTable]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return printable(f"<{type(self).__name__}: {self.overview()[0].headline}>")

    def _repr_html_(self) -> str:
        return _fragment_html(*self.overview())


def page_html(page: Page) -> str:
    style = Element("style")
    style.text = files(__package__).joinpath("page.css").read_text("utf-8")
    viewport = _tag("meta", name="viewport", content="width=device-width, initial-scale=1")
    head = _tag("head", _tag("meta", charset="utf-8"), viewport, _tag("title", page.title), style)
    headlines = (
        _tag("div", *_cell(label), _tag("strong", value), *_cell(change))
        for label, value, change in page.headlines
    )
    body = _tag(
        "body",
        _tag("header", _tag("h1", page.title), _tag("p.aside", page.subtitle)),
        _verdict(page.verdict),
        _tag("div.headlines", *headlines),
        *(_tag("p.note", without_passwords(note)) for note in page.notes),
    )
    for title, parts, note in page.sections:
        if parts:
            body.extend([_tag("h2", title), *_aside(note), _tag("section", *map(_part, parts))])
    return f"<!doctype html>\n{_text(_tag('html', head, body, lang='en'))}\n"


def _fragment_html(verdict: Verdict, tables: Sequence[TextTable]) -> str:
    """For a notebook, which has styles of its own."""
    parts = [_tag("p", _tag("b", verdict.headline))]
    parts += [_tag("p", _tag("i", f"{key}: "), text) for key, text in verdict.points.items()]
    for table in tables:
        parts += [_tag("p", _tag("b", table.title)), _table(table), *_aside(table.note)]
    return _text(_tag("div", *parts))


def _part(part: Exhibit) -> Element:
    if isinstance(part, Verdict):
        return _verdict(part)
    if isinstance(part, TextTable):
        kind, drawn = "figure.wide" if part.wide else "figure", [_tag("div.scroll", _table(part))]
    else:
        kind, drawn = "figure", list(_chart(part) if isinstance(part, Chart) else _shares(part))
    return _tag(kind, _tag("figcaption", part.title), *drawn, *_aside(part.note))


def _verdict(verdict: Verdict) -> Element:
    points = _tag("dl")
    for label, text in verdict.points.items():
        spans = [_tag("kbd", span) if n % 2 else span for n, span in enumerate(text.split("`"))]
        points.extend([_tag("dt", label), _tag("dd", *spans)])
    return _tag(f"div.verdict.wide.{verdict.tone}", _tag("p", verdict.headline), points)


def _table(table: TextTable) -> Element:
    def row(kind: str, cells: Sequence[object]) -> Element:
        kinds = [kind] * table.labels + [f"{kind}.number"] * len(cells)
        return _tag("tr", *(_tag(k, *_cell(cell)) for k, cell in zip(kinds, cells, strict=False)))

    body = _tag("tbody", *(row("td", cells) for cells in table.rows))
    return _tag("table", _tag("thead", row("th", table.header)), body)


def _cell(cell: object) -> Iterator[Element | str]:
    if not isinstance(cell, Cell):
        yield text_of(cell)
        return
    yield _tag(f"span.{cell.tone}", cell.text)
    if cell.key:
        yield from (" ", _tag("code", cell.key))
    if cell.detail:
        yield _tag("div", _tag("small", cell.detail))


def _chart(chart: Chart) -> Iterator[Element]:
    (left, right), (bottom, top) = chart.x.pixels, chart.y.pixels
    size = f"0 0 {chart.width} {chart.height}"
    svg = _tag("svg", _tag("title", chart.title), viewBox=size, role="img")
    for at, text in chart.x.labels():
        svg.append(_tag("path.grid", d=f"M{at} {top}V{bottom}"))
        svg.append(_tag("text", text, x=at, y=bottom + 17))
    for at, text in chart.y.labels():
        svg.append(_tag("path.grid", d=f"M{left} {at}H{right}"))
        svg.append(_tag("text.y", text, x=left - 6, y=at + 4))
    svg.append(_tag("text", chart.x_label, x=(left + right) / 2, y=chart.height - 6))
    turned = f"translate(12 {(top + bottom) / 2}) rotate(-90)"
    svg.append(_tag("text", chart.y_label, transform=turned))
    for place, (series, points) in enumerate(chart.drawn()):
        if series.style == "line" and len(points) > 1:
            marks = [_tag("polyline", points=" ".join(f"{x},{y}" for x, y in points))]
        else:
            radius = 6 if series.style == "ring" else 4 if len(points) == 1 else 2.5
            marks = [_tag("circle", cx=x, cy=y, r=radius) for x, y in points]
        group = f"g.c{place % _COLOURS}.{series.style}"
        svg.append(_tag(group, _tag("title", series.name), *marks))
    yield svg
    if len(chart.series) > 1:
        yield _legend([(series.name, series.style) for series in chart.series])


def _shares(shares: Shares) -> Iterator[Element]:
    for name, counts in shares.rows.items():
        bar = _tag("div.bar")
        for place, count in enumerate(counts):
            share = count / max(sum(counts), 1)
            label = _tag("b", f"{share:.0%}" if share >= _LEAST_LABELLED else "")
            bar.append(_tag(f"span.c{place}", label, style=f"flex: {count}", title=f"{count:,}"))
        yield from (*_aside(name), bar)
    yield _legend([(name, "") for name in shares.names])


def _legend(entries: Sequence[tuple[str, str]]) -> Element:
    keys = (
        _tag(f"span.c{place % _COLOURS}.{style}", _tag("i"), name)
        for place, (name, style) in enumerate(entries)
    )
    return _tag("p.legend", *keys)


def _aside(text: str) -> list[Element]:
    return [_tag("p.aside", text)] if text else []


def _tag(kind: str, /, *contents: Element | str, **attributes: object) -> Element:
    """`kind` is a tag and its classes, as in `td.number`."""
    name, *classes = filter(None, kind.split("."))
    attributes |= {"class": " ".join(classes)} if classes else {}
    element = Element(name, {key: str(value) for key, value in attributes.items()})
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(content)
        else:
            element.text = (element.text or "") + printable(content)
    return element


def _text(element: Element) -> str:
    return tostring(element, "unicode", "html")
