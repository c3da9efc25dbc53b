"""Reads a config from TOML, and turns every mistake in it into one clear message."""

import copy
import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from adaptdiv_spark.config.schema import Config
from adaptdiv_spark.errors import InputError

ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """A validated config from a TOML file, a dict or another config.

    >>> load_config({"interactions": {"path": "log.csv"}}, ["rerank.count=5"]).rerank.count
    5
    """
    name, tree = source if isinstance(source, str | PathLike) else "The config", tree_of(source)
    texts = dict(_apply(override, tree) for override in overrides)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        # The shell takes the quotes off a text, which may then look like a number or a date.
        wanted = {
            ".".join(map(str, p["loc"])) for p in error.errors() if p["type"] == "string_type"
        }
        if misread := wanted.intersection(texts):
            return load_config(tree, [f"{key}={json.dumps(texts[key])}" for key in misread])
        causes = [one for one in error.errors() if one["type"] != "default_factory_not_called"]
        problems = "".join(f"\n  {_describe(problem)}" for problem in causes)
        raise InputError(f"{name} is not valid:{problems}") from None


def tree_of(source: ConfigSource) -> dict[str, Any]:
    """The keys that are set, as new, unvalidated dicts."""
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True, exclude_none=True)
    return copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _read(Path(source))


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def _apply(override: str, tree: dict[str, Any]) -> tuple[str, str]:
    """Returns the key, and its value as it was written."""
    path, equals, text = override.partition("=")
    *sections, key = path.strip().split(".")
    for section in sections:
        tree = tree.setdefault(section, {}) if isinstance(tree, dict) else tree
    if not (equals and isinstance(tree, dict)):
        raise InputError(f"Cannot apply --set {override}. Write it like rerank.count=5.")
    try:
        tree[key] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        tree[key] = text
    return path.strip(), text


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        schema = Config.model_json_schema()
        known = {k for part in [schema, *schema["$defs"].values()] for k in part["properties"]}
        unknown = str(problem["loc"][-1])
        if unknown in known:
            return f"{key}: this key belongs in another section"
        guesses = difflib.get_close_matches(unknown, sorted(known), 1)
        return f"{key}: unknown key" + "".join(f"; did you mean {guess}?" for guess in guesses)
    if problem["type"] == "missing":
        return f"{key}: missing"
    message = problem["msg"].removeprefix("Value error, ")
    given = "" if isinstance(problem["input"], dict) else f" (it is {problem['input']!r})"
    return f"{key}: {message}{given}" if key else message


__all__ = ["Config", "load_config"]
