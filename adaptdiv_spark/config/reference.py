"""Writes the config reference from the config's classes.

python -m adaptdiv_spark.config.reference > docs/config.md
"""

import json
from collections.abc import Iterator
from inspect import cleandoc
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from adaptdiv_spark.config.schema import Config
from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.section import Section

_OPENING = """# Config reference

A config is a TOML file. Unknown keys are refused. Any command takes `--set key.path=value` to
override a key. This page is generated: `python -m adaptdiv_spark.config.reference > docs/config.md`.
"""
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def reference() -> str:
    lines = [_OPENING, *_section("Any table", Table, ""), *_section("Top level", Config, "")]
    return "\n".join(lines)


def _section(heading: str, section: type[Section], path: str) -> Iterator[str]:
    is_table = issubclass(section, Table) and section is not Table
    rows, inner = [], []
    for name, field in section.model_fields.items():
        if nested := next((kind for kind in _kinds(field.annotation) if _is_section(kind)), None):
            each = ".<name>" if get_origin(field.annotation) is dict else ""
            inner.append((f"{path}{name}{each}", nested, field.description))
        elif not (is_table and name in Table.model_fields):
            rows.append(f"| `{name}` | {_default(field)} | {_meaning(field)} |")

    yield f"## {heading}\n"
    purpose = cleandoc(section.__doc__ or "").split("\n\n")[0]
    yield (
        f"{purpose}{' It takes the keys of [any table](#any-table) too.' * is_table}".strip() + "\n"
    )
    if rows:
        yield from ["| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    for key, nested, note in inner:
        title, *rest = _section(f"`[{key}]`", nested, f"{key}.")
        yield from [title, *([f"{note}\n"] if note else []), *rest]


def _kinds(annotation: Any) -> Iterator[Any]:
    """The annotation and all that it is made of."""
    yield annotation
    if get_origin(annotation) is not Literal:
        for part in get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]:
            yield from _kinds(part)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def _default(field: FieldInfo) -> str:
    return "" if field.default is None else f"`{json.dumps(field.default, default=str)}`"


def _meaning(field: FieldInfo) -> str:
    literals = [kind for kind in _kinds(field.annotation) if get_origin(kind) is Literal]
    allowed = [f"`{json.dumps(value)}`" for literal in literals for value in get_args(literal)]
    for limit in field.metadata:
        allowed += [
            f"{sign} {getattr(limit, key):,}"
            for key, sign in _BOUNDS.items()
            if hasattr(limit, key)
        ]
    text = " ".join((field.description or "").split()) + (
        f" ({', '.join(allowed)})" if allowed else ""
    )
    return text.replace("|", "\\|")


if __name__ == "__main__":
    print(reference(), end="")
