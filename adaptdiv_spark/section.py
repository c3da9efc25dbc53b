"""The base of every part of the config, and the tables that arms and shelves lay over it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

Tree = dict[str, Any]
"""Keys of a config as TOML gives them, not yet validated."""


class Section(BaseModel):
    """A frozen table of settings that rejects unknown keys.

    The docstring under each field is its entry in the config reference.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Overrides(Section):
    """The keys in which some lists differ from the config's. It takes each section as a table."""

    candidates: Tree = {}
    """Keys of `[candidates]`: `{ among = "history" }`."""
    rerank: Tree = {}
    """Keys of `[rerank]`: `{ count = 3 }`."""
    rules: Tree = {}
    """Keys of `[rules]`: `{ eligible = "age_days < 30" }`."""
    fatigue: Tree = {}
    """Keys of `[fatigue]`, except `shown`."""
    exposure: Tree = {}
    """Keys of `[exposure]`. A cap holds within these lists."""

    @property
    def sections(self) -> dict[str, Tree]:
        """Those that have keys."""
        return {name: keys for name in Overrides.model_fields if (keys := getattr(self, name))}


def laid_over(base: Any, top: Any) -> Any:
    """Tables are merged key by key. Any other value replaces, and so does an empty table.

    >>> laid_over({"a": {"x": 1, "y": 2}, "b": {"z": 3}}, {"a": {"x": 9}, "b": {}})
    {'a': {'x': 9, 'y': 2}, 'b': {}}
    """
    if not (isinstance(base, Mapping) and isinstance(top, Mapping) and top):
        return top
    return {**base, **{key: laid_over(base.get(key), value) for key, value in top.items()}}
