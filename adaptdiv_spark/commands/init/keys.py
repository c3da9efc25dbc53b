"""The lines of a drafted config."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tomlkit

from adaptdiv_spark.errors import printable


class Key(NamedTuple):
    """One line of a config."""

    name: str
    value: Any
    comment: str = ""
    active: bool = True
    """A key that is only suggested is written as a comment."""


def values_of(keys: Sequence[Key]) -> dict[str, Any]:
    return {key.name: key.value for key in keys if key.active}


def section(name: str, keys: Sequence[Key], remark: str = "") -> str:
    """A section without an active key is itself a comment."""
    lines = [f"[{name}]" if values_of(keys) else f"# [{name}]"]
    for key in keys:
        line = f"{'' if key.active else '# '}{key.name} = {_toml(key.name, key.value)}"
        lines.append(f"{line}  # {printable(key.comment)}" if key.comment else line)
    return "\n".join([*lines, f"# {printable(remark)}"] if remark else lines) + "\n"


def _toml(name: str, value: Any) -> str:
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update(value)
        return inline.as_string()
    if name == "pattern" and "'" not in value:
        return tomlkit.string(value, literal=True).as_string()
    return tomlkit.item(value).as_string()
